"""Plans a cache's tensors and shards from the config alone."""

from collections.abc import Mapping
from typing import Any

from dryfit._commands.weights.architecture import architecture_of, ignored_settings
from dryfit._commands.weights.layout import Layout, lay_out
from dryfit._commands.weights.manifest import Manifest
from dryfit._commands.weights.result import PlannedTensor, SchemeSize, Shard, WeightPlan
from dryfit._results.base import basis_of
from dryfit._transform.cache_schemes import CACHE_SCHEMES, CacheScheme, find_scheme
from dryfit._workload.workload import Workload


def workload_of(model: str, quant: Any = None) -> Workload:
    return Workload(model=model, mode="infer", quant=quant if quant in CACHE_SCHEMES else None)


def shards_of(manifest: Manifest) -> list[Shard]:
    return [Shard(path=s.path, nbytes=s.nbytes, tensor_count=len(s.records), md5=s.md5) for s in manifest.shards]


def format_notes(schemes: list[CacheScheme], model_type: str | None) -> list[str]:
    notes = []
    if any(scheme.dtype == "float32" and not scheme.legacy for scheme in schemes):
        notes.append("float32 is stored as bfloat16 and widened on loading, as MLC's converter does")
    if schemes[0].legacy and model_type != "gpt_bigcode":
        notes.append(f"Legacy libraries load by position, and {model_type}'s order is not checked against a real file")
    if any(scheme.is_asymmetric for scheme in schemes):
        notes.append("The legacy q4f32_1 follows MLC's source, and is not checked against a real file")
    return notes


def plan_cache(
    name: str, config: Mapping[str, Any], scheme: CacheScheme | None, legacy: bool
) -> tuple[WeightPlan, Manifest | None]:
    architecture = architecture_of(name, config)
    weights = architecture.weights(legacy=legacy)
    schemes = [scheme] if scheme else [find_scheme(quant, legacy=legacy) for quant in CACHE_SCHEMES]
    layouts = [lay_out(weights, each) for each in schemes]
    manifests = [layout.manifest() for layout in layouts]
    layout, manifest = layouts[0], manifests[0]
    assumptions = format_notes(schemes, architecture.model_type)
    if architecture.tied and architecture.family.copies_tied_head:
        assumptions.append("The tied head is stored again, as MLC needs, and counts once among the parameters")
    plan = WeightPlan(
        workload=workload_of(name, scheme and scheme.name),
        assumptions=assumptions,
        warnings=ignored_settings(config, architecture.family),
        basis=basis_of(counted=("params", "nbytes", "bits_per_param", "schemes", "shards", "tensors")),
        legacy=legacy,
        params=layout.params,
        nbytes=manifest.nbytes if scheme else None,
        bits_per_param=layout.bits_per_param if scheme else None,
        schemes=list(map(_size_of, layouts, manifests)),
        shards=shards_of(manifest) if scheme else [],
        tensors=_tensors_of(layout, manifest) if scheme else [],
    )
    return plan, manifest if scheme else None


def _size_of(layout: Layout, manifest: Manifest) -> SchemeSize:
    return SchemeSize(
        quant=layout.scheme.name,
        nbytes=manifest.nbytes,
        memory_bytes=layout.memory_bytes,
        bits_per_param=layout.bits_per_param,
        tensor_count=len(manifest.records),
        shard_count=len(manifest.shards),
    )


def _tensors_of(layout: Layout, manifest: Manifest) -> list[PlannedTensor]:
    owners = {record: stored.weight.name for stored in layout.stored for record in stored.arrays}
    return [
        PlannedTensor(
            weight=owners[record.name], shard=shard.path, **record.model_dump(by_alias=False, exclude={"format"})
        )
        for shard in manifest.shards
        for record in shard.records
    ]
