"""Builds the trace of one pipeline stage from the trace of the whole model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from dryfit._ir.trace import BACKWARD_PHASES, GRADIENT_READY, LIFETIME, Kernel, Module, Op, Trace
from dryfit._pipeline.buffers import Buffers
from dryfit._pipeline.pieces import Pieces
from dryfit._pipeline.traffic import Traffic
from dryfit._transform.editing import Edit

HAND_OVER = Kernel("dryfit.hand_over", trait="marker")  # ends a chunk's forward, and its backward


class StageBuilder:
    """Builds stage traces. It indexes the ops by piece once, so a stage takes time in proportion to its own size."""

    def __init__(self, pieces: Pieces, traffic: Traffic, buffers: Buffers) -> None:
        self._pieces, self._traffic, self._buffers = pieces, traffic, buffers
        trace = self._trace = pieces.trace
        self._indices: list[list[int]] = [[] for _ in range(pieces.count)]
        self._freed_in_forward: set[int] = set()
        for index, (op, piece) in enumerate(zip(trace.ops, pieces.of_op, strict=True)):
            self._indices[piece].append(index)
            if op.frees and op.phase not in BACKWARD_PHASES:
                self._freed_in_forward.update(op.frees)
        self._resident: list[list[int]] = [[] for _ in range(pieces.count)]
        for storage in trace.resident:
            if trace.storages[storage].role != "input":  # the buffers have those
                for piece in pieces.holders[storage]:
                    self._resident[piece].append(storage)
        self._load_order = {storage: position for position, storage in enumerate(trace.resident)}
        self._numbers = {parameter.storage: number for number, parameter in enumerate(trace.parameters)}
        self._gradients = {op.reads[0]: op.writes[0] for op in trace.ops if op.kernel is GRADIENT_READY}

    def trace_of(self, chunks: Sequence[range]) -> Trace:
        """Return the trace of a stage that runs these chunks.

        In training, its ops are each chunk's forward pass, then each chunk's backward pass in reverse order.
        """
        trace, edit = self._trace, Edit(self._trace)
        needed = {storage for chunk in chunks for piece in chunk for storage in self._resident[piece]}
        resident = sorted(needed, key=self._load_order.__getitem__)
        if trace.workload.mode == "train":
            passes = [self._training_passes(edit, chunk) for chunk in chunks]
            ops = [op for forward, _ in passes for op in forward] + [op for _, back in passes[::-1] for op in back]
        else:
            ops = self._inference_passes(chunks)
        held = [edit.new_storage(int(self._buffers.between(chunk.start, chunk.stop)), "activation") for chunk in chunks]
        numbers = sorted(self._numbers[storage] for storage in resident if storage in self._numbers)
        return replace(
            trace,
            ops=ops,
            storages=edit.storages,
            resident=(*resident, *held),
            parameters=[trace.parameters[number] for number in numbers],
            modules=_modules_of_stage(trace, numbers),
        )

    def _ops(self, chunks: Sequence[range]) -> list[Op]:
        indices = sorted(index for chunk in chunks for piece in chunk for index in self._indices[piece])
        return [self._trace.ops[index] for index in indices]

    def _inference_passes(self, chunks: Sequence[range]) -> list[Op]:
        """Return the chunks' ops for inference or generation.

        A storage that another stage would have freed is freed when the next phase starts. The key-value cache stays.
        """
        ops, result = self._ops(chunks), list[Op]()
        freed_here = {storage for op in ops for storage in op.frees}
        leftovers: list[int] = []
        for op in ops:
            if result and op.phase != result[-1].phase:
                result.append(Op(LIFETIME, op.phase, frees=tuple(leftovers)))
                leftovers.clear()
            result.append(op)
            leftovers += (s for s in op.allocates if s not in freed_here and self._trace.storages[s].role != "cache")
        return [*result, Op(LIFETIME, ops[-1].phase, frees=tuple(leftovers))]

    def _training_passes(self, edit: Edit, chunk: range) -> tuple[list[Op], list[Op]]:
        """Return a chunk's forward ops and backward ops. Tensors sent to the next stage live until backward ends."""
        ops = self._ops([chunk])
        forward = [op for op in ops if op.phase not in BACKWARD_PHASES]
        backward = self._with_own_gradients(edit, ops[len(forward) :], chunk)
        freed_here = {storage for op in forward + backward for storage in op.frees}
        gradients = {op.writes[0] for op in backward if op.kernel is GRADIENT_READY}
        leftovers: defaultdict[bool, tuple[int, ...]] = defaultdict(tuple)
        for op in forward + backward:
            for storage in op.allocates:
                if storage not in freed_here and storage not in gradients:
                    is_sent = self._traffic.last_reader.get(storage, 0) >= chunk.stop
                    leftovers[is_sent or storage not in self._freed_in_forward] += (storage,)
        return (
            [*forward, Op(HAND_OVER, "forward", frees=leftovers[False])],
            [*backward, Op(HAND_OVER, "backward", frees=leftovers[True])],
        )

    def _with_own_gradients(self, edit: Edit, backward: list[Op], chunk: range) -> list[Op]:
        """Rewrite a backward pass so that the chunk has its own gradient for each weight tied to another chunk.

        The stages sum those gradients after the step.
        """
        parts = self._pieces.shared_gradients
        weights = {w for piece in chunk for w in self._resident[piece] if len(self._pieces.holders[w]) > 1}
        foreign = {w for w in weights if not all(piece in chunk for piece in self._pieces.holders[w])}
        foreign &= self._gradients.keys()
        foreign_left, freed, result = set(foreign), set[int](), list[Op]()

        def keep_gradient(weight: int, place: Op) -> None:
            foreign_left.remove(weight)
            gradient = (edit.new_storage(self._trace.storages[self._gradients[weight]].nbytes, "gradient"),)
            result.append(place.beside(LIFETIME, allocates=gradient))
            result.append(place.beside(GRADIENT_READY, reads=(weight,), writes=gradient))

        for op in backward:
            made = [storage for storage in op.writes if parts.get(storage) in foreign]
            if not made:
                result.append(op)
            elif op.kernel is GRADIENT_READY or any(storage in parts for storage in op.reads):
                # A step in adding up the parts.
                result.append(op.beside(LIFETIME, frees=tuple(s for s in op.frees if s not in freed)))
            else:  # the part is made as before, and at once becomes the gradient or is added to it
                result += [op, op.beside(LIFETIME, frees=tuple(made))]
                freed.update(made)
                for weight in foreign_left.intersection(parts[storage] for storage in made):
                    keep_gradient(weight, op)
        for weight in sorted(foreign_left):
            keep_gradient(weight, Op(LIFETIME, "backward"))
        return result


def _modules_of_stage(trace: Trace, numbers: list[int]) -> list[Module]:
    """Return the modules with their parameters renumbered for one stage. Only sharding reads those numbers."""
    if trace.workload.parallel in (None, "pipeline"):
        return trace.modules
    own = {number: place for place, number in enumerate(numbers)}
    return [
        module._replace(parameters=tuple(own[n] for n in module.parameters if n in own))
        if module.parameters
        else module
        for module in trace.modules
    ]
