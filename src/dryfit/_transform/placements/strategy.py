"""Chooses how the ranks share one kernel's work, given its rule and where its inputs are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dryfit._ir.trace import Kernel, TensorSpec
from dryfit._transform.placements.placement import (
    PARTIAL,
    REPLICATE,
    UNDECIDED,
    Placement,
    Shard,
    Shards,
    StorageShard,
    by_tokens,
    is_by_tokens,
    local_spec,
    parts_of,
    placement_of,
    shards_of,
)
from dryfit._transform.placements.rules import (
    Label,
    Labels,
    Rule,
    makes_any_slice,
    maps_elements,
    reads_only_shapes,
    replicated_rule,
    rule_of,
)

_Division = dict[Label, Shard]  # the labels along which the work is divided
_STATISTIC_BYTES = 4


@dataclass(frozen=True, eq=False, slots=True)
class OpStrategy:
    """What a kernel needs of its inputs and what it makes. Operands are named by their positions."""

    input_shards: tuple[Shards, ...]  # the part of each input that one rank works on
    outputs: tuple[Placement, ...]
    gathered: tuple[int, ...] = ()  # sharded inputs that must be made whole first
    summed: tuple[int, ...] = ()  # partial inputs that must be all-reduced first
    carried: tuple[int, ...] = ()  # partial inputs that may stay so, and then make the output partial
    decided: tuple[tuple[int, Placement], ...] = ()  # undecided inputs, with the placements that they now take
    # All-reduces right after the kernel: their bytes, and how many neighbouring ranks take part.
    all_reduces: tuple[tuple[int, int], ...] = ()
    has_rule: bool = True
    is_deferred: bool = False  # the input is undecided, and so the output's reader decides for both


def strategy_of(kernel: Kernel, placements: list[Placement], result: Placement | None, degree: int) -> OpStrategy:
    """Return the strategy that gathers the fewest bytes, given the inputs' placements.

    `result` is the placement of the output's storage if that exists already, as it does for an in-place op.
    """
    is_distributed = any(placement not in (None, REPLICATE, UNDECIDED) for placement in (result, *placements))
    known = rule_of(kernel) if is_distributed else None
    rule = known or replicated_rule(kernel)
    if result is None and placements == [UNDECIDED] and maps_elements(kernel):
        return OpStrategy(((),), (UNDECIDED,), is_deferred=True)
    offers = _offers(kernel, rule, placements)

    def gathered_under(division: _Division) -> tuple[int, ...]:
        return tuple(p for p, own in offers.items() if not own or not _has_share(kernel.inputs[p], own, division))

    def cost(division: _Division) -> tuple[int, int]:
        moved_bytes = sum(kernel.inputs[position].nbytes for position in gathered_under(division))
        return moved_bytes, -parts_of(tuple(division.values()))

    if result is None or result == UNDECIDED:
        usable = {position: own for position, own in offers.items() if own}
        others = [own for position, own in usable.items() if not is_by_tokens(placements[position])]
        follows_tokens = bool(usable) and not others and _may_follow_tokens(kernel, rule, placements)
        choices = list(usable.values()) if follows_tokens else others
        division = _among_all_ranks(min(choices, key=cost, default={}), kernel, degree)
    else:
        follows_tokens = is_by_tokens(result)
        division = _division_of(kernel.outputs[0], rule.outputs[0], result) or {}
    input_shards = tuple(_shards_under(division, *operand) for operand in zip(kernel.inputs, rule.inputs, strict=True))
    outputs, all_reduces = _outputs_under(division, kernel, rule)
    read = range(0 if reads_only_shapes(kernel) else len(placements))
    partial = [position for position in read if placements[position] == PARTIAL]
    carried = () if division else _carried(rule, partial)
    leaves_undecided = not division and makes_any_slice(kernel)
    undecided = [] if leaves_undecided and result else [p for p in read if placements[p] == UNDECIDED]
    if leaves_undecided:
        outputs = tuple(UNDECIDED for _ in outputs)
    decided = [(position, _adopted(kernel.inputs[position], input_shards[position])) for position in undecided]
    if follows_tokens:
        outputs, decided = tuple(map(by_tokens, outputs)), [(position, by_tokens(own)) for position, own in decided]
    return OpStrategy(
        input_shards,
        outputs,
        gathered=gathered_under(division),
        summed=tuple(position for position in partial if position not in carried),
        carried=carried,
        decided=tuple(decided),
        all_reduces=all_reduces,
        has_rule=known is not None,
    )


def local_kernel(kernel: Kernel, inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...]) -> Kernel:
    """Return the kernel that one rank runs on these operands."""
    if (inputs, outputs) == (kernel.inputs, kernel.outputs):
        return kernel
    local = replace(kernel, inputs=inputs, outputs=outputs)
    if kernel.name.startswith("aten.convolution") and local.tensor("input").shape[1] != kernel.tensor("input").shape[1]:
        return replace(local, arguments={**kernel.arguments, "groups": local.tensor("input").shape[1]})
    return local


def _offers(kernel: Kernel, rule: Rule, placements: Sequence[Placement]) -> dict[int, _Division | None]:
    """Return the division that each sharded input allows, by its position."""
    offers = {}
    for position, (spec, labels, placement) in enumerate(zip(kernel.inputs, rule.inputs, placements, strict=True)):
        if labels is not None and isinstance(placement, StorageShard):
            division = _division_of(spec, labels, placement)
            if division or (division is None and spec.numel):
                offers[position] = division
    return offers


def _may_follow_tokens(kernel: Kernel, rule: Rule, placements: Sequence[Placement]) -> bool:
    """Whether an op works on its own tokens, or gathers them.

    An embedding's gradient is sharded by vocabulary. A router's few weights go to the experts' many partial sums.
    """
    elements = [spec.nbytes // spec.item_bytes for spec in kernel.inputs]
    sliced = max(count for count, placement in zip(elements, placements, strict=True) if is_by_tokens(placement))
    sums = [position for position, placement in enumerate(placements) if placement == PARTIAL]
    has_larger_sum = any(position in rule.factors and elements[position] > sliced for position in sums)
    return not (makes_any_slice(kernel) and not reads_only_shapes(kernel)) and not has_larger_sum


def _division_of(spec: TensorSpec, labels: Labels | None, placement: Placement) -> _Division | None:
    """Return the division of work that uses an operand where it lies, or None if the operator allows none."""
    shards = shards_of(spec, placement)
    if shards is None or labels is None:
        return None
    division = {label: shard for shard in shards if (label := labels[shard.dim]) is not None}
    return division if len(division) == len(shards) else None


def _has_share(spec: TensorSpec, own: _Division, division: _Division) -> bool:
    """Whether a rank's slice of an input holds all that the rank needs under a division of the work."""
    for label, shard in own.items():
        size = spec.shape[shard.dim]
        if label not in division or shard.local_size(size) < division[label].moved_to(shard.dim, size).local_size(size):
            return False
    return True


def _among_all_ranks(division: _Division, kernel: Kernel, degree: int) -> _Division:
    """Divide further among the ranks that share a key/value head, where an op makes more heads of it."""
    if len(division) != 1 or parts_of(tuple(division.values())) == degree:
        return division
    ((label, shard),), source = division.items(), kernel.inputs[0]
    if kernel.name == "aten.clone":  # each copies only the repeats of the head that its own query heads use
        dim, sharers = shard.dim + 1, degree // shard.parts
        if dim < len(source.shape) and not source.strides[dim] and source.shape[dim] % sharers == 0:
            return {label: shard, dim - len(source.shape): Shard(dim, sharers)}
    joins = kernel.name in ("aten.cat", "aten.slice_backward")
    if joins and kernel.arguments.get("dim", 0) % len(kernel.outputs[0].shape) == shard.dim:
        return {label: shard._replace(parts=degree)}  # the gradient of a fused projection
    return division


def _shards_under(division: _Division, spec: TensorSpec, labels: Labels | None) -> Shards:
    if labels is None:
        return ()
    shards = (division[label].moved_to(dim, spec.shape[dim]) for dim, label in enumerate(labels) if label in division)
    return tuple(shard for shard in shards if shard.parts > 1)


def _outputs_under(
    division: _Division, kernel: Kernel, rule: Rule
) -> tuple[tuple[Placement, ...], tuple[tuple[int, int], ...]]:
    """Return the outputs' placements, and the all-reduces that cannot wait."""
    parts = parts_of(tuple(division.values()))
    outputs: list[Placement] = []
    all_reduces = []
    for spec, labels in zip(kernel.outputs, rule.outputs, strict=True):
        shards = _shards_under(division, spec, labels)
        placement = placement_of(spec, shards)
        addends = parts // parts_of(shards) if labels is not None and spec.numel else 1
        if addends > 1 and shards:  # the gradient of a key/value head that several ranks hold
            all_reduces.append((local_spec(spec, placement).nbytes, addends))
        outputs.append(PARTIAL if addends > 1 and not shards else placement)
    if rule.row_label in division:
        rows = kernel.inputs[0].numel // kernel.inputs[0].shape[division[rule.row_label].dim]
        all_reduces += [(rows * _STATISTIC_BYTES, parts)] * rule.row_statistics
    return tuple(outputs), tuple(all_reduces)


def _carried(rule: Rule, partial: list[int]) -> tuple[int, ...]:
    """Return the partial inputs in which the operator is linear. A replicated addend counts on one rank only."""
    if rule.addends:
        return tuple(position for position in partial if position in rule.addends)
    return tuple(position for position in partial if position in rule.factors)[:1]


def _adopted(spec: TensorSpec, shards: Shards) -> Placement:
    """Return the placement for an undecided storage. It stays whole if the view covers only part of each run."""
    placement = placement_of(spec, shards)
    if isinstance(placement, StorageShard):
        steps = (stride * spec.item_bytes for size, stride in zip(spec.shape, spec.strides, strict=True) if size > 1)
        if any(step > placement.run_bytes and step % placement.run_bytes for step in steps):
            return REPLICATE
    return placement
