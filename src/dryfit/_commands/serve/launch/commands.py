"""The command that starts a replica, in each engine's own words."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from dryfit._commands.serve.launch.source import Source, Weights, weights_for
from dryfit._serving.engines import TRTLLM_PYTORCH, step_limits
from dryfit._serving.formats import with_default_cache
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Engine, EngineName, Replica

DEFAULT_PORTS: dict[EngineName, int] = {"vllm": 8000, "sglang": 30000, "trtllm": 8000}
_FIRST_MACHINE = {
    "vllm": '--master-addr "$MASTER_ADDR" $([ "$NODE_RANK" = 0 ] || echo --headless)',
    "sglang": '--dist-init-addr "$MASTER_ADDR:29500"',
}

Flags = dict[str, object]  # None and False leave a flag out, and True gives it no value


class Unquoted(str):
    """A word of dryfit's own that the shell is to expand."""


def start_command(source: Source, model: ServedModel, replica: Replica, nodes: int = 1, prompt_tokens: int = 0) -> str:
    """Return a shell's line for prompts of up to so many tokens. It leaves to the engine each setting that is None."""
    return start_line(weights_for(source, model, replica), model, replica, nodes, prompt_tokens)


def start_line(weights: Weights, model: ServedModel, replica: Replica, nodes: int, prompt_tokens: int) -> str:
    dtype = replica.dtype if weights.wanted or replica.dtype != model.dtype else None  # another checkpoint may differ
    kv_dtype = cache_dtype(model, replica)
    kv_dtype = kv_dtype if _can_state(kv_dtype, replica.engine) else None
    if replica.engine.name == "trtllm":
        return _trtllm(weights, dtype, replica, must_chunk=prompt_tokens > step_limits(replica)[0])
    line = (_vllm if replica.engine.name == "vllm" else _sglang)(weights, dtype, kv_dtype, replica)
    if nodes == 1 or not joins_machines(replica.engine):
        return line
    return f'{line} --nnodes {nodes} --node-rank "$NODE_RANK" {_FIRST_MACHINE[replica.engine.name]}'


def cache_dtype(model: ServedModel, replica: Replica) -> str | None:
    """Return the cache's dtype if it must be stated: fp8, or 16 bits where the engine would pick fp8 by itself."""
    if replica.has_fp8_cache:
        return "fp8"
    return replica.dtype if with_default_cache(model, replica)[0].has_fp8_cache else None


def joins_machines(engine: Engine) -> bool:
    """Whether the engine's own flags spread a replica over several machines, with no Ray or MPI."""
    return engine.name == "sglang" or (engine.name == "vllm" and engine.version >= (0, 12))


def command_warnings(source: Source, model: ServedModel, replica: Replica, nodes: int = 1) -> list[str]:
    """Return what must be known before the command is run."""
    weights, warnings = weights_for(source, model, replica), []
    if weights.wanted:
        warnings.append(f"The command needs the model's {weights.wanted}. Put its folder or Hub id for {weights.place}")
    if replica.engine.name == "trtllm" and replica.engine.version < TRTLLM_PYTORCH:
        warnings.append(
            f"{replica.engine.title} serves an engine that trtllm-build has compiled, and the command is in the form "
            "of 1.0. Build with the same limits, or use a later release"
        )
    if not _can_state(cache_dtype(model, replica), replica.engine):
        warnings.append(
            f"{replica.engine.title} may pick an fp8 cache, and has no flag for this one. "
            "Use a checkpoint that states none, or predict with --kv-dtype fp8"
        )
    if nodes > 1 and joins_machines(replica.engine):
        warnings.append(f"Run the command on each of a replica's {nodes} machines, with NODE_RANK and MASTER_ADDR set")
    elif nodes > 1:
        launcher = "Ray" if replica.engine.name == "vllm" else "MPI"
        warnings.append(f"A replica spans {nodes} machines. Join them with {launcher} before you run the command")
    return warnings


def shell_line(program: list[str], flags: Flags) -> str:
    return " ".join(
        word if isinstance(word, Unquoted) else shlex.quote(str(word)) for word in (*program, *_words(flags))
    )


def _words(flags: Flags) -> Iterator[object]:
    for flag, value in flags.items():
        if value is True:
            yield flag
        elif isinstance(value, list):
            yield from (flag, *value)
        elif value is not None and value is not False:
            yield from (flag, value)


def _can_state(kv_dtype: str | None, engine: Engine) -> bool:
    if engine.name == "vllm":
        return kv_dtype in (None, "fp8") or (kv_dtype != "float32" and engine.version >= (0, 19))
    return kv_dtype in (None, "fp8") or (engine.name, kv_dtype) == ("sglang", "bfloat16")


def _degree(ranks: int) -> int | None:
    return ranks if ranks > 1 else None


def _vllm(weights: Weights, dtype: str | None, kv_dtype: str | None, replica: Replica) -> str:
    settings = replica.settings
    fp8 = "fp8" if replica.engine.version <= (0, 35) else "fp8_per_tensor"  # 0.35 deprecates the short name
    flags: Flags = {
        "--revision": weights.revision,
        "--tensor-parallel-size": _degree(replica.tensor),
        "--pipeline-parallel-size": _degree(replica.pipeline),
        "--enable-expert-parallel": replica.expert > 1,
        "--dtype": dtype,
        "--quantization": weights.is_quantized_on_loading and fp8,
        "--kv-cache-dtype": kv_dtype,
        "--max-model-len": settings.max_model_len,
        "--max-num-batched-tokens": settings.max_batched_tokens,
        "--max-num-seqs": settings.max_seqs,
        "--gpu-memory-utilization": settings.memory_fraction,
    }
    return shell_line(["vllm", "serve", weights.place], flags)


def _sglang(weights: Weights, dtype: str | None, kv_dtype: str | None, replica: Replica) -> str:
    settings = replica.settings
    flags: Flags = {
        "--model-path": weights.place,
        "--revision": weights.revision,
        "--tp-size": _degree(replica.tensor),
        "--pp-size": _degree(replica.pipeline),
        "--ep-size": _degree(replica.expert),
        "--dtype": dtype,
        "--quantization": weights.is_quantized_on_loading and "fp8",
        "--kv-cache-dtype": "fp8_e4m3" if kv_dtype == "fp8" else kv_dtype,
        "--context-length": settings.max_model_len,
        "--chunked-prefill-size": settings.max_batched_tokens,
        "--max-running-requests": settings.max_seqs,
        "--mem-fraction-static": settings.memory_fraction,
    }
    # Only the later releases of 0.5 have `sglang serve`, and all have the module.
    program = "sglang serve" if replica.engine.version >= (1, 0) else "python -m sglang.launch_server"
    return shell_line(program.split(), flags)


def _trtllm(weights: Weights, dtype: str | None, replica: Replica, *, must_chunk: bool) -> str:
    settings = replica.settings
    flags: Flags = {
        "--tp_size": _degree(replica.tensor),
        "--pp_size": _degree(replica.pipeline),
        "--ep_size": _degree(replica.expert),
        "--max_seq_len": settings.max_model_len,
        "--max_num_tokens": settings.max_batched_tokens,
        "--max_batch_size": settings.max_seqs,
        "--kv_cache_free_gpu_memory_fraction": settings.memory_fraction,
    }
    line = shell_line(["trtllm-serve", weights.place], flags)
    # These have no flag in most releases. The file's `kv_cache_config` replaces the one that the flags make.
    cache = replica.has_fp8_cache and _stated(dtype="fp8", free_gpu_memory_fraction=settings.memory_fraction)
    extra = _stated(dtype=dtype, revision=weights.revision, kv_cache_config=cache, enable_chunked_prefill=must_chunk)
    return f"{line} --extra_llm_api_options <(echo {shlex.quote(json.dumps(extra))})" if extra else line


def _stated(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}
