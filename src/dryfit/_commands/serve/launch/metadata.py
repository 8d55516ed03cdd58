"""Describes a replica in a benchmark's `--metadata`, so that its saved result says what to predict."""

import shlex
from collections.abc import Iterable
from typing import Any

from dryfit._commands.serve.launch.commands import cache_dtype
from dryfit._commands.serve.launch.source import Source
from dryfit._commands.serve.options import DTYPES
from dryfit._commands.serve.splits import Split
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica
from dryfit._serving.scheduling.load import Load

_PREFIX = "dryfit_"
_PRECISIONS = {dtype: precision for precision, dtype in DTYPES.items()}
_TEXTS = ("revision", "engine", "engine_version", "gpu", "precision", "quant", "kv_dtype")
_NUMBERS = {"max_model_len": int, "max_batched_tokens": int, "max_seqs": int, "memory_fraction": float}


def metadata_of(source: Source, model: ServedModel, replica: Replica, load: Load) -> list[str]:
    """Return KEY=VALUE words. The result has the load itself, so they hold when the line's load is changed."""
    kv_dtype = cache_dtype(model, replica)
    values = {
        "model": source.name,
        "revision": source.revision,
        "engine": replica.engine.name,
        "engine_version": replica.engine.release,
        "gpu": replica.gpu.id,
        **{axis: ranks for axis in Split._fields if (ranks := getattr(replica, axis)) > 1},
        "precision": _PRECISIONS[replica.dtype],
        "quant": replica.quant,
        "kv_dtype": kv_dtype and _PRECISIONS.get(kv_dtype, kv_dtype),
        **replica.settings._asdict(),
        "shared_prefix": load.shared_prefix_tokens,
        "lengths": len(load.lengths) > 1 and "uneven",
    }
    return [f"{_PREFIX}{key}={value}" for key, value in values.items() if value]


def set_up_in(fields: Iterable[tuple[str, object]]) -> dict[str, str]:
    """Return dryfit's own metadata among the fields of a saved benchmark."""
    return {key.removeprefix(_PREFIX): str(value) for key, value in fields if key.startswith(_PREFIX)}


def set_up_of(bench_command: str) -> dict[str, str]:
    """Return the metadata that a benchmark saves when this line runs it."""
    return set_up_in(word.partition("=")[::2] for word in shlex.split(bench_command) if "=" in word)


def serve_options(set_up: dict[str, str]) -> dict[str, Any]:
    """Return the keywords that pin this replica in `serve`. It raises ValueError for a number that is none."""
    split = Split(*(int(set_up.get(axis, 1)) for axis in Split._fields))
    numbers = {key: kind(set_up[key]) for key, kind in _NUMBERS.items() if key in set_up}
    return (
        {key: set_up[key] for key in _TEXTS if key in set_up}
        | numbers
        | {"gpus": split.gpus, "parallel": split.spelled}
    )
