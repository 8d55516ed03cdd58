"""Files as people save them give the clean file's figures, and damaged ones give one line that names the cause."""

import json
import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from user_files import BENCH_LOG, CARDS, INFO, MEMORY_LOG, MEMORY_MIB, PRICES, TEXTS, THROUGHPUT, as_csv, figures

import dryfit
from dryfit._base import text_file
from dryfit._tables import tables
from dryfit._tables.numbers import decimal_mark, number_in

ANY_FILE = {
    "windows": lambda text: text.replace("\n", "\r\n"),
    "old-mac": lambda text: text.replace("\n", "\r"),
    "byte-order-mark": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.encode("utf-16"),
    "blank-rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "title": lambda text: f"results/run [1] of Monday\n\n{text}",
    "fenced": lambda text: f"Here it is:\n```text\n{text}\n```\n",
    "no-last-line-end": str.rstrip,
}


@pytest.mark.parametrize("variant", ANY_FILE)
@pytest.mark.parametrize("name", TEXTS)
def test_ordinary_variants_give_the_same_figures(shown, name, variant):
    assert figures(shown(ANY_FILE[variant](TEXTS[name]))) == figures(shown(TEXTS[name]))


@pytest.mark.parametrize("rows", [THROUGHPUT, PRICES, CARDS], ids=["throughput", "prices", "cards"])
def test_tables_in_any_dialect(shown, rows):
    def renamed(spell):
        return [{key if key in ("alpha", "beta") else spell(key): cell for key, cell in row.items()} for row in rows]

    header, *body = as_csv(rows, " | ").splitlines()
    variants = [
        as_csv(rows, ";", ","),
        "sep=;\n" + as_csv(rows, ";"),
        as_csv(rows, "\t"),
        as_csv(renamed(str.upper)),
        as_csv(renamed(lambda key: key.replace("_", " ").title())),
        "".join(f"| {line} |\n" for line in (header, re.sub(r"\w+", "---", header), *body)),
        json.dumps(rows),
    ]
    clean = figures(shown(as_csv(rows)))
    assert [figures(shown(variant)) == clean for variant in variants] == [True] * len(variants)


def test_a_unit_or_a_row_number_in_the_header_makes_no_model(shown):
    names = {"watt": "Power (W)", "price": "Price ($)"}
    rows = [{"Rank": n} | {names.get(key, key): cell for key, cell in row.items()} for n, row in enumerate(THROUGHPUT)]
    assert shown(as_csv(rows)) == shown(TEXTS["throughput"])


def test_figures_that_are_no_models_are_named_and_left_out(shown):
    ranking = shown("System,VRAM (GB),Batch size,net\nCard x4,24,64,400\nCard,24,64,125\nMedian,24,64,262\n")
    assert [(s.gpus, s.throughput, s.scaling_efficiency["net"]) for s in ranking.systems] == [
        (4, {"net": 400}, 0.8),
        (1, {"net": 125}, 1),
    ]
    assert "VRAM (GB), Batch size" in ranking.warnings[0]


def test_a_price_lists_count_and_memory_are_read_and_its_other_figures_named(shown):
    listing = shown("GPU, hourly prices\nGPU,GPU Count,Memory (GB),$/hr,vCPUs\nA100,8,40,10,96\nA100,2,80,4,24\n")
    assert {card.id: card.usd_per_gpu_hour for card in listing.gpus} == {"a100-sxm-40gb": 1.25, "a100-sxm-80gb": 2}
    assert listing.warnings[0].endswith("not read: vCPUs")


def test_a_card_of_ones_own_may_lack_what_its_like_has(shown):
    (card,) = shown('[mine]\nlike = "a10"\nvram = 48\nbf16_tflops = 0\n').gpus
    assert (card.memory_bytes, card.has_bf16) == (48 * 2**30, False)


def lines(spell, header=""):
    return header + "".join(f"{spell(number, mib)}\n" for number, mib in enumerate(MEMORY_MIB))


GUTTER = "".join(f"{number + 1}\n" for number in range(len(MEMORY_MIB)))
MEMORY_LOGS = {
    "web-page": f"Star\n7\nFork 0\nmemory.csv\n50 lines (50 loc) · 1 KB\n{GUTTER}{MEMORY_LOG}Footer\n© 2026\n",
    "numbers-between": lines(lambda number, mib: f"{number + 1}\n{mib}"),
    "numbers-beside": lines(lambda number, mib: f"  {number + 1}\t{mib}"),
    "pandas": lines(lambda number, mib: f"{number},{mib}", ",0\n"),
    "pandas-without-index": f"0\n{MEMORY_LOG}",
    "decimal-commas": lines(lambda _, mib: f"{mib:.4f};".replace(".", ","), "Memory (MB);\n"),
    "quoted": lines(lambda _, mib: f'"{mib:.4f}"'.replace(".", ",")),
    "gib": lines(lambda _, mib: mib / 1024, "allocated_gib\n"),
    "bytes": lines(lambda _, mib: int(mib * 2**20)),
    "nvidia-smi": lines(
        lambda n, mib: f"12:00:{n:02}, {mib} MiB, 8192 MiB", "time, memory.used [MiB], memory.total [MiB]\n"
    ),
    "table": lines(
        lambda n, mib: f"{n // 10};{mib + 0.0625};{mib}".replace(".", ","), "Step;Reserved MB;Allocated MB\n"
    ),
    "json": json.dumps(MEMORY_MIB),
    "python": f"memory = {MEMORY_MIB}",
    "printed": lines(lambda _, mib: f"Allocated: {mib} MB"),
    "printed-steps": lines(lambda number, mib: f"step {number}: {mib} MB"),
    "numpy": lines(lambda _, mib: f"{mib / 1024:.18e}", "# allocated_gib\n"),
    "unit-in-title": lines(lambda number, mib: f"{number // 10},{mib / 1024}", "Memory in gigabytes\nstep,allocated\n"),
    "spaces": lines(lambda number, mib: f"{number // 10} {mib}", "step allocated_mib\n"),
    "steps-without-header": lines(lambda number, mib: f"{number // 10},{mib}"),
    "every-tenth": lines(lambda number, mib: f"{10 * number},{mib}"),
    "wide": lines(
        lambda n, mib: f"{n // 10},fc,9000,{n % 3},{mib}", "step,layer,cpu_mem_mb,alloc_delta_mb,memory_mb\n"
    ),
    "three-counts": lines(lambda n, mib: f"{n + 1},{n // 10},{int(mib * 2**20)}", "sample,step,allocated_bytes\n"),
    "spreadsheet": lines(lambda n, mib: f"{n // 10},{mib},", "Memory usage,,\n,,\nstep,allocated_mb,\n")
    + "Max,318.6,\n",
    "header-under-gutter": f"Code\n{GUTTER}51\nallocated_mib\n{MEMORY_LOG}",
    "page-without-gutter": f"Like\n0\nRaw\nHistory\nBlame\n{MEMORY_LOG}",
    **{
        f"title {title}": f"{title}\n{MEMORY_LOG}"
        for title in ("Tesla T4 16GB", "Llama-2-7B", "Run B", "GPU memory, ViT")
    },
    "title-and-commas": lines(lambda _, mib: f"{mib:.4f}".replace(".", ","), "GPU memory, ResNet\n"),
    "one-row": ",".join(map(str, MEMORY_MIB)),
}


@pytest.mark.parametrize("variant", MEMORY_LOGS)
def test_memory_logs_as_people_keep_them(shown, variant):
    assert figures(shown(MEMORY_LOGS[variant])) == figures(shown(MEMORY_LOG))


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        (GUTTER + MEMORY_LOG[: MEMORY_LOG.index("304")], "50 line numbers but"),
        (f"#DIV/0!\n{MEMORY_LOG}", "may be a damaged sample"),
        (f"{MEMORY_LOG}30x.125\n", "may be a damaged sample"),
    ],
)
def test_what_may_have_lost_samples_is_warned_of(shown, text, doubt):
    assert doubt in shown(text).warnings[0]


def test_a_benchmark_log_from_another_locale_or_a_noisy_terminal(shown):
    prefixed = [textwrap.indent(BENCH_LOG, prefix) for prefix in ("> ", "[10:00:00] ", "2026-01-01 10:00:00,123 INFO ")]
    noisy = BENCH_LOG.replace("$ ", "(env) me@box:~$ ").replace("Forward:\n", "FORWARD :\nUserWarning: slow\n")
    for variant in (re.sub(r"(\d)\.(\d)", r"\1,\2", BENCH_LOG), noisy, BENCH_LOG.replace("---", "—"), *prefixed):
        assert shown(variant).runs == shown(BENCH_LOG).runs


FAULTS = {
    "empty": ("", "is empty"),
    "blank": (" \n\n", "is empty"),
    "png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
    "zeros": (MEMORY_LOG + "\0" * 99, "binary"),
    "lfs": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "prose": ("Dear all,\nthe run is done.\n", "no format that dryfit reads"),
    "losses": ("step,loss\n1,2.5\n2,2.25\n3,2.125\n", "no format that dryfit reads"),
    "machines": ("machine,cpus,memory_gb,usd\nsmall,2,16.5,1\n", "no format that dryfit reads"),
    "nested": ('{"format": "dryfit-speed", "x": ' + "[" * 65 + "]" * 65 + "}", "64 levels"),
    "bottomless": ("[" * 100_000, "64 levels"),
    "cut-info": (TEXTS["info"][:-20], "cut short"),
    "cut-manifest": (TEXTS["manifest"][:-40], "cut short"),
    "cut-table": (TEXTS["throughput"][:-9], "line 3: it has 5 cells"),
    "cut-log": (BENCH_LOG[:-40], "line 23: .* cut short"),
    "headless": (TEXTS["throughput-json"][1:], "lost its start"),
    "two-infos": (TEXTS["info"] * 2, "more than one"),
    "repeated-key": (TEXTS["throughput-json"].replace('"beta": 40', '"beta": 40, "beta": 4'), "'beta' is repeated"),
    "nan-info": (TEXTS["info"].replace("0.004", "NaN"), "NaN"),
    "short-info": (json.dumps(INFO | {"times": [1]}), "4 parts need as many"),
    "nan-memory": (MEMORY_LOG.replace("104.375", "nan"), "line 3: the memory is 'nan'"),
    "negative-memory": (MEMORY_LOG.replace("104.375", "-1"), "line 3"),
    "word-in-memory": (MEMORY_LOG.replace("104.375", "OOM"), "line 3: 'OOM' stands among"),
    "only-gutter": (GUTTER, "only the line numbers"),
    "either-mark": ("2,048\n1,024\n", "decimals or for thousands"),
    "some-with-points": ("998\n1.024\n", "decimals or for thousands"),
    "count-or-decimal": ("0,1234\n1,1236\n2,1236\n", "a count and a figure"),
    "nvidia-smi-of-two": ("index, memory.used [MiB]\n" + "0, 5 MiB\n1, 7 MiB\n" * 2, "2 devices"),
    "free-memory": ("time, memory.free [MiB]\n1, 5 MiB\n", "not the memory in use"),
    "latency": (TEXTS["throughput"].replace("beta", "beta (ms)"), "is a time"),
    "roughly": (as_csv([THROUGHPUT[0] | {"beta": "~40"}]), "'~40'"),
    "other-currency": (as_csv([PRICES[0] | {"currency": "EUR"}]), "in EUR"),
    "other-memory": (as_csv([PRICES[1] | {"VRAM": 48}]), "l4 has 24 GiB"),
    "other-delimiter": (TEXTS["prices"] + "l4;1;0.8;theirs\n", "line 4: its cells are not separated"),
    "unknown-figure": (as_csv([CARDS[0] | {"nvlinks": 4}]), "no field 'nvlinks'"),
    "two-devices": ("device,allocated_mb\n0,1.5\n1,2.5\n", "2 devices"),
    "two-columns": ("gpu0_mb,gpu1_mb\n1.5,2.5\n", "gpu0_mb and gpu1_mb"),
    "many-phases": ("".join(f"Phase {n}:\n--- 1 samples in 1 seconds ---\n" for n in range(33)), "limit of 32"),
    "no-time": (BENCH_LOG.replace("in 2.5", "in 0"), "line 6"),
    "nan-time": (BENCH_LOG.replace("in 2.5", "in nan"), "line 6: the time is 'nan'"),
    "euros": (TEXTS["throughput"].replace("price", "price (EUR)"), "US dollars"),
    "monthly": (TEXTS["prices"].replace("usd_per_hour", "price ($/month)"), "not in US dollars an hour"),
    "huge": (TEXTS["throughput"].replace("100.25", "1e300"), "outside the limits"),
    "card-twice": (as_csv([*CARDS, CARDS[0] | {"watts": 1}]), "is listed twice"),
    "wide": (as_csv([THROUGHPUT[0] | {f"m{n}": 1 for n in range(1000)}]), "1,000 columns"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_file_gets_one_line_with_the_cause(cli, tmp_path, fault):
    content, cause = FAULTS[fault]
    (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
    run = cli("show", tmp_path / "file")
    assert (run.exit_code, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert re.search(cause, run.stderr) and str(tmp_path / "file") in run.stderr


def test_past_the_limits_a_file_is_refused(shown, tmp_path):
    with (tmp_path / "large").open("wb") as sparse:
        sparse.truncate(text_file.MAX_FILE_BYTES + 1)
    for read in (dryfit.show, dryfit.profile, lambda path: dryfit.hardware(prices=path), dryfit.weights.verify):
        with pytest.raises(dryfit.DryfitError, match="over the limit of 64 MiB"):
            read(tmp_path / "large")
    with pytest.raises(dryfit.DryfitError, match="2,000,000 lines"):
        shown("1.5\n" * (tables.MAX_LINES + 1))


@given(st.lists(st.integers(0, 10**12), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]), st.integers(1, 2))
def test_numbers_survive_any_locale(hundredths, marks, decimals):
    values = [round(count / 100, decimals) for count in hundredths]
    cells = [f"{value:,.{decimals}f}".translate(str.maketrans(",.", marks)) for value in values]
    assert [number_in(cell, decimal_mark(cells, None)) for cell in cells] == values


@given(st.lists(st.integers(0, 2**37), min_size=1, max_size=60), st.booleans())
def test_any_memory_log_reads_to_the_byte(shown, allocated, has_gutter):
    gutter = "".join(f"{number + 1}\n" for number in range(len(allocated))) * (has_gutter and len(allocated) > 1)
    assert shown(gutter + "".join(f"{nbytes / 2**20}\n" for nbytes in allocated)).allocated_bytes == allocated


@given(st.lists(st.integers(1, 10**4), min_size=6, max_size=40, unique=True), st.integers(3, 9), st.integers(0, 50))
def test_any_step_and_any_leak_are_found(shown, pattern, steps, leak_mib):
    log = shown("\n".join(f"{mib + step * leak_mib}.0" for step in range(steps) for mib in pattern))
    assert (log.samples_per_step, log.growth_bytes_per_step) == (len(pattern), leak_mib * 2**20)


POSITIVE = st.floats(1e-3, 1e8)
NAMES = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=12).map("GPU {}".format)


@given(
    st.lists(st.tuples(NAMES, POSITIVE, POSITIVE), min_size=1, max_size=6, unique_by=lambda row: row[0][4:].lower()),
    st.sampled_from(["csv", "json"]),
)
def test_any_throughput_table_survives_export(shown, tmp_path_factory, systems, suffix):
    rows = [
        {"name_gpu": name, "num_gpu": 1, "watt": watts, "price": None, "net": rate} for name, watts, rate in systems
    ]
    folder = tmp_path_factory.mktemp("export")
    (folder / "given").write_text(json.dumps(rows))
    ranking = dryfit.rank(table=folder / "given", export_table=folder / f"table.{suffix}")
    assert sorted((s.name, s.watts, s.throughput["net"]) for s in ranking.systems) == sorted(systems)
    assert shown((folder / f"table.{suffix}").read_bytes()).systems == ranking.systems


@given(st.lists(st.tuples(st.integers(1, 10**7), POSITIVE), min_size=1, max_size=5))
def test_any_benchmark_log_gives_its_rates(shown, timings):
    text = "".join(f"$ run\nForward:\n--- {samples} samples in {seconds} seconds ---\n" for samples, seconds in timings)
    assert [run.samples_per_second for run in shown(text).runs] == [samples / seconds for samples, seconds in timings]


@given(st.lists(st.tuples(st.integers(0, 10**15), POSITIVE, st.integers(0, 10**12)), min_size=1, max_size=9))
def test_any_info_file_adds_up_and_survives_saving(shown, parts):
    flops, times, params = zip(*parts, strict=True)
    info = shown(json.dumps({"shapes": [[1]] * (len(parts) + 1), "flops": flops, "times": times, "params": params}))
    assert (info.flops, info.params, info.seconds) == (sum(flops), sum(params), pytest.approx(sum(times)))
    assert shown(info.to_json()) == info


@given(st.lists(st.tuples(st.integers(1, 8), POSITIVE), min_size=1, max_size=6), st.sampled_from([",.", "\t."]))
def test_any_price_list_keeps_each_instances_lowest(shown, offers, marks):
    (card,) = shown(as_csv([{"gpu": "l4", "gpus": count, "price": f"{usd:.4f}"} for count, usd in offers], *marks)).gpus
    lowest = {count: min(float(f"{usd:.4f}") for same, usd in offers if same == count) for count, _ in offers}
    assert {price.gpus: price.usd_per_hour for price in card.prices} == lowest


@pytest.mark.parametrize("name", TEXTS)
@given(st.data())
def test_a_damaged_file_is_read_or_refused_and_never_crashes(shown, name, data):
    text = TEXTS[name]
    start = data.draw(st.integers(0, len(text)))
    patch = data.draw(
        st.sampled_from(["", "0", "-1", "1e999", "null", '"', ",", "\n", "[]", "{}", "\\ud800", "9" * 30])
    )
    try:
        result = shown(text[:start] + patch + text[start + data.draw(st.integers(0, 12)) :])
    except dryfit.DryfitError as error:
        assert "do not agree" not in str(error)  # that is for saved results alone
    else:
        assert shown(result.to_json()) == result
