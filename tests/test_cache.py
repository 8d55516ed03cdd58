import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from small_models import LLAMA

import dryfit
from dryfit._base import cache
from dryfit._capture import tracer


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DRYFIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], tracer._trace
    monkeypatch.setattr(tracer, "_trace", lambda *arguments: made.append(1) or capture(*arguments))
    return made


def test_a_repeat_with_another_budget_and_other_prices_imports_no_torch(folder, config_file, tmp_path):
    model, options = config_file(LLAMA), {"seq": 64, "samples": 1e6, "gpu": "l4", "global_batch": 8}
    first = dryfit.plan(model, **options).plans[0]
    (tmp_path / "prices.csv").write_text("gpu,usd_per_hour\nl4,0.78\n")
    script = f"""if 1:
        import dryfit, sys
        print(dryfit.plan({model!r}, budget=1e3, prices={str(tmp_path / "prices.csv")!r}, **{options}).plans[0].usd)
        assert not {{"torch", "transformers"}} & set(sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stderr, float(done.stdout)) == ("", pytest.approx(first.hours * 0.78))


def test_the_key_is_the_configs_content_and_the_cards_kernels(folder, config_file, captures):
    options = {"seq": 8, "precision": "fp16"}
    first = dryfit.memory(config_file(LLAMA), gpu="a10", **options)
    moved = dryfit.memory(config_file(LLAMA, "other.json"), gpu="a10", optimizer="adamw", **options)
    assert (len(captures), moved.timeline) == (1, first.timeline)
    assert moved.workload.model.endswith("other.json")
    dryfit.memory(config_file(LLAMA), gpu="t4", **options)
    dryfit.memory(config_file(LLAMA | {"vocab_size": 99}), gpu="a10", **options)
    dryfit.memory(config_file(LLAMA), gpu="a10", no_cache=True, **options)
    assert len(captures) == 4


def test_no_cache_writes_nothing_and_a_factory_is_never_cached(folder, config_file, tmp_path, cli):
    (tmp_path / "model.py").write_text("import torch\ndef build(): return torch.nn.Linear(2, 2)\n")
    assert cli("profile", config_file(LLAMA), "--seq", 4, "--no-cache").exit_code == 0
    assert cli("profile", f"{tmp_path}/model.py:build", "--input", 2).exit_code == 0
    assert not folder.exists()


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"x" + b[-8:]])
def test_a_damaged_cache_heals(folder, config_file, captures, damage):
    expected = dryfit.profile(config_file(LLAMA), seq=4)
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [dryfit.profile(config_file(LLAMA), seq=4) for _ in range(2)] == [expected] * 2
    assert len(captures) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(folder, config_file):
    folder.write_text("a file is in the way")
    assert dryfit.profile(config_file(LLAMA), seq=4).params > 0


def test_it_stays_bounded_and_whole_under_parallel_writers(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 200_000)

    def work(_):
        own = cache.Cache("scope")
        for number in range(150):
            own.put(number, json.dumps([number] * 500))
            assert own.get(number // 2) in (None, json.dumps([number // 2] * 500))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    assert 0 < len(list(folder.iterdir())) * 4096 <= 1.3 * 200_000
