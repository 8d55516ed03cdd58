"""Pages in a real browser, and results in notebooks."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from small_models import LLAMA, PLAIN_PASS, meta_blocks
from torch import nn

import dryfit

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
# A frame gives the page a phone's width, which a headless window cannot have.
PROBE = """<iframe id=frame style="width: 375px; border: 0" srcdoc="{page}"></iframe><pre id=out></pre><script>
frame.onload = () => {{
  const page = frame.contentDocument, table = page.querySelectorAll("table")[1];
  const body = frame.contentWindow.getComputedStyle(page.body);
  const column = [...table.tHead.rows[0].cells].findIndex(cell => cell.textContent == "Memory");
  const cells = () => [...table.tBodies[0].rows].map(row => row.cells[0].textContent), orders = [cells()];
  for (let click = 0; click < 3; click++) {{
    table.tHead.rows[0].cells[column].querySelector("button").click();
    orders.push(cells());
  }}
  const boxes = [page.documentElement, ...page.querySelectorAll("div")];
  const overflow = Math.max(...boxes.map(box => box.scrollWidth - box.clientWidth));
  const charts = [...page.querySelectorAll("svg")].filter(chart => chart.getBoundingClientRect().width);
  const labels = charts.flatMap(chart => [...chart.querySelectorAll("text")]);
  const pixels = label => parseFloat(frame.contentWindow.getComputedStyle(label).fontSize) *
    Math.hypot(label.getScreenCTM().a, label.getScreenCTM().b);
  out.textContent = JSON.stringify({{orders, overflow,
    ink: body.color, paper: body.backgroundColor, charts: charts.length, smallest: Math.min(...labels.map(pixels))}});
}};</script>"""


@pytest.fixture(scope="module")
def plan_page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    (folder / "<img src=x>.json").write_text(json.dumps(LLAMA))
    options = {"tokens": 1e9, "provider": "aws,nebius", "max_gpus": 2, "global_batch": 64, "batch": 16} | PLAIN_PASS
    return dryfit.plan(folder / "<img src=x>.json", output=folder / "plan.html", **options), folder / "plan.html"


def test_the_plans_page_is_one_small_offline_file_with_everything(plan_page):
    text = plan_page[1].read_text()
    assert len(text.encode()) < 1e6 and "<img" not in text
    assert not re.search(r"""(src|href)=["'](?!#)|url\((?!#)|@import""", text)
    for part in ("Flags", "US dollars", "Memory of the plan", "reserved", "embed_tokens", "Assumptions"):
        assert part in text


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
@pytest.mark.parametrize("is_dark", [False, True])
def test_in_a_browser_it_sorts_fits_a_phone_and_follows_the_theme(plan_page, tmp_path, is_dark):
    plan, path = plan_page
    (tmp_path / "probe.html").write_text(PROBE.format(page=html.escape(path.read_text())))
    quiet = ["--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-component-update"]
    flags = [f"--user-data-dir={tmp_path}/profile", f"--blink-settings=preferredColorScheme={int(not is_dark)}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, "--headless", *quiet, *flags, "--dump-dom", (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r'<pre id="out">(.+?)</pre>', dom)[1]))
    first, rising, falling, restored = seen["orders"]
    memory = {set_up.machine: set_up.peak_reserved_bytes for set_up in plan.plans}
    assert first == restored == list(memory)
    assert (rising, falling) == (sorted(memory, key=memory.get), sorted(memory, key=memory.get, reverse=True))
    ink, paper = (int(re.search(r"\d+", seen[name])[0]) for name in ("ink", "paper"))
    assert (seen["overflow"], seen["charts"], ink > paper) == (0, 2, is_dark)
    assert seen["smallest"] >= 10  # pixels, of any label in a chart


def test_results_display_in_notebooks_as_tables_and_charts(plan_page):
    options = {"input": "256", "gpu": "l4"}
    results = [
        command(meta_blocks(1), **options) for command in (dryfit.profile, dryfit.memory, dryfit.speed, dryfit.rank)
    ]
    results += [plan_page[0], dryfit.split(meta_blocks(2), parts=2, **options), dryfit.weights.plan("gpt2")]
    results += [dryfit.bench(nn.Linear(2, 2), input="2", time_budget=1e-3), dryfit.compare(results[2], results[2])]
    for result in results:
        fragment = result._repr_html_()
        assert "<table>" in fragment and "<svg" in fragment, type(result)
        assert not re.search(r"<(html|body|script)|^body|^:root", fragment, re.MULTILINE)
