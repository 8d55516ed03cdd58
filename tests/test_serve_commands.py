"""The lines that start and measure a replica. benchmarks/serving_commands.py gives them to the engines' own parsers."""

import json
import math
import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from launch_cases import AWKWARD, HUB, USERS, replica_of, words_of, write_programs
from served_models import LLAMA_8B, LLAMA_70B, QWEN3_MOE

from dryfit._commands.serve.launch.benchmark import bench_command
from dryfit._commands.serve.launch.commands import command_warnings, start_command
from dryfit._commands.serve.launch.metadata import serve_options, set_up_of
from dryfit._commands.serve.launch.source import Source, source_of
from dryfit._models.find_model import find_model
from dryfit._models.headers import Headers
from dryfit._models.model_spec import Adapter, ModelSpec
from dryfit._serving.replica import Settings
from dryfit._serving.scheduling.load import Lengths, Load
from dryfit._workload.workload import Workload

FP8_CHECKPOINT = replace(LLAMA_8B, quantization={"quant_method": "modelopt", "quant_algo": "FP8"})
EVERYTHING = {
    **{"tensor": 4, "pipeline": 2, "expert": 4, "dtype": "float16", "has_fp8_cache": True},
    "settings": Settings(9000, 4096, 48, 0.85),
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return write_programs(tmp_path_factory.mktemp("bin"))


def value_of(flag, line, default=None):
    words = shlex.split(line)
    return words[words.index(flag) + 1] if flag in words else default


def test_a_built_in_name_becomes_its_hub_id_and_the_engines_defaults_need_no_flag():
    source = source_of(find_model("llama-3-8b"))
    assert start_command(source, LLAMA_8B, replica_of()) == "vllm serve meta-llama/Meta-Llama-3-8B"
    assert command_warnings(source, LLAMA_8B, replica_of()) == []


def test_a_saved_trace_names_a_checkpoint_only_if_it_is_of_a_built_in_model():
    for name, checkpoint in (("llama-3-8b", HUB.checkpoint), ("LlamaForCausalLM", None)):
        trace = SimpleNamespace(workload=Workload(model=name))
        assert source_of(ModelSpec("saved.trace", "trace", trace)).checkpoint == checkpoint


def test_each_engine_gets_every_setting_in_its_own_words(programs):
    source = Source("a/b", "a/b", "v2")
    lines = {
        name: start_command(source, QWEN3_MOE, replica_of(name, **EVERYTHING)) for name in ("vllm", "sglang", "trtllm")
    }
    assert lines["vllm"] == (
        "vllm serve a/b --revision v2 --tensor-parallel-size 4 --pipeline-parallel-size 2 --enable-expert-parallel "
        "--dtype float16 --kv-cache-dtype fp8 --max-model-len 9000 --max-num-batched-tokens 4096 --max-num-seqs 48 "
        "--gpu-memory-utilization 0.85"
    )
    assert lines["sglang"] == (
        "sglang serve --model-path a/b --revision v2 --tp-size 4 --pp-size 2 --ep-size 4 --dtype float16 "
        "--kv-cache-dtype fp8_e4m3 --context-length 9000 --chunked-prefill-size 4096 --max-running-requests 48 "
        "--mem-fraction-static 0.85"
    )
    *words, options = words_of(lines["trtllm"], programs)
    assert " ".join(words) == (
        "a/b --tp_size 4 --pp_size 2 --ep_size 4 --max_seq_len 9000 --max_num_tokens 4096 --max_batch_size 48 "
        "--kv_cache_free_gpu_memory_fraction 0.85 --extra_llm_api_options"
    )
    cache = {"dtype": "fp8", "free_gpu_memory_fraction": 0.85}
    assert json.loads(options) == {"dtype": "float16", "revision": "v2", "kv_cache_config": cache}


def test_tensorrt_llm_is_told_to_chunk_a_prompt_that_no_step_holds():
    replica = replica_of("trtllm", settings=Settings(max_batched_tokens=2048))
    assert "chunked" not in start_command(HUB, LLAMA_8B, replica, prompt_tokens=2048)
    assert '"enable_chunked_prefill": true' in start_command(HUB, LLAMA_8B, replica, prompt_tokens=2049)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
@pytest.mark.parametrize("quant", ["fp8", "int8", "int4", "mxfp4", "nvfp4"])
def test_no_command_serves_16_bits_for_a_quantized_prediction(engine, quant):
    replica = replica_of(engine, quant=quant)
    line, warnings = start_command(HUB, LLAMA_8B, replica), command_warnings(HUB, LLAMA_8B, replica)
    if quant == "fp8" and engine != "trtllm":
        assert HUB.checkpoint in line and value_of("--quantization", line) == "fp8" and not warnings
    else:
        assert HUB.checkpoint not in line and f"/path/to/{quant}-checkpoint" in line and quant in warnings[0]
        assert HUB.checkpoint not in bench_command(HUB, LLAMA_8B, replica, USERS)


def test_an_engine_that_would_first_load_more_than_fits_needs_an_fp8_checkpoint():
    assert "/path/to/fp8-checkpoint" in start_command(HUB, LLAMA_70B, replica_of("sglang", quant="fp8"))


def test_a_quantized_checkpoint_is_served_as_it_is_and_not_in_another_format():
    assert start_command(HUB, FP8_CHECKPOINT, replica_of(quant="fp8")) == f"vllm serve {HUB.checkpoint}"
    assert HUB.checkpoint not in start_command(HUB, FP8_CHECKPOINT, replica_of(quant="int4"))


def test_a_16_bit_cache_is_stated_where_the_checkpoint_would_make_it_fp8():
    model = replace(LLAMA_8B, quantization={**FP8_CHECKPOINT.quantization, "kv_cache_quant_algo": "FP8"})
    assert value_of("--kv-cache-dtype", start_command(HUB, model, replica_of())) == "bfloat16"
    assert "fp8 cache" in command_warnings(HUB, model, replica_of("trtllm"))[0]


def test_only_a_folder_with_weights_is_served_and_an_adapter_is_merged_first(config_file, tmp_path):
    path = config_file({"model_type": "llama"})
    spec = find_model(path)
    adapted = replace(spec, checkpoint="base/model", adapter=Adapter("adapter", {}, Headers()))
    for source, wanted in ((source_of(spec), "checkpoint with weights"), (source_of(adapted), "merged checkpoint")):
        assert shlex.split(start_command(source, LLAMA_8B, replica_of()))[2].startswith("/path/to/")
        assert wanted in command_warnings(source, LLAMA_8B, replica_of())[0]
    (tmp_path / "pytorch_model.bin").touch()
    assert start_command(source_of(find_model(path)), LLAMA_8B, replica_of()) == f"vllm serve {tmp_path}"


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_the_users_text_reaches_the_program_as_one_word(programs, engine):
    source, replica = Source(AWKWARD, AWKWARD), replica_of(engine)
    assert AWKWARD in words_of(start_command(source, LLAMA_8B, replica), programs)
    assert {AWKWARD, f"dryfit_model={AWKWARD}"} <= set(
        words_of(bench_command(source, LLAMA_8B, replica, USERS), programs)
    )


def test_only_the_first_machine_of_a_replica_answers_requests(programs):
    line = start_command(HUB, LLAMA_8B, replica_of(tensor=8, pipeline=2), nodes=2)
    first, second = (words_of(line, programs, NODE_RANK=rank, MASTER_ADDR="head") for rank in "01")
    assert first[-6:] == ["--nnodes", "2", "--node-rank", "0", "--master-addr", "head"]
    assert second[-5:] == ["--node-rank", "1", "--master-addr", "head", "--headless"]
    assert "Ray" in command_warnings(HUB, LLAMA_8B, replica_of(version="0.10", tensor=16), nodes=2)[0]


@pytest.mark.parametrize(
    ("load", "wanted"),
    [
        ({"concurrency": 50}, ("500", "50", None)),
        ({"rate": 2.5}, ("450", None, "2.5")),
        ({"rate": 2.5, "concurrency": 4, "requests": 9}, ("9", "4", "2.5")),
        ({}, ("1000", None, None)),
    ],
)
def test_the_benchmark_sends_the_load(load, wanted):
    line = bench_command(HUB, LLAMA_8B, replica_of("sglang"), Load((Lengths(1000, 300),), 400, **load))
    assert tuple(value_of(flag, line) for flag in ("--num-prompts", "--max-concurrency", "--request-rate")) == wanted
    assert [value_of(f"--random-{part}-len", line) for part in ("prefix", "input", "output")] == ["400", "600", "300"]
    assert value_of("--port", line) == "30000"


@given(st.lists(st.builds(Lengths, st.integers(1, 5000), st.integers(1, 900)), min_size=2, max_size=9))
def test_a_benchmark_of_uneven_lengths_draws_none_that_the_engine_would_refuse(lengths):
    load = Load(tuple(lengths))
    line = bench_command(HUB, LLAMA_8B, replica_of(), load)
    ratio = float(value_of("--random-range-ratio", line, 0))
    longest = sum(math.ceil(int(value_of(f"--random-{part}-len", line)) * (1 + ratio)) for part in ("input", "output"))
    assert 0 <= ratio < 1 and longest <= load.longest_request_tokens


def test_the_benchmarks_metadata_pins_the_same_replica():
    line = bench_command(HUB, QWEN3_MOE, replica_of(version="0.10", quant="int4", **EVERYTHING), USERS)
    assert serve_options(set_up_of(line)) == {
        **{"engine": "vllm", "engine_version": "0.10", "gpu": "h100-sxm", "gpus": 8},
        **{"parallel": "tensor=4,pipeline=2,expert=4", "precision": "fp16", "quant": "int4", "kv_dtype": "fp8"},
        **EVERYTHING["settings"]._asdict(),
    }
