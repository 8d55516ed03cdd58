"""Pipelines in real processes, against the undivided model."""

import sys
from pathlib import Path

import pipeline_ranks
import pytest
import torch
from safetensors.torch import load_file
from small_models import GPT2, blocks, from_config

import dryfit
from dryfit._capture import torch_private

trains = pytest.mark.skipif(not torch_private.pipelines_can_train(), reason="training a pipeline needs torch 2.13")


@pytest.fixture(scope="module")
def run(forked, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    logs = [folder / f"{rank}.log" for rank in range(3)]
    ranks = [forked([pipeline_ranks.__file__, folder, rank], log) for rank, log in enumerate(logs)]
    try:
        return folder, [rank.wait(timeout=240) for rank in ranks], [log.read_text() for log in logs]
    finally:
        for rank in ranks:
            rank.kill()


@trains
@pytest.mark.parametrize("name", pipeline_ranks.CASES)
def test_the_loss_and_every_gradient_equal_the_undivided_models(run, name):
    folder, _, logs = run
    model, (tokens, targets) = pipeline_ranks.model_of(pipeline_ranks.CASES[name][0]), pipeline_ranks.batch()
    output = model(tokens)
    loss = pipeline_ranks.loss_of(getattr(output, "logits", output), targets)
    loss.backward()
    expected = {key: parameter.grad for key, parameter in model.named_parameters()} | {"loss": loss.detach()}
    files = sorted(folder.glob(f"{name}.*.safetensors"))
    assert len(files) == 3, logs
    found = [item for file in files for item in load_file(file).items()]
    assert {key for key, _ in found} == expected.keys()
    assert len(found) == len(expected) + (name not in ("llama", "tied-on-one-rank"))  # a tied table is on two ranks
    for key, value in found:
        torch.testing.assert_close(value, expected[key], atol=1e-6, rtol=1e-4, msg=key)


@trains
def test_when_a_rank_dies_the_others_end_with_an_error(run):
    _, statuses, logs = run
    assert statuses == [1, 9, 1]
    assert all("RuntimeError" in logs[rank] for rank in (0, 2))


@trains
def test_the_example_trains_under_torchrun(forked, tmp_path):
    from_config(GPT2).save_pretrained(tmp_path)
    script = Path(__file__).parents[1] / "examples/train_pipeline.py"
    launch = [Path(sys.executable).with_name("torchrun"), "--standalone", "--local-addr=127.0.0.1"]
    forked([*launch, "--nproc-per-node=2", script, tmp_path, "--seq=16"], tmp_path / "log").wait(timeout=240)
    log = (tmp_path / "log").read_text()
    losses = [float(line.split()[-1]) for line in log.splitlines() if line.startswith("step")]
    assert len(losses) == 5, log
    assert losses == sorted(losses, reverse=True)


def test_a_schedule_needs_processes_and_a_split():
    model, example = blocks(2, 8), (torch.ones(1, 8),)
    split = dryfit.split(model, args=example, parts=2)
    with pytest.raises(dryfit.DryfitError, match="init_process_group"):
        dryfit.pipeline_schedule(model, split, args=example)
    with pytest.raises(dryfit.DryfitError, match="no split"):
        dryfit.pipeline_schedule(model, {"stages": 2}, args=example)


def test_an_old_torch_is_refused_before_training_starts(monkeypatch):
    model, example = blocks(2, 8), (torch.ones(1, 8),)
    split = dryfit.split(model, args=example, parts=2)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.12.1"))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda _: 2)
    with pytest.raises(dryfit.DryfitError, match=r"needs torch 2\.13 or later, and this is 2\.12\.1"):
        dryfit.pipeline_schedule(model, split, args=example, loss=lambda output, _: output.sum())
