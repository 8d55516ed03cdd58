import os
import socket
import zipfile

import pytest
from small_models import meta_blocks

import dryfit
from dryfit._hardware import live_prices
from dryfit._hardware.gpus import builtin_gpus, find_gpu
from dryfit._hardware.price_file import known_prices


@pytest.mark.parametrize(
    ("spelled", "gpu_id"),
    [
        ("RTX 4090", "rtx-4090"),
        ("4090", "rtx-4090"),
        ("NVIDIA GeForce RTX 2080 Ti", "rtx-2080-ti"),
        ("NVIDIA A100-SXM4-40GB", "a100-sxm-40gb"),
        ("A100 80GB PCIe", "a100-pcie-80gb"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("Tesla V100-SXM2-32GB", "v100-sxm2-32gb"),
        ("A6000", "rtx-a6000"),
        ("AMD Instinct MI300X", "mi300x"),
        ("AMD Instinct MI325X", "mi325x"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA L40", "l40"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("NVIDIA GeForce RTX 3060", "rtx-3060"),
        ("NVIDIA GeForce RTX 4080", "rtx-4080"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000-server"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000-maxq"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000-workstation"),
    ],
)
def test_cards_by_the_names_that_people_and_drivers_use(spelled, gpu_id):
    assert find_gpu(spelled).id == gpu_id


def test_every_name_leads_back_to_its_own_card_and_a_near_miss_to_none():
    for gpu in builtin_gpus().values():
        assert {find_gpu(name).id for name in (gpu.id.upper(), gpu.name, *gpu.aliases)} == {gpu.id}
    for name in ("A30", "L20", "RTX 4090 Ti", "RTX 3060 8GB", "RTX 4080 SUPER", ""):
        with pytest.raises(dryfit.DryfitError, match="There is no GPU"):
            find_gpu(name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cards.toml", '[twin]\nlike = "l4"\nbandwidth_gbs = 600.2\n'),
        ("cards.json", '[{"id": "twin", "like": "L4", "bandwidth_gbs": 600.2}]'),
        (
            "cards.csv",
            "gpu,cuda_cc,memory_gb,bandwidth_gbs,sms,boost_mhz,l2_mb,tdp_w,fp32_tflops,fp16_fp32acc_tflops,host_bus\n"
            "twin,8.9,24,600.2,58,2040,48,72,30.29,121.16,PCIe 4.0 x16\n",
        ),
    ],
)
def test_a_card_of_ones_own_is_predicted_from_its_figures(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    options = {"input": "4096", "mode": "infer", "precision": "fp16", "hardware": tmp_path / name}
    slow, fast = (dryfit.speed(meta_blocks(4, 4096), gpu=gpu, **options) for gpu in ("l4", "twin"))
    assert 1.3 < slow.step_seconds / fast.step_seconds < 2.2  # one row of input: all the time is reading weights
    assert fast.warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpu,memory_gb\nnew,24\n", "line 2: bandwidth_gbs"),
        ("gpu,like,bandwith_gbs\nnew,l4,1\n", "Did you mean bandwidth_gbs"),
    ],
)
def test_a_card_with_a_missing_or_misspelt_figure_is_refused(tmp_path, text, message):
    (tmp_path / "cards.csv").write_text(text)
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.hardware(hardware=tmp_path / "cards.csv")


def own_prices(listing, source):
    return {(c.id, p.gpus): p.usd_per_hour for c in listing.gpus for p in c.prices if p.source == source}


def test_ones_own_prices_replace_a_cards_built_in_ones_and_no_price_is_not_free(tmp_path):
    path = tmp_path / "ours.csv"
    path.write_text("gpu,gpus,usd_per_hour\nRTX 4090,,9.5\nrtx-3070,2,0\nl4,1,\n")
    listing = dryfit.hardware(prices=path)
    assert own_prices(listing, "ours.csv") == {("rtx-4090", 1): 9.5}
    assert "have no price" in listing.warnings[0]
    (plan,) = dryfit.plan(meta_blocks(), input="256", gpu="rtx-4090", prices=path).plans
    assert (plan.usd_per_hour, plan.price_source) == (9.5, "ours.csv")
    path.write_text("gpu,usd_per_hour\nRTX 4091,1\n")
    with pytest.raises(dryfit.DryfitError, match="line 2: There is no GPU"):
        dryfit.hardware(prices=path)


def test_a_skypilot_catalog(tmp_path):
    def info(name, size):
        return f"\"{{'Gpus': [{{'Name': '{name}', 'MemoryInfo': {{'SizeInMiB': {size}}}}}]}}\""

    rows = [
        "Region,Price,InstanceType,AcceleratorName,AcceleratorCount,GpuInfo",
        "east,0.2,cpu,,,",
        f"east,3.0,one,H100,1.0,{info('H100 PCIe', 80)}",
        f"west,2.5,one,H100,1.0,{info('H100 PCIe', 80)}",
        f"east,30,gpu-h100-sxm_8,H100,8,{info('H100', 0)}",
        f"east,16,big,A100,8.0,{info('A100', 40960)}",
        f"east,0.7,old,RTX6000,1,{info('RTX6000', 24576)}",
        f"east,1.8,which,RTX6000,1,{info('RTX6000', 0)}",
        f"east,0.1,slice,L4,0.125,{info('L4', 2861)}",
        f"east,0,free,T4,1,{info('T4', 16384)}",
        f"east,1.0,near,A30,1,{info('A30', 24576)}",
    ]
    (tmp_path / "cloud.csv").write_text("\n".join(rows))
    listing = dryfit.hardware(prices=tmp_path / "cloud.csv")
    expected = {("h100-pcie", 1): 2.5, ("h100-sxm", 8): 30, ("a100-sxm-40gb", 8): 16, ("quadro-rtx-6000", 1): 0.7}
    assert own_prices(listing, "cloud.csv") == expected
    assert any(warning.endswith("A30, RTX6000") for warning in listing.warnings)


@pytest.fixture
def gpuhunt_mirror(tmp_path, monkeypatch):
    """The real gpuhunt, with a folder in place of its bucket and with no provider that it would ask directly."""
    (tmp_path / "sitecustomize.py").write_text(
        "import gpuhunt._internal.default as d\nd.ONLINE_PROVIDER_MODULES.clear()"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("GPUHUNT_CATALOG_URL", tmp_path.as_uri())
    return tmp_path


def test_live_prices_come_through_gpuhunt_and_name_the_providers_that_failed(gpuhunt_mirror, capfd):
    with pytest.raises(dryfit.DryfitError, match=r"gave no prices .*Failed to load"):
        dryfit.hardware(live_prices=True)
    rows = ["instance_name,location,price,cpu,memory,gpu_count,gpu_name,gpu_memory,spot,disk_size,gpu_vendor"]
    rows += [f"x,here,{usd},8,64,2,RTX4090,24,{is_spot},100,nvidia" for usd, is_spot in ((0.8, False), (0.2, True))]
    (gpuhunt_mirror / "lambdalabs/1").mkdir(parents=True)
    (gpuhunt_mirror / "lambdalabs/version").write_text("1")
    with zipfile.ZipFile(gpuhunt_mirror / "lambdalabs/1/catalog.zip", "w") as archive:
        archive.writestr("lambdalabs.csv", "\n".join(rows))
    listing = dryfit.hardware(live_prices=True)
    assert own_prices(listing, "gpuhunt, live") == {("rtx-4090", 2): 0.8}
    assert [price.provider for card in listing.gpus if card.id == "rtx-4090" for price in card.prices] == ["lambda"]
    assert "could not load the prices of aws, azure" in listing.warnings[0]
    assert capfd.readouterr().err == ""  # gpuhunt logs a traceback for each


def test_live_prices_give_up_on_a_server_that_never_answers(gpuhunt_mirror, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("GPUHUNT_CATALOG_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(live_prices, "TIMEOUT_SECONDS", 1)
        with pytest.raises(dryfit.DryfitError, match="no answer"):
            dryfit.hardware(live_prices=True)


def test_live_listings_get_names_that_skypilot_takes_and_only_prices_that_it_can_get(gpuhunt_mirror):
    head = "instance_name,location,price,cpu,memory,gpu_count,gpu_name,gpu_memory,spot,disk_size,gpu_vendor,flags"
    catalogs = {
        "runpod": [
            "NVIDIA H100 80GB HBM3,US-CA-2,3.5,20,125,1,H100,80,False,,nvidia,",
            "NVIDIA H100 80GB HBM3,US,2.0,20,125,1,H100,80,False,,nvidia,",  # the community cloud
            "NVIDIA H100 80GB HBM3,US-CA-2,20,160,1000,8,H100,80,False,,nvidia,runpod-cluster",
            "NVIDIA H100 80GB HBM3,US-CA-2,1.75,20,125,1,H100,80,True,,nvidia,",
        ],
        "nebius": ["gpu-h100-sxm 8gpu-128vcpu-1600gb,eu-north1,30.8,128,1600,8,H100,80,False,,nvidia,"],
        "gcp": [
            "n1-standard-1,us-west1-a,0.4,1,3.75,1,T4,16,False,,nvidia,",  # smaller than SkyPilot's host
            "n1-highmem-4,us-west1-a,0.6,4,26,1,T4,16,False,,nvidia,",
        ],
    }
    for provider, rows in catalogs.items():
        (gpuhunt_mirror / provider / "20260818-42").mkdir(parents=True)
        (gpuhunt_mirror / provider / "version").write_text("20260818-42")
        with zipfile.ZipFile(gpuhunt_mirror / provider / "20260818-42/catalog.zip", "w") as archive:
            archive.writestr(f"{provider}.csv", "\n".join([head, *rows]))
    offers = [offer for offer in known_prices(None, True, builtin_gpus()).offers if offer.source == "gpuhunt, live"]
    assert {(o.gpu, o.usd_per_hour, o.skypilot_instance_type, o.skypilot_accelerator, o.joins) for o in offers} == {
        ("h100-sxm", 3.5, None, "H100-SXM", False),
        ("h100-sxm", 30.8, "gpu-h100-sxm_8gpu-128vcpu-1600gb", "H100", True),
        ("t4", 0.6, None, "T4", False),
    }
    assert {offer.date for offer in offers} == {"2026-08-18"}
    (spot,) = known_prices(None, True, builtin_gpus(), spot=True).offers
    assert (spot.usd_per_hour, spot.is_spot, spot.host_gib) == (1.75, True, 125)
