import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_models import LLAMA

import dryfit
from dryfit._commands.rank.ranking import ranked
from dryfit._commands.rank.result import System

TABLE = [
    {"name_gpu": "Card  A", "num_gpu": 1, "watt": 200, "price": 1000, "small": 400, "large": 100},
    {"name_gpu": "2x Card  A", "num_gpu": 2, "watt": 400, "price": 2000, "small": 720, "large": 90},
    {"name_gpu": "=B", "num_gpu": 1, "watt": 250, "price": 0, "small": 1600.5, "large": 400},
    {"name_gpu": "C", "num_gpu": 1, "watt": 300, "price": 1500, "small": 100, "large": 25},
]


def by_name(ranking):
    return {system.name: system for system in ranking.systems}


def test_a_measured_table(config_file):
    ranking = dryfit.rank(table=config_file(TABLE), baseline="card a")
    systems = by_name(ranking)
    assert list(systems) == ["=B", "2x Card  A", "Card  A", "C"]
    pair = systems["2x Card  A"]
    assert (pair.per_dollar["small"], pair.per_watt["small"], pair.relative_speed["small"]) == (0.36, 1.8, 1.8)
    assert pair.scaling_efficiency == {"small": 0.9, "large": 0.45}
    assert systems["=B"].per_dollar == {"small": None, "large": None}  # no price is not a price of nothing
    assert ranking.warnings == ["2x Card  A is slower than Card  A on large"]
    assert ranking.basis["throughput"] == "measured"


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"by": "per-dollar"}, ["Card  A", "2x Card  A", "C", "=B"]),
        ({"max_gpus": 1, "max_watts": 250}, ["=B", "Card  A"]),
        ({"max_price": 1500}, ["Card  A", "C"]),
        ({"pareto": True}, ["2x Card  A", "Card  A"]),
    ],
)
def test_orders_and_filters(config_file, options, names):
    assert list(by_name(dryfit.rank(table=config_file(TABLE), **options))) == names


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), max_size=12))
def test_the_pareto_front_equals_comparing_every_pair(points):
    systems = [System(name="", gpu="", gpus=1, watts=1, purchase_usd=c, throughput={"m": s}) for s, c in points]
    for system in ranked(systems, "throughput", by_purchase=True):
        speed, cost = system.throughput["m"], system.purchase_usd
        assert system.pareto == (not any(s >= speed and c <= cost and (s, c) != (speed, cost) for s, c in points))


CSV = "name_gpu,num_gpu,watt,price,net\nA,1,200,1500,412.5\n2x A,2,400,3000,800\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "Results of May\n\n" + CSV.replace("name_gpu,num_gpu", "Name GPU, NUM_GPU") + ",,,,\n",
        CSV.replace(",", ";").replace(".", ",").replace("1500", "1.500"),
        CSV.replace(",", "\t"),
        f"```csv\n{CSV}Total,3,600,4500,1212.5\n```\nMeasured in May\n",
        CSV.replace("1500", '"$1,500"'),
        'throughput.json\n\n[{"name_gpu": "A", "watt": 200, "price": 1500, "net": 412.5},\n'
        '{"name_gpu": "2x A", "watt": "400", "price": 3000, "net": 800}]',
    ],
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(tmp_path, text):
    (tmp_path / "clean.csv").write_text(CSV)
    (tmp_path / "saved.txt").write_bytes(text.encode())
    assert dryfit.rank(table=tmp_path / "saved.txt") == dryfit.rank(table=tmp_path / "clean.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"name_gpu,watt\n", "no rows"),
        ((CSV + "é").encode("cp1252"), "UTF-8"),
        (CSV.replace("800", "fast").encode(), "line 3: net is 'fast'"),
        (CSV.replace("800", "-1").encode(), "zero or more"),
        (CSV.replace("412.5", "412,5").encode(), "6 cells under a header of 5"),
        (b"name_gpu;net\nA;1.500\n", "decimals or for thousands"),
        (b"name_gpu,net,net\nA,1,2\n", "two columns"),
        (json.dumps(TABLE).encode()[:-9], "not valid JSON"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(tmp_path, content, message):
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.rank(table=tmp_path / "table.csv")


@pytest.mark.parametrize("name", ["table.json", "table.csv"])
def test_predictions_equal_speed_and_export_as_a_table(config_file, tmp_path, cli, name):
    model = config_file(LLAMA | {"num_hidden_layers": 1})
    ranking = dryfit.rank(model, "uniskip", gpu="RTX 4090,t4", seq=4, export_table=tmp_path / name)
    systems = by_name(ranking)
    assert len(systems) == 8
    four = systems["4x rtx-4090"]
    speed = json.loads(cli("speed", model, *four.flags[model], "--json").stdout)
    assert four.throughput[model] == pytest.approx(speed["samples_per_second"])
    assert (four.watts, four.usd_per_hour) == (1800, 2.36)
    assert four.per_dollar[model] == pytest.approx(four.throughput[model] * 3600 / 2.36)
    assert systems["8x t4"].per_dollar[model] is None
    again = by_name(dryfit.rank(table=tmp_path / name))
    assert {n: s.throughput for n, s in again.items()} == {n: s.throughput for n, s in systems.items()}


def test_a_card_that_cannot_run_the_model_says_so():
    systems = by_name(
        dryfit.rank("llama-3-8b", mode="infer", seq=16, batch=1, precision="bf16", gpu="rtx-3080,t4", max_gpus=2)
    )
    assert (systems["rtx-3080"].throughput, systems["rtx-3080"].notes) == (
        {"llama-3-8b": None},
        {"llama-3-8b": "does not fit"},
    )
    assert "tensor" in systems["2x rtx-3080"].flags["llama-3-8b"]
    assert "no bf16" in systems["t4"].notes["llama-3-8b"]
