"""Runs the blocks' linear layers in fp8, as torchao's Float8Linear and Transformer Engine's layers do.

Weights, gradients and results keep their dtype. Each of a layer's three products gets fp8 copies of its two factors,
laid out along the axis that it sums over, so backward needs most of them transposed.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import lru_cache

from dryfit._base.errors import WorkloadError
from dryfit._ir.flops import factor_positions
from dryfit._ir.module_tree import ROOT, blocks_of_modules
from dryfit._ir.trace import HOST, Kernel, Op, TensorSpec, Trace
from dryfit._transform.editing import Edit
from dryfit._transform.lifetimes import with_lifetimes, without_work
from dryfit._transform.weight_products import is_router, weight_uses
from dryfit._workload.habits.recomputation import RecomputationHabits
from dryfit._workload.mesh import mesh_of

_FP8 = "float8_e4m3fn"
_SCALED = {"aten.mm": "aten._scaled_mm", "aten.addmm": "aten._scaled_mm", "aten._grouped_mm": "aten._scaled_grouped_mm"}
_ALIGNMENT = {"tensorwise": 16, "rowwise": 16, "mxfp8": 32}  # layers of other widths are left as they are
# How often fused kernels read a tensor to cast it as it lies, and to cast it transposed. A maximum over the whole
# tensor or down its columns takes a pass of its own, and a tensor's one maximum serves both layouts.
_READS = {"tensorwise": (2, 1), "rowwise": (1, 2), "mxfp8": (1, 1)}
_MX_BLOCK = 32  # values that share a scale of one byte
_EAGER = "Without --compile, torchao's casts run as many kernels, and --fp8 is usually slower than 16 bits"
_WIDE_GATHER = "FSDP's gathers are sized and timed in 16 bits, although fp8_all_gather halves them"


def in_fp8(trace: Trace) -> Trace:
    """Apply --fp8."""
    workload = trace.workload
    if workload.fp8 is None:
        return trace
    if workload.quant:
        raise WorkloadError(f"--fp8 casts 16-bit weights, and --quant {workload.quant} has none. Keep one of them.")
    rewrite = _Rewrite(trace, workload.fp8)
    if not rewrite.weights:
        width = _ALIGNMENT[workload.fp8]
        warning = f"--fp8 has no effect: the blocks have no linear layer whose widths are multiples of {width}"
        return replace(trace, warnings=(*trace.warnings, warning))
    result = rewrite.finish()
    return replace(result, warnings=(*result.warnings, *rewrite.warnings())).assuming(*rewrite.assumptions())


class _Rewrite:
    def __init__(self, trace: Trace, recipe: str) -> None:
        habits = RecomputationHabits.of(trace.workload)
        self._trace, self._edit, self._recipe = trace, Edit(trace), recipe
        self._is_engine = habits.fp8_library == "transformer-engine"
        self._is_fused = self._is_engine or trace.workload.compile
        self._asks_for_fp8_gather = habits.fp8_all_gather
        is_sharded = mesh_of(trace.workload).policy.parameters.is_sharded
        self._gathers_fp8 = habits.fp8_all_gather and recipe == "tensorwise" and is_sharded and not self._is_engine
        self._has_other_experts = False
        self.weights = dict(self._weight_positions())
        self._weight_gradients = set(self._find_weight_gradients())
        self._ops: list[Op] = []
        self._casts: dict[Hashable, int] = {}
        self._weight_caches: dict[int, int] = {}
        self._shortened: set[int] = set()

    def _weight_positions(self) -> Iterator[tuple[int, int]]:
        """Yield each product with a converted layer's weight, and the weight's place among its inputs."""
        trace, blocks = self._trace, blocks_of_modules(self._trace)
        for index, product in weight_uses(trace).products.items():
            op, (name, spec, _) = trace.ops[index], trace.parameters[product.parameter]
            is_aligned = not any(size % _ALIGNMENT[self._recipe] for size in spec.shape[-2:])
            is_wanted = blocks[trace.module_of(op)] != ROOT and "lora_" not in name and not is_router(name)
            if op.kernel.name == "aten._grouped_mm" and not self._is_engine:
                self._has_other_experts = True
            elif op.kernel.name in _SCALED and is_aligned and is_wanted:
                yield index, product.weight_position

    def _find_weight_gradients(self) -> Iterator[int]:
        ops = self._trace.ops
        sizes = {(ops[i].node, ops[i].kernel.inputs[position].numel) for i, position in self.weights.items()}
        for index, op in enumerate(ops):
            is_other_product = op.phase == "backward" and op.kernel.name in _SCALED and index not in self.weights
            if is_other_product and (op.node, op.kernel.outputs[0].numel) in sizes:
                yield index

    def finish(self) -> Trace:
        ops = self._trace.ops
        saved = {storage for index in self._weight_gradients for storage in ops[index].reads} if self._is_engine else ()
        for index, op in enumerate(ops):
            if index in self.weights or index in self._weight_gradients:
                factors = factor_positions(op.kernel)
                assert factors is not None
                reads = list(op.reads)
                for position in factors:
                    reads[position] = self._factor(index, position, is_left=position == factors[0])
                    if op.phase != "backward" and position != self.weights[index] and op.reads[position] in saved:
                        # Transformer Engine saves the input's transposed cast, and not the input.
                        self._cast(op, op.reads[position], op.kernel.inputs[position], is_transposed=True)
                        self._shortened.add(op.reads[position])
                order = _operand_order(op.kernel)
                self._ops.append(
                    replace(op, kernel=_scaled(op.kernel, self._recipe), reads=tuple(reads[n] for n in order))
                )
            elif op.kernel.trait == "view" and op.phase == "backward" and not self._shortened.isdisjoint(op.reads):
                self._ops += without_work(op)
            else:
                self._ops.append(op)
        result = with_lifetimes(self._edit, self._ops, self._shortened.difference(self._trace.resident))
        return replace(result, resident=(*result.resident, *self._weight_caches.values()))

    def _factor(self, index: int, position: int, *, is_left: bool) -> int:
        """Return the storage from which a product reads a factor in fp8."""
        op = self._trace.ops[index]
        storage, spec = op.reads[position], op.kernel.inputs[position]
        if self.weights.get(index) != position:
            return self._cast(op, storage, spec, is_transposed=spec.strides[-1 if is_left else -2] != 1)
        if self._is_engine:
            return self._cached_weight(op, storage, spec)
        if op.phase == "backward":
            return self._cast(op, storage, spec, is_transposed=True)
        # Each rank has cast its own shard, which takes next to no time.
        return storage if self._gathers_fp8 else self._cast(op, storage, spec, is_transposed=False)

    def _cached_weight(self, place: Op, weight: int, spec: TensorSpec) -> int:
        """Transformer Engine keeps each weight's two casts from one micro-batch to the next."""
        if weight not in self._weight_caches:
            cache = self._weight_caches[weight] = self._edit.new_storage(2 * self._fp8_bytes(spec), "weight")
            kernel = _fused_cast(spec.numel, spec.dtype, max(_READS[self._recipe]), 2 * self._fp8_bytes(spec))
            self._ops.append(place.beside(kernel, reads=(weight,), writes=(cache,)))
        return self._weight_caches[weight]

    def _fp8_bytes(self, spec: TensorSpec) -> int:
        return spec.numel + (spec.numel // _MX_BLOCK if self._recipe == "mxfp8" else 0)

    def _cast(self, place: Op, storage: int, spec: TensorSpec, *, is_transposed: bool) -> int:
        """Add a cast. Fused layers that read the same tensor share it."""
        # A recomputation casts anew what forward has cast. A transposed cast is for backward, whenever it is made.
        key = (storage, spec.numel, "backward" if is_transposed else place.phase, is_transposed)
        if self._is_fused and key in self._casts:
            return self._casts[key]
        if self._is_fused:
            kernel = _fused_cast(spec.numel, spec.dtype, _READS[self._recipe][is_transposed], self._fp8_bytes(spec))
            cast = self._run(place, kernel, storage)
        else:
            *maximum, widen, scale, clamp, narrow, transpose = _eager_cast(spec.shape, spec.dtype)
            cast = scales = storage
            for kernel in maximum:
                scales = self._run(place, kernel, scales)
            for kernel in (widen, scale, clamp, narrow, *([transpose] if is_transposed else [])):
                cast = self._run(place, kernel, cast)
        self._casts[key] = cast
        return cast

    def _run(self, place: Op, kernel: Kernel, storage: int) -> int:
        result = self._edit.new_storage(kernel.outputs[0].nbytes, "temporary")
        reads = (storage,) + (HOST,) * (len(kernel.inputs) - 1)
        self._ops.append(place.beside(kernel, reads=reads, writes=(result,), allocates=(result,)))
        self._shortened.add(result)
        return result

    def assumptions(self) -> Iterator[str]:
        if self._is_engine:
            yield "Transformer Engine runs the blocks' linear layers in fp8, and keeps two fp8 copies of their weights"
        else:
            yield "torchao runs the blocks' linear layers in fp8, and saves their inputs uncast"
        if self._has_other_experts:
            yield "The experts' grouped products are not in fp8, since torchao converts only linear layers"
        if self._gathers_fp8:
            yield _WIDE_GATHER

    def warnings(self) -> Iterator[str]:
        if not self._is_fused:
            yield _EAGER
        if self._asks_for_fp8_gather and not self._gathers_fp8:
            yield "--habit fp8_all_gather has no effect without FSDP and torchao's --fp8 tensorwise"


def _operand_order(kernel: Kernel) -> list[int]:
    """A scaled product takes its bias after its factors."""
    return [1, 2, 0] if kernel.name == "aten.addmm" else list(range(len(kernel.inputs)))


@lru_cache(maxsize=2**12)
def _scaled(kernel: Kernel, recipe: str) -> Kernel:
    left, right, *others = (kernel.inputs[position] for position in _operand_order(kernel))
    *groups, summed, columns = right.shape
    by_column = TensorSpec.dense((*groups, columns, summed), _FP8).strides
    factors = (
        TensorSpec.dense(left.shape, _FP8, left.requires_grad),
        TensorSpec(right.shape, (*by_column[:-2], 1, summed), _FP8, right.requires_grad),
    )
    names = ("self", "mat2", "bias") if kernel.name == "aten.addmm" else kernel.input_names
    return Kernel(
        _SCALED[kernel.name], (*factors, *others), names, kernel.outputs, {**kernel.arguments, "scaling": recipe}
    )


@lru_cache(maxsize=2**12)
def _fused_cast(numel: int, dtype: str, reads: int, written_bytes: int) -> Kernel:
    read = TensorSpec.dense((reads * numel,), dtype)
    return Kernel("dryfit.fp8_copy", (read,), ("source",), (TensorSpec.dense((written_bytes,), _FP8),))


@lru_cache(maxsize=2**12)
def _eager_cast(shape: tuple[int, ...], dtype: str) -> tuple[Kernel, ...]:
    """Return torchao's kernels: those that find the scale, then four that cast, and one that transposes."""
    given, wide, narrow = (TensorSpec.dense(shape, each) for each in (dtype, "float32", _FP8))
    scale, turned = TensorSpec.dense((), dtype), narrow._replace(strides=(1, shape[0]))

    def pointwise(name: str, spec: TensorSpec) -> Kernel:
        return Kernel(f"aten.{name}", (spec,), ("self",), (spec,), {}, "pointwise")

    return (
        pointwise("abs", given),
        Kernel("aten.amax", (given,), ("self",), (scale,), {}, "reduction"),
        *(pointwise(name, scale) for name in ("clamp", "reciprocal", "mul", "reciprocal")),
        Kernel("aten._to_copy", (given,), ("self",), (wide,)),
        pointwise("mul", wide),
        pointwise("clamp", wide),
        Kernel("aten._to_copy", (wide,), ("self",), (narrow,)),
        Kernel("aten.clone", (turned,), ("self",), (narrow,)),
    )
