"""Sets the blocks and groups of dryfit's paged cache beside those of vLLM's own `get_kv_cache_configs`, on a CPU.

    PYTHONPATH=VLLM_SOURCES python benchmarks/serving_blocks.py CONFIG.json ...

It needs the Python files of vLLM 0.19 or 0.35. vLLM reads each config itself, and sizes its states, blocks and stages.
Both are then given the same bytes. `longest` is the greatest --max-model-len that passes the check at start-up.
That release's rows are replaced in results/serving_blocks.csv.
"""

import csv
import dataclasses
import itertools
import json
import os
import sys
import tempfile
from bisect import bisect_left
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from dryfit._base.errors import WorkloadError
from dryfit._hardware.gpus import find_gpu
from dryfit._predict.session import ModelSession
from dryfit._serving.capacity.pools import pools_of
from dryfit._serving.capacity.stage import loaded_stages
from dryfit._serving.engines import engine_of, traits_of
from dryfit._serving.model.read import served_model
from dryfit._serving.replica import Replica, Settings
from dryfit._serving.sharding import check_divides

RESULTS = Path(__file__).parent / "results/serving_blocks.csv"
CACHE_BYTES, STEP_TOKENS, SEQS, MOST_TOKENS = 3 * 2**30, 2048, 4, 2**24
LAYOUTS = ((1, 1, False), (4, 1, False), (2, 1, True), (2, 3, False))  # tensor, pipeline, and whether the cache is fp8


def imported_release():
    """Import vLLM for a CPU, without that platform's own block size and limits."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_LOGGING_LEVEL="ERROR")
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.check_and_update_config = classmethod(lambda *_: None)
    vllm.platforms._current_platform = CpuPlatform()
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    return engine_of("vllm", vllm.__version__)


def with_architecture(path):
    """Return the config with the class that vLLM picks its model by, which one typed from a paper lacks."""
    config = json.loads(path.read_text())
    config.setdefault("architectures", [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config["model_type"])])
    return json.dumps(config)


def vllm_config(folder, replica, has_states):
    from vllm.engine.arg_utils import EngineArgs

    config = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        enforce_eager=True,
        dtype="bfloat16",
        kv_cache_dtype="fp8" if replica.has_fp8_cache else "auto",
        max_model_len=STEP_TOKENS,
        max_num_batched_tokens=STEP_TOKENS,
        max_num_seqs=SEQS,
        tensor_parallel_size=replica.tensor,
        pipeline_parallel_size=replica.pipeline,
        distributed_executor_backend="mp",
        enable_prefix_caching=not has_states or traits_of(replica.engine).caches_prefixes_of_states,
    ).create_engine_config()
    if config.model_config.use_mla:
        config.cache_config.block_size = 64  # as the GPU's kernels for latent attention ask
    if replica.engine.version >= (0, 34):
        from vllm.platforms.interface import Platform

        config.cache_config.kv_cache_layout, config.scheduler_config.async_scheduling = "LBNHC", True
        backend = SimpleNamespace(customize_spec=lambda spec: spec, get_supported_kernel_block_sizes=lambda: [16])
        if has_states:
            Platform._align_hybrid_block_size(config, backend)
    return config


def layer_kinds(config):
    text = config.model_config.hf_text_config
    if kinds := getattr(text, "layers_block_type", None) or getattr(text, "layer_types", None):
        return kinds
    return ["sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"] * text.num_hidden_layers


def layer_specs(config, kind):
    """Yield what a layer of this kind tells vLLM of its cache: a class, the tensor's layout, and the policy."""
    model, cache, text = config.model_config, config.cache_config, config.model_config.hf_text_config
    if kind in ("mamba", "linear_attention"):
        architecture = model.registry.resolve_model_cls(model.architectures, model)[0]
        shapes = tuple(architecture.get_mamba_state_shape_from_config(config))
        dtypes = architecture.get_mamba_state_dtype_from_config(config)
        padded = {"block_size": cache.mamba_block_size, "page_size_padded": cache.mamba_page_size_padded}
        yield "Mamba", {"shapes": shapes, "dtypes": dtypes, **padded}, {}
    elif kind not in ("mlp", "moe"):
        layout = {
            "block_size": cache.block_size,
            "num_kv_heads": model.get_num_kv_heads(config.parallel_config),
            "head_size": model.get_head_size(),
            "dtype": torch.uint8 if cache.cache_dtype == "fp8" else model.dtype,
        }
        if model.use_mla:
            is_sparse = hasattr(text, "index_topk")
            if is_sparse:
                yield "MLAAttention", layout | {"head_size": text.index_head_dim + 4, "dtype": torch.uint8}, {}
            layout["cache_dtype_str"] = cache.cache_dtype
            yield (
                "MLAAttention",
                layout | {"head_size": 656} if is_sparse and cache.cache_dtype == "fp8" else layout,
                {},
            )
        elif kind == "sliding_attention":
            yield "SlidingWindow", layout, {"sliding_window": text.sliding_window}
        elif kind == "chunked_attention":
            yield "ChunkedLocalAttention", layout, {"attention_chunk_size": text.attention_chunk_size}
        else:
            yield "FullAttention", layout, {}


def vllm_planner(config, engine):
    """Return the call that plans every stage's cache, and raises if --max-model-len does not fit."""
    from vllm.distributed.utils import get_pp_indices
    from vllm.v1 import kv_cache_interface as specs
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.core import single_type_kv_cache_manager as managers

    def entry(name, layout, policy):
        if engine.version < (0, 34):
            return getattr(specs, f"{name}Spec")(**layout, **policy)
        spec = getattr(specs, f"{name}Spec" if name in ("Mamba", "MLAAttention") else "AttentionSpec")(**layout)
        policy = {"enable_prefix_caching": config.cache_config.enable_prefix_caching} if name == "Mamba" else policy
        return getattr(managers, f"{name.replace('MLA', 'Full')}Manager").layer_config(spec, **policy)

    kinds, count = layer_kinds(config), config.parallel_config.pipeline_parallel_size
    workers = [
        {
            f"layers.{number}.cache{index}": entry(*spec)
            for number in range(*get_pp_indices(len(kinds), stage, count))
            for index, spec in enumerate(layer_specs(config, kinds[number]))
        }
        for stage in range(count)
    ]
    if engine.version < (0, 34):
        return lambda: kv_cache_utils.get_kv_cache_configs(config, workers, [CACHE_BYTES] * count)
    from vllm.v1.core import kv_cache_planning as planning

    groups = planning.get_global_kv_cache_groups(config, workers)
    return lambda: planning.get_kv_cache_configs(config, workers, [CACHE_BYTES] * count, groups)


def longest(is_refused):
    return bisect_left(range(1, MOST_TOKENS), True, key=is_refused)


def vllm_figures(config, engine):
    plan = vllm_planner(config, engine)

    def is_refused(tokens):
        config.model_config.max_model_len = tokens
        try:
            plan()
        except ValueError:
            return True
        return False

    config.model_config.max_model_len = 1
    planned = plan()[0]
    return planned.num_blocks, config.cache_config.block_size, len(planned.kv_cache_groups), longest(is_refused)


def dryfit_figures(model, replica):
    pools, stages = pools_of(model, replica, loaded_stages(model, replica)), range(replica.pipeline)
    pool = pools.pool(replica, [CACHE_BYTES] * replica.pipeline, 1)[0]
    tokens = longest(lambda tokens: any(pools.needed_bytes(replica, tokens, stage) > CACHE_BYTES for stage in stages))
    return pool.blocks + 1, pool.block_tokens, len(pool.groups), tokens  # vLLM counts its placeholder block


def compared(paths, engine):
    base = Replica(engine, find_gpu("h100-sxm"), settings=Settings(max_batched_tokens=STEP_TOKENS, max_seqs=SEQS))
    for path, (tensor, pipeline, has_fp8_cache) in itertools.product(paths, LAYOUTS):
        model = served_model(ModelSession(str(path), None, None, None, {}))
        replica = dataclasses.replace(base, tensor=tensor, pipeline=pipeline, has_fp8_cache=has_fp8_cache)
        try:
            check_divides(model, replica)
        except WorkloadError:
            continue
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(with_architecture(path))
            theirs = vllm_figures(vllm_config(folder, replica, any(layer.state for layer in model.layers)), engine)
        row = {"vllm": engine.release, "model": path.stem, "tensor": tensor, "pipeline": pipeline, "fp8": has_fp8_cache}
        names = ("blocks", "block_tokens", "groups", "longest")
        for name, own, their in zip(names, dryfit_figures(model, replica), theirs, strict=True):
            row |= {name: own, f"vllm_{name}": their}
        print(*row.values())
        yield row


def main():
    engine = imported_release()
    rows = list(compared([Path(path) for path in sys.argv[1:]], engine))
    for name in ("blocks", "block_tokens", "groups", "longest"):
        same = sum(row[name] == row[f"vllm_{name}"] for row in rows)
        print(f"{name}: {same} of {len(rows)} equal, {sum(row[name] > row[f'vllm_{name}'] for row in rows)} larger")
    earlier = csv.DictReader(RESULTS.read_text().splitlines() if RESULTS.exists() else ())
    others = [row for row in earlier if row["vllm"] != engine.release]
    with RESULTS.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(others + rows, key=lambda row: row["vllm"]))


if __name__ == "__main__":
    main()
