"""Describes a replica in a benchmark's `--metadata`, so that its saved result says what to predict."""

from dryfit._commands.serve.launch.source import Source
from dryfit._serving.replica import Replica
from dryfit._serving.scheduling.load import Load

PREFIX = "dryfit_"


def metadata_of(source: Source, replica: Replica, load: Load) -> list[str]:
    """Return KEY=VALUE words. The result has the load itself, so they hold when the line's load is changed."""
    if source.name is None:
        return []
    values = {
        "model": source.name,
        "revision": source.revision,
        "engine": f"{replica.engine.name}-{replica.engine.release}",
        "gpu": replica.gpu.id,
        **{axis: ranks for axis in ("tensor", "pipeline", "expert") if (ranks := getattr(replica, axis)) > 1},
        "dtype": replica.dtype,
        "quant": replica.quant,
        "kv_dtype": replica.has_fp8_cache and "fp8",
        **replica.settings._asdict(),
        "shared_prefix": load.shared_prefix_tokens,
    }
    return [f"{PREFIX}{key}={value}" for key, value in values.items() if value]
