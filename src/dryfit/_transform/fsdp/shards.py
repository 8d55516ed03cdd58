"""What one rank keeps of each parameter: the shard's size, its dtype, and whether it waits on the host."""

from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from dryfit._ir.experts import holders_of
from dryfit._ir.module_tree import in_frozen_parts
from dryfit._ir.offload import pinned_bytes
from dryfit._ir.sharding_units import WIDE_SHARDS_FACT, Units
from dryfit._ir.trace import Label, Parameter, TensorSpec, Trace
from dryfit._transform.editing import Edit, ceil_div
from dryfit._workload.habits.fsdp import FsdpHabits
from dryfit._workload.mesh import Holders, Mesh
from dryfit._workload.sharding_policy import MemoryDevice


class Shard(NamedTuple):
    """A parameter as the pass reads it, and as this rank keeps it."""

    whole: Parameter
    own: Parameter
    holders: Holders
    moved_bytes: int  # the rank's part of what is gathered, as it is stored

    @property
    def ranks(self) -> int:
        return self.holders.sharding.ranks


class Shards:
    """A model's shards by unit. The storages of the whole weights now stand for their gathered copies."""

    def __init__(self, edit: Edit, mesh: Mesh, units: Units) -> None:
        trace, workload = edit.trace, edit.trace.workload
        self.habits = FsdpHabits.of(workload)
        self.is_first_version = self.habits.fsdp_version == 1 and mesh.sharding_group.ranks > 1
        self.are_offloaded = "weights" in workload.offload
        self.by_unit: dict[int, list[Shard]] = {}
        self._edit, self._beside = edit, list[int]()
        ignored, wide = self._ignored(trace), self._kept_in_fp32(trace)
        for number, (parameter, unit) in enumerate(zip(trace.parameters, units.of_parameters(trace), strict=True)):
            if number not in ignored:
                shard = self._shard(parameter, holders_of(parameter, mesh), wide[parameter.spec.requires_grad])
                self.by_unit.setdefault(unit, []).append(shard)
        edit.labels |= {parameter.storage: Label(parameter.name, parameter.spec) for parameter in trace.parameters}
        if self.are_offloaded and self.is_first_version:
            self._pin_flat_parameters()
        own = {shard.whole.storage: shard.own for shards in self.by_unit.values() for shard in shards}
        self.parameters = [own.get(parameter.storage, parameter) for parameter in trace.parameters]
        self.resident = (*(own[s].storage if s in own else s for s in trace.resident), *self._beside)

    @property
    def device(self) -> MemoryDevice:
        """Where each shard and its gradient are. FSDP1 pins flat buffers of many, which are counted apart."""
        if not self.are_offloaded:
            return "gpu"
        return "pinned" if self.habits.fsdp_pin_memory and not self.is_first_version else "host"

    @property
    def are_pinned(self) -> bool:
        return self.habits.fsdp_pin_memory or self.is_first_version

    def _ignored(self, trace: Trace) -> set[int]:
        """Return the parameters that stay whole on every GPU."""
        ignored = in_frozen_parts(trace)
        if not self.habits.fsdp_shards_4bit:
            ignored |= {n for n, p in enumerate(trace.parameters) if trace.storages[p.storage].nbytes < p.spec.nbytes}
        return ignored

    def _kept_in_fp32(self, trace: Trace) -> dict[bool, bool]:
        """Return whether the shards of trained and of frozen weights are fp32, whatever they are gathered in."""
        dtypes, loaded_wide = trace.workload.dtypes, trace.facts.get(WIDE_SHARDS_FACT)
        loaded_wide = loaded_wide if isinstance(loaded_wide, list) else []  # a saved trace's facts are unchecked
        is_master_wide = dtypes.master == "float32"
        is_all_wide = dtypes.autocasts or (is_master_wide and self.habits.fsdp_frozen_fp32)
        return {True: is_master_wide or "trained" in loaded_wide, False: is_all_wide or "frozen" in loaded_wide}

    def _shard(self, parameter: Parameter, holders: Holders, is_wide: bool) -> Shard:
        edit, ranks = self._edit, holders.sharding.ranks
        spec, stored = parameter.spec, edit.storages[parameter.storage]
        dtype = "float32" if is_wide and spec.is_float and spec.item_bytes < 4 else spec.dtype
        flat = TensorSpec.dense((shard_numel(spec, ranks),), dtype, spec.requires_grad)
        gathered_bytes, is_packed = stored.nbytes - stored.unsharded_bytes, stored.nbytes < spec.nbytes
        moved_bytes = ceil_div(gathered_bytes, ranks) if is_packed else flat.nbytes
        scale_bytes = stored.unsharded_bytes if is_packed else 0
        storage = edit.new_storage(moved_bytes + scale_bytes, "weight", device=self.device)
        if self.are_offloaded and scale_bytes:  # they are no parameters, and so stay on the GPU
            edit.resize(storage, moved_bytes, scale_bytes)
            self._beside.append(edit.new_storage(scale_bytes, "weight"))
            edit.labels[self._beside[-1]] = Label(parameter.name)
        edit.resize(parameter.storage, gathered_bytes, stored.unsharded_bytes)
        return Shard(parameter, Parameter(parameter.name, flat, storage), holders, moved_bytes)

    def _pin_flat_parameters(self) -> None:
        """FSDP1 pins each flat shard, and as much again for its gradient even if it is frozen."""
        padding_bytes = 0
        for shards in self.by_unit.values():
            for is_trained in (True, False):
                if nbytes := sum(s.moved_bytes for s in shards if s.own.spec.requires_grad == is_trained):
                    padding_bytes += 2 * pinned_bytes(nbytes) - (1 + is_trained) * nbytes
        self._beside.append(self._edit.new_storage(padding_bytes, "temporary", device="host"))


def shard_numel(spec: TensorSpec, ranks: int) -> int:
    """Return the elements of one rank's shard. The first dimension is padded to a multiple of the ranks."""
    rows = spec.shape[0] if spec.shape else 1
    return ceil_div(rows, ranks) * (spec.numel // rows) if rows else 0


def by_holders(shards: Iterable[Shard]) -> dict[Holders, list[Shard]]:
    """Group a unit's shards by the ranks that exchange them. Under expert parallelism the experts have fewer."""
    groups: dict[Holders, list[Shard]] = {}
    for shard in shards:
        groups.setdefault(shard.holders, []).append(shard)
    return groups


def unit_label(parameters: Iterable[Parameter]) -> Label:
    """Name a flat buffer after the module that holds all of its parameters."""
    modules = [parameter.name.split(".")[:-1] for parameter in parameters]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*modules, strict=False))
    return Label(".".join(names[0] for names in shared) or "(outside the blocks)")
