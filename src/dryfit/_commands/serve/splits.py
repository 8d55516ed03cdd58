"""The ways to divide one replica among its GPUs, and what --gpus and --parallel leave of them."""

from collections.abc import Iterator
from typing import NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._workload.mesh import parse_degrees

NODE_GPUS = 8
MAX_REPLICA_GPUS = 256
_KINDS = ("tensor", "pipeline", "expert")
_SEARCHED_COUNTS = (1, 2, 3, 4, 8, 16, 32)
_COPYING_KINDS = ("ddp", "dataparallel")


class Split(NamedTuple):
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1  # among the GPUs of `tensor`

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline

    @property
    def spelled(self) -> str | None:
        """The value of --parallel that gives it."""
        return ",".join(f"{kind}={degree}" for kind, degree in zip(_KINDS, self, strict=True) if degree > 1) or None


class Splitting(NamedTuple):
    """What the user has fixed. `degrees` is empty without --parallel, and holds None for a kind with no degree."""

    gpus: int | None
    degrees: dict[str, int | None]

    def splits(self, *, has_experts: bool) -> list[Split]:
        """Return the splits that are left, the simplest first."""
        counts = [self.gpus] if self.gpus else _SEARCHED_COUNTS
        return [split for gpus in counts for split in self._splits_of(gpus, has_experts)]

    def _splits_of(self, gpus: int, has_experts: bool) -> Iterator[Split]:
        for tensor in range(gpus, 0, -1):
            plain = Split(tensor, gpus // tensor)
            if plain.gpus != gpus or not self._allows(plain):
                continue
            if "expert" not in self.degrees:
                yield plain
                if has_experts and tensor > 1 and not self.degrees:
                    yield plain._replace(expert=tensor)
            elif tensor % (expert := self.degrees["expert"] or tensor) == 0:
                yield plain._replace(expert=expert)

    def _allows(self, split: Split) -> bool:
        if not self.degrees:  # across machines, only a pipeline sends little enough
            is_usual = split.tensor == NODE_GPUS if split.gpus > NODE_GPUS else True
            return split.tensor <= NODE_GPUS and (is_usual or self.gpus is not None)
        wanted = {"tensor": None if "expert" in self.degrees else 1, "pipeline": 1} | self.degrees
        return wanted["tensor"] in (None, split.tensor) and wanted["pipeline"] in (None, split.pipeline)


def splitting_of(gpus: int | None, parallel: str | None) -> Splitting:
    """Read --gpus and --parallel. Degrees fix the count of GPUs, as they do for the other commands."""
    degrees = _degrees(parallel) if parallel is not None else {}
    tensor = degrees.get("tensor", degrees.get("expert", 1))
    pipeline = degrees.get("pipeline", 1)
    product = tensor * pipeline if degrees and tensor and pipeline else None
    if (product or 1) > MAX_REPLICA_GPUS:
        raise WorkloadError(f"--parallel {parallel} takes over {MAX_REPLICA_GPUS} GPUs for one replica. Use fewer.")
    splitting = Splitting(gpus or product, degrees)
    if splitting.splits(has_experts=True):
        return splitting
    if gpus in (None, product):
        raise WorkloadError(f"In --parallel {parallel}, expert shares the GPUs of tensor. Make it divide tensor.")
    raise WorkloadError(
        f"--parallel {parallel} does not make --gpus {gpus}, which are those of one replica: tensor times pipeline. "
        "Make them agree."
    )


def _degrees(parallel: str) -> dict[str, int | None]:
    for part in parallel.lower().replace(" ", "").split(","):
        if (kind := part.partition("=")[0]) in _COPYING_KINDS:
            raise WorkloadError(f"--parallel {kind} makes replicas, whose number serve finds from the load. Drop it.")
        if kind not in _KINDS:
            raise WorkloadError(f"serve has no --parallel {kind!r}. Use tensor, pipeline or expert, as in tensor=4.")
    return parse_degrees(parallel)
