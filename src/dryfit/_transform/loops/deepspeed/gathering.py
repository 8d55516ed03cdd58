"""ZeRO-3's weights, which are gathered for each module that uses them, and ahead of it."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import accumulate

from dryfit._ir.collectives import collective
from dryfit._ir.experts import holders_of
from dryfit._ir.module_tree import in_frozen_parts
from dryfit._ir.outlines import is_outline, unmerged
from dryfit._ir.trace import GRADIENT_READY, LIFETIME, Label, Op, Parameter, TensorSpec, Trace
from dryfit._transform.editing import Edit, ceil_div, gradients_of, renamed
from dryfit._transform.loops.deepspeed.fetches import Fetch, fetches_of
from dryfit._transform.loops.deepspeed.settings import Settings
from dryfit._transform.loops.deepspeed.zero import copying
from dryfit._transform.offload import copied
from dryfit._transform.optimizer import STEP
from dryfit._workload.habits.update import UpdateHabits
from dryfit._workload.mesh import Group, Mesh

_GATHER_STREAM = 1
_PACKED_ITEM_BYTES = 2  # quantized weights are sharded as the 16-bit floats in which they are stored


class Gathering:
    """Follows partitioned_param_coordinator.py, once it has recorded the order of the modules."""

    def __init__(self, stored: Trace, mesh: Mesh, settings: Settings) -> None:
        self._stored, self._mesh, self._settings = stored, mesh, settings
        self._habits, self._edit = UpdateHabits.of(stored.workload), Edit(stored)
        self._offloads = "weights" in stored.workload.offload
        whole = in_frozen_parts(stored)
        self._parameters = {
            parameter.storage: parameter
            for number, parameter in enumerate(stored.parameters)
            if number not in whole and (self._offloads or self._group(parameter).ranks > 1)
        }
        self._nbytes = {w: stored.storages[w].nbytes - stored.storages[w].unsharded_bytes for w in self._parameters}
        self._numel = {
            weight: p.spec.numel
            if self._nbytes[weight] >= p.spec.nbytes
            else self._nbytes[weight] // _PACKED_ITEM_BYTES
            for weight, p in self._parameters.items()
        }
        self._persistent = {weight for weight, numel in self._numel.items() if numel <= settings.persistence}
        self._scales: list[int] = []  # of the weights that are on the host
        self._in_flight: dict[int, tuple[int, list[int]]] = {}  # by weight: what brings it, and the others in that

    def _group(self, parameter: Parameter) -> Group:
        return holders_of(parameter, self._mesh).sharding

    def trace(self) -> Trace:
        """Return the pass, with this rank's slices as its parameters."""
        stored, edit = self._stored, self._edit
        slices = {weight: self._slice_of(parameter) for weight, parameter in self._parameters.items()}
        names = {weight: own.storage for weight, own in slices.items()}
        if is_outline(stored):
            self._gather_the_least()
        else:
            self._follow(fetches_of(stored, self._parameters.keys()))
        trace = edit.finish(
            (renamed(op, names) if op.kernel is GRADIENT_READY else op for op in stored.ops),
            parameters=[slices.get(parameter.storage, parameter) for parameter in stored.parameters],
            resident=(
                *(names.get(storage, storage) for storage in stored.resident),
                *sorted(self._persistent),
                *self._scales,
            ),
        )
        return trace.assuming(self._described()) if self._parameters else trace

    def _slice_of(self, parameter: Parameter) -> Parameter:
        """bitsandbytes' scales are no parameters, so each GPU keeps them whole."""
        edit, weight, ranks = self._edit, parameter.storage, self._group(parameter).ranks
        stored = edit.storages[weight]
        spec = TensorSpec.dense((ceil_div(parameter.spec.numel, ranks),), *parameter.spec[2:])
        nbytes = spec.nbytes if self._nbytes[weight] >= parameter.spec.nbytes else ceil_div(self._nbytes[weight], ranks)
        stream = _GATHER_STREAM if self._settings.overlaps and weight not in self._persistent else 0
        edit.storages[weight] = stored._replace(nbytes=self._nbytes[weight], stream=stream)
        edit.labels[weight] = Label(parameter.name, parameter.spec)
        if not self._offloads:
            return Parameter(parameter.name, spec, edit.new_storage(nbytes + stored.unsharded_bytes, "weight"))
        if stored.unsharded_bytes:
            self._scales.append(edit.new_storage(stored.unsharded_bytes, "weight"))
        return Parameter(parameter.name, spec, edit.new_storage(nbytes, "weight", device="host"))

    @property
    def offloaded_bytes(self) -> int:
        sizes = (ceil_div(self._nbytes[w], self._group(parameter).ranks) for w, parameter in self._parameters.items())
        return sum(sizes) if self._offloads else 0

    def _follow(self, fetches: list[Fetch]) -> None:
        """Add each fetch's gathers and prefetches before its ops, and its releases after them."""
        ops, edit, habits = self._stored.ops, self._edit, self._habits
        queue = [(step, weight) for step, fetch in enumerate(fetches) for weight in fetch.weights]
        passed = list(accumulate((sum(self._numel[weight] for weight in f.weights) for f in fetches), initial=0))
        steps: defaultdict[int, list[int]] = defaultdict(list)
        for step, weight in queue:
            steps[weight].append(step)
        live, wanted_until = set(self._persistent), dict[int, int]()
        live_numel = position = 0
        for step, (first, last, weights) in enumerate(fetches):
            place, before = ops[first], edit.before[first]
            missing = [weight for weight in weights if weight not in live]
            before += self._gather(place, missing)
            live.update(missing)
            live_numel += sum(self._numel[weight] for weight in missing)
            before += (op for weight in weights for op in self._wait(place, weight))

            position = max(position, bisect_right(queue, (step, math.inf)))
            room = min(habits.max_live_parameters - live_numel, self._settings.prefetch)
            ahead, numel = list[int](), 0
            while position < len(queue) and numel < room:
                used_at, weight = queue[position]
                position, wanted_until[weight] = position + 1, used_at
                if weight not in live:
                    live.add(weight)
                    ahead.append(weight)
                    numel += self._numel[weight]
            before += self._gather(place, ahead)
            live_numel += numel

            for weight in weights:
                later = steps[weight][bisect_right(steps[weight], step) :]
                is_reused = bool(later) and passed[later[0]] - passed[step + 1] < habits.max_reuse_distance
                if not (is_reused or weight in self._persistent or wanted_until.get(weight, -1) > step):
                    live.remove(weight)
                    live_numel -= self._numel[weight]
                    edit.after[last].append(ops[last].beside(LIFETIME, frees=(weight,)))

    def _gather(self, place: Op, weights: list[int]) -> list[Op]:
        """Return the start of a gather. One weight arrives in its own storage, and several in a flat buffer."""
        if not weights:
            return []
        target, nbytes = weights[0], sum(self._nbytes[weight] for weight in weights)
        if len(weights) > 1:
            target = self._edit.new_storage(nbytes, "temporary", self._edit.storages[target].stream)
            self._edit.labels[target] = Label("(prefetched weights)")
        self._in_flight |= dict.fromkeys(weights, (target, list(weights)))
        sizes = ((self._parameters[weight], self._nbytes[weight]) for weight in weights)
        return [place.beside(LIFETIME, allocates=(target,)), *self._bringing(place, sizes, (target,))]

    def _bringing(self, place: Op, sizes: Iterable[tuple[Parameter, int]], target: tuple[int, ...]) -> list[Op]:
        by_group: Counter[Group] = Counter()
        for parameter, nbytes in sizes:
            by_group[self._group(parameter)] += nbytes
        ops = []
        for group, nbytes in by_group.items():
            if self._offloads:
                overlaps = bool(target) and self._settings.overlaps
                ops.append(copied(place, "to_gpu", nbytes // group.ranks, overlaps=overlaps, writes=target))
            if group.ranks > 1:
                gather = collective("all_gather", nbytes, group)
                ops.append(
                    place.beside(gather, reads=target, writes=target, stream="communication" if target else "compute")
                )
        return ops

    def _wait(self, place: Op, weight: int) -> list[Op]:
        """Return the wait for a weight. All of a flat buffer is copied out, and it lives until the last is used."""
        if weight not in self._in_flight:
            return []
        target, together = self._in_flight.pop(weight)
        if target == weight:
            return [place.beside(LIFETIME, reads=(weight,))]
        left = sum(self._in_flight.get(other, (None,))[0] == target for other in together)
        ops = []
        if left == len(together) - 1:
            nbytes = self._edit.storages[target].nbytes
            ops.append(place.beside(copying(nbytes), reads=(target,), allocates=tuple(together)))
        return ops if left else [*ops, place.beside(LIFETIME, frees=(target,))]

    def _gather_the_least(self) -> None:
        """An outline's ops read no weights. Forward gathers all that train, and backward all that it did not keep."""
        stored, ready = self._stored, gradients_of(self._stored.ops)
        trained = unmerged(stored, (parameter for weight, parameter in self._parameters.items() if weight in ready))
        sizes = [(p, p.spec.nbytes) for p in trained if p.spec.numel > self._settings.persistence]
        kept_numel = self._habits.max_reuse_distance + 2 * max((p.spec.numel for p, _ in sizes), default=0)
        share = max(1 - kept_numel / max(sum(p.spec.numel for p, _ in sizes), 1), 0)
        target = (self._edit.new_storage(0, "temporary"),)
        for index, part in ((0, 1.0), (len(stored.ops) - 1, share)):
            place, parts = stored.ops[index], [(p, int(nbytes * part)) for p, nbytes in sizes if part]
            self._edit.after[index] += [*self._bringing(place, parts, target), place.beside(LIFETIME, reads=target)]

    def refreshing(self, trained: Iterable[Parameter]) -> list[Op]:
        """Return the gather, after an update, of the trained weights that stay whole."""
        sharded = unmerged(self._stored, (parameter for parameter in trained if parameter.storage in self._parameters))
        small = ((p, p.spec.nbytes) for p in sharded if p.spec.numel <= self._settings.persistence)
        return self._bringing(STEP, small, ())

    def _described(self) -> str:
        return (
            f"ZeRO-3 gathers module by module, with prefetch_bucket_size={self._settings.prefetch:,}, "
            f"max_live_parameters={self._habits.max_live_parameters:,} and "
            f"max_reuse_distance={self._habits.max_reuse_distance:,}"
        )
