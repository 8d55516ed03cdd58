"""Fused scans, against the plain path that transformers really runs and against the sizes that the kernels keep."""

from functools import cache

import pytest
import torch
import transformers
from scan_models import KIMI, MAMBA, MAMBA2, MINIMAX, QWEN3_5, RECURRENT_GEMMA, RWKV, SCAN_MODELS, XLSTM
from small_models import from_config, op_names
from torch.utils.flop_counter import FlopCounterMode

import dryfit
from dryfit._ir.verify import verify_trace


@cache
def model_of(name):
    with torch.device("meta"):
        return from_config(SCAN_MODELS[name])


def trace_of(settings, tokens, batch=1, **options):
    ids = torch.ones(batch, tokens, dtype=torch.long)
    return dryfit.trace(model_of(settings["model_type"]), kwargs={"input_ids": ids, "use_cache": False}, **options)


def bytes_kept_by(trace, *names):
    """What these ops make in forward and leave for backward."""
    made = (s for op in trace.ops if op.phase == "forward" and op.kernel.name in names for s in op.allocates)
    return sum(trace.storages[s].nbytes for s in made if trace.storages[s].role == "activation")


@pytest.mark.parametrize("settings", [MAMBA, MAMBA2, QWEN3_5, KIMI, XLSTM, MINIMAX], ids=lambda s: s["model_type"])
def test_forward_flops_are_those_of_the_plain_path(settings):
    fused, plain = (trace_of(settings, 16, mode="infer", attention=kind) for kind in (None, "eager"))
    assert any(name.startswith("dryfit.") for name in op_names(fused))
    assert not any(name.startswith("dryfit.") for name in op_names(plain))
    assert dryfit.profile(fused).forward_flops == dryfit.profile(plain).forward_flops


@pytest.mark.parametrize("settings", [MAMBA, MAMBA2], ids=lambda s: s["model_type"])
def test_a_whole_mixer_counts_as_a_real_run_does(settings):
    with FlopCounterMode(display=False) as counter:
        from_config(settings)(torch.ones(2, 16, dtype=torch.long), use_cache=False)
    assert dryfit.profile(trace_of(settings, 16, 2, mode="train")).forward_flops == counter.get_total_flops()


@pytest.mark.parametrize("name", ["mamba", "mamba2", "qwen3_5_text", "kimi_linear", "rwkv", "xlstm", "recurrent_gemma"])
def test_a_long_sequence_trains_every_parameter_in_few_ops(name):
    trace = trace_of(SCAN_MODELS[name], 2**17, mode="train")
    verify_trace(trace)
    assert len(trace.ops) < 2500
    assert sum(op.kernel.name == "dryfit.gradient_ready" for op in trace.ops) == len(trace.parameters)
    assert not dryfit.profile(trace).uncounted_ops


def test_the_kernels_keep_no_state_for_each_token():
    tokens, layers, channels = 4096, 2, 128
    chunk_states = channels * (tokens // 2048) * 2 * 8 * 4
    mamba = trace_of(MAMBA, tokens, mode="train")
    assert bytes_kept_by(mamba, "dryfit.selective_scan") == layers * (tokens * channels * 2 + chunk_states)
    assert bytes_kept_by(mamba, "dryfit.causal_conv") == 0  # backward computes it again
    mamba2 = trace_of(MAMBA2, tokens, mode="train")
    assert bytes_kept_by(mamba2, "dryfit.ssd_states", "dryfit.ssd_output") == layers * tokens * channels * 2


@pytest.mark.parametrize("settings", [RECURRENT_GEMMA, MINIMAX], ids=lambda s: s["model_type"])
def test_a_loop_keeps_what_its_own_ops_would(settings):
    def kept(attention):
        trace = trace_of(settings, 24, mode="train", attention=attention)
        in_layer = (op for op in trace.ops if ".layers.0." in trace.module_name(op) and op.phase == "forward")
        made = (trace.storages[s] for op in in_layer for s in op.allocates)
        return sum(storage.nbytes for storage in made if storage.role == "activation")

    assert kept(None) == pytest.approx(kept("eager"), rel=0.03)


def test_the_result_names_the_packages_and_doubts_the_time():
    speed = dryfit.speed(trace_of(MAMBA, 2**17, mode="train"), gpu="h100-sxm")
    assert any("pip install causal-conv1d mamba-ssm" in note for note in speed.assumptions)
    assert any("scan kernels" in warning for warning in speed.warnings)
    plain = trace_of(MAMBA, 2, mode="infer", attention="eager")
    assert any("plain PyTorch path" in note for note in plain.assumptions)


def test_a_config_that_the_kernel_does_not_suit_gets_a_warning():
    assert not trace_of(RWKV, 1024, mode="infer").warnings
    assert "context_length of 1,024" in trace_of(RWKV, 1025, mode="infer").warnings[0]
    assert "chunkwise_kernel" in trace_of(XLSTM, 8, mode="infer").warnings[0]


def test_transformers_gets_its_own_functions_back():
    file = transformers.models.mamba.modeling_mamba
    before = dict(vars(file))
    trace_of(MAMBA, 4, mode="infer")
    assert vars(file) == before


def test_an_emitted_job_installs_the_kernels(config_file, tmp_path):
    job = {"seq": 8, "gpu": "l4", "gpus": 1, "batch": 1, "accumulate": 1, "checkpointing": False, "precision": "bf16"}
    dryfit.plan(config_file(QWEN3_5), emit=tmp_path / "job", **job)
    assert "flash-linear-attention==" in (tmp_path / "job/requirements.txt").read_text()
    assert "--no-build-isolation causal-conv1d==" in (tmp_path / "job/setup.sh").read_text()
