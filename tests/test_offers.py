"""An offer says whether it joins, how old its price is, and how SkyPilot names it."""

import datetime
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_models import meta_blocks

import dryfit
from dryfit._hardware import prices, providers
from dryfit._hardware.gpus import builtin_gpus
from dryfit._hardware.price_file import known_prices, prices_in
from dryfit._hardware.prices import age_warning, builtin_offers, provider_offer

CATALOG = "InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,Price,SpotPrice,Region,AvailabilityZone\n"


def read(path, text, spot=False):
    """The offers and the warnings that come from one file."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    found = known_prices(path, False, builtin_gpus(), spot)
    return [offer for offer in found.offers if offer not in builtin_offers()], found.warnings


def test_of_the_built_in_offers_only_whole_nodes_at_nebius_and_aws_join():
    assert {(o.provider, o.gpu, o.gpus, o.network_gbits) for o in builtin_offers() if o.joins} == {
        *(("nebius", gpu, 8, 3200) for gpu in ("h100-sxm", "h200-sxm", "b200")),
        *(("aws", gpu, 8, 100) for gpu in ("a100-sxm-40gb", "h100-sxm")),  # one EFA interface
    }
    for offer in builtin_offers():
        assert offer.needs_best_network_tier == offer.joins == (offer.network_gbits is not None)
        assert offer.gpu in builtin_gpus() and bool(offer.date) != bool(offer.no_later_than)
        assert offer.skypilot_cloud is None or (offer.skypilot_instance_type and offer.skypilot_accelerator)


def test_the_providers_rules_name_only_known_gpus():
    table = providers._table()
    named = set(table.accelerators)
    for rules in table.providers.values():
        named |= {*rules.accelerators, *rules.gpu_by_instance.values(), *rules.not_in_skypilot}
        named |= {gpu for cluster in rules.clusters for gpu in cluster.gpus}
    assert named <= builtin_gpus().keys()


@pytest.mark.parametrize(
    ("cloud", "instance", "name", "count", "gpu"),
    [
        ("runpod", "8x_H100_SECURE", "H100", 8, "h100-pcie"),
        ("runpod", "8x_A100-80GB_SECURE", "A100-80GB", 8, "a100-pcie-80gb"),
        ("runpod", "1x_A100-80GB-SXM_SECURE", "A100-80GB-SXM", 1, "a100-sxm-80gb"),
        ("runpod", "1x_RTXPRO6000-WK_SECURE", "RTXPRO6000-WK", 1, "rtx-pro-6000-workstation"),
        ("aws", "p5.4xlarge", "H100", 1, "h100-sxm"),
        ("aws", "p4d.24xlarge", "A100", 8, "a100-sxm-40gb"),
        ("azure", "Standard_NC40ads_H100_v5", "H100", 1, "h100-nvl"),
        ("nebius", "gpu-rtx6000_1gpu-24vcpu-218gb", "RTX6000", 1, "rtx-pro-6000-server"),
    ],
)
def test_a_catalog_in_its_clouds_folder_follows_that_providers_rules(tmp_path, cloud, instance, name, count, gpu):
    (offer,), warnings = read(tmp_path / cloud / "vms.csv", f"{CATALOG}{instance},{name},{count},8,64,5,2,east,a\n")
    assert (offer.provider, offer.gpu, offer.host_gib, warnings) == (cloud, gpu, 64, [])
    assert (offer.skypilot_cloud, offer.skypilot_instance_type, offer.skypilot_accelerator) == (cloud, instance, name)


def test_gcps_price_is_the_gpus_and_their_hosts_in_one_zone(tmp_path):
    rows = [
        ",A100,1,,,3,1,us,us-a",
        ",A100,1,,,2,1,eu,eu-a",  # the cheapest GPU, in the dearest host
        ",T4,1,,,0.35,0.1,us,us-a",
        ",H100,8,,,80,20,us,us-a",
        "a2-highgpu-1g,,,12,85,0.7,0.2,us,us-a",
        "a2-highgpu-1g,,,12,85,2,0.5,eu,eu-a",
        "n1-standard-4,,,4,15,0.19,0.04,us,us-a",  # under 4 GiB for each vCPU
        "n1-highmem-4,,,4,26,0.24,0.05,us,us-a",
        "n1-standard-8,,,8,30,0.38,0.08,us,us-a",
    ]
    offers, (warning,) = read(tmp_path / "gcp/vms.csv", CATALOG + "\n".join(rows))
    assert {(o.gpu, o.usd_per_hour, o.host_gib, o.skypilot_instance_type) for o in offers} == {
        ("a100-sxm-40gb", 3.7, 85, "a2-highgpu-1g"),
        ("t4", 0.59, 26, None),
    }
    assert "no priced machine" in warning and warning.endswith("H100")
    spot, _ = read(tmp_path / "gcp/vms.csv", CATALOG + "\n".join(rows), spot=True)
    assert sorted(offer.usd_per_hour for offer in spot) == [0.15, 1.2]


def test_a_catalog_is_no_later_than_its_file_and_one_of_no_cloud_warns(tmp_path):
    path = tmp_path / "Downloads/vms.csv"
    read(path, f"{CATALOG}big,H200,8,8,64,30,,east,a\n")
    os.utime(path, (0, datetime.datetime(2025, 3, 4, 12).timestamp()))
    found = prices_in(path, path.read_text(), builtin_gpus())
    assert (found.offers[0].date, found.offers[0].dated, found.offers[0].joins) == (None, "by 2025-03-04", False)
    assert "no known provider" in found.warnings[0]


def test_ones_own_machines_join_only_if_the_file_or_a_known_provider_says_so(tmp_path):
    rows = ["shop,,", "ours,yes,400", "Nebius AI Cloud,,", "nebius,no,", "RunPod,yes,1600"]
    text = "gpu,gpus,price,provider,joins,network\n" + "".join(f"H100,8,20,{row}\n" for row in rows)
    offers, warnings = read(tmp_path / "p.csv", text)
    assert warnings == []
    assert {o.provider: (o.joins, o.skypilot_cloud, o.skypilot_allows_multi_node) for o in offers} == {
        "shop": (False, None, False),
        "ours": (True, None, False),
        "Nebius AI Cloud": (True, "nebius", True),
        "nebius": (False, "nebius", True),
        "RunPod": (True, "runpod", False),
    }
    assert [offer.network_gbits for offer in offers if offer.joins] == [400, 3200, 1600]
    assert "add a column joins" in read(tmp_path / "p.csv", "gpu,price,network\nH100,2,400\n")[1][0]


@pytest.mark.parametrize(
    ("column", "cell", "field", "value"),
    [
        ("Network", "3.2 Tbps", "network_gbits", 3200),
        ("Network", "400 Gb/s InfiniBand", "network_gbits", 400),
        ("Network (GB/s)", "50", "network_gbits", 400),
        ("network_gbits", '"3,200"', "network_gbits", 3200),
        ("disk", "20\N{NO-BREAK SPACE}000", "disk_gb", 20000),
        ("Host memory", "2 TB", "host_gib", 2048),
        ("RAM (GiB)", "64", "host_gib", 64),
        ("Disk", "1.5TB", "disk_gb", 1500),
        ("Date", "2026-10-07T09:30:00Z", "date", "2026-10-07"),
        ("As of", '"Oct 7, 2026"', "date", "2026-10-07"),
        ("date", "23/11/2026", "date", "2026-11-23"),
        # These cannot be read, which is a warning and leaves the price.
        ("date", "01/02/2026", "date", None),
        ("date", "2026", "date", None),
        ("network", "InfiniBand", "network_gbits", None),
        ("disk", "2 x 960", "disk_gb", None),
    ],
)
def test_optional_columns(tmp_path, column, cell, field, value):
    (offer,), warnings = read(tmp_path / "p.csv", f"gpu,price,joins,{column}\nH100,2.5,yes,{cell}\n")
    assert (getattr(offer, field), offer.usd_per_hour, bool(warnings)) == (value, 2.5, value is None)


@given(
    st.sampled_from(["date", "joins", "network", "ram", "disk", "spot"]), st.text("0123456789 -/.:eTGBxé", max_size=12)
)
def test_no_optional_cell_stops_a_file_from_opening(column, cell):
    found = prices_in("p.csv", f"gpu,price,{column}\nH100,2.5,{cell}\n", builtin_gpus())
    assert [offer.usd_per_hour for offer in found.offers] == [2.5]


@pytest.mark.parametrize(
    "text",
    [
        "gpu,price,spot price\nH100,3,1\nL4,0.5,\n",
        "gpu,price,spot\nH100,3,1.00\nL4,0.5,\n",
        "gpu,price,spot\nH100,3,no\nH100,1,yes\nL4,0.5,no\n",
    ],
)
def test_spot_prices_are_never_mixed_with_on_demand_ones(tmp_path, text):
    on_demand, _ = read(tmp_path / "p.csv", text)
    assert {(o.gpu, o.usd_per_hour, o.is_spot) for o in on_demand} == {("h100-sxm", 3, False), ("l4", 0.5, False)}
    listing = dryfit.hardware(prices=tmp_path / "p.csv", spot=True)
    assert [(p.usd_per_hour, p.is_spot) for card in listing.gpus for p in card.prices] == [(1, True)]


def test_spot_without_a_source_says_where_to_get_one(tmp_path):
    with pytest.raises(dryfit.DryfitError, match=r"none built in\. Add --live-prices"):
        dryfit.hardware(spot=True)
    with pytest.raises(dryfit.DryfitError, match=r"none in p\.csv"):
        read(tmp_path / "p.csv", "gpu,price\nH100,3\n", spot=True)


def test_a_price_warns_once_it_is_over_90_days_old_or_if_it_is_undated(monkeypatch):
    monkeypatch.setattr(prices, "today", lambda: datetime.date(2030, 4, 1))

    def offer(**when):
        return provider_offer("shop", "", "l4", 1, usd_per_hour=1, source="", **when)

    assert age_warning(offer(date="2030-01-01")) is None
    assert "is from 2029-12-31" in age_warning(offer(date="2029-12-31"))
    assert "no later than 2030-04-01" in age_warning(offer(no_later_than="2030-04-01"))
    assert offer().dated == "undated" and "undated" in age_warning(offer())


@pytest.mark.parametrize(("date", "warns"), [("2026-12-01", False), ("2025-12-01", True)])
def test_hardware_and_rank_show_a_prices_date(tmp_path, date, warns):
    read(tmp_path / "p.csv", f"gpu,price,date\nL4,0.5,{date}\n")
    options = {"prices": tmp_path / "p.csv", "output": tmp_path / "out.md"}
    dryfit.hardware(**options)
    assert date in (tmp_path / "out.md").read_text()
    ranking = dryfit.rank(meta_blocks(), input="256", gpu="l4", max_gpus=1, **options)
    assert date in (tmp_path / "out.md").read_text()
    assert any("90 days" in warning for warning in ranking.warnings) == warns
