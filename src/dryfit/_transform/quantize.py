"""Stores the linear layers' weights in fewer bits."""

import math
from collections.abc import Container
from dataclasses import replace

from dryfit._base.errors import WorkloadError
from dryfit._ir.flops import product_of
from dryfit._ir.trace import FORWARD_PHASES, LIFETIME, Kernel, Op, TensorSpec, Trace
from dryfit._transform.cache_schemes import CACHE_SCHEMES, CacheScheme, check_cache_workload
from dryfit._transform.editing import Edit, renamed
from dryfit._transform.schemes import SCHEMES, Scheme, scheme_of_checkpoint
from dryfit._transform.weight_cache import cached_bytes
from dryfit._transform.weight_products import WeightProduct, WeightUses, weight_uses


def quantize(trace: Trace) -> Trace:
    """Apply the workload's quantization scheme, or else the checkpoint's own."""
    workload, own = trace.workload, trace.facts.get("quantization")
    if workload.quant in CACHE_SCHEMES:
        check_cache_workload(workload)
        return _as_cache(trace, CACHE_SCHEMES[workload.quant])
    sizes = [(parameter.spec.numel, parameter.spec.requires_grad) for parameter in trace.parameters]
    has_adapters = 2 * sum(numel for numel, is_trained in sizes if is_trained) < sum(numel for numel, _ in sizes)
    trains_all = workload.mode == "train" and not (has_adapters or workload.lora)
    if workload.quant and trains_all:
        raise WorkloadError(f"Weights in {workload.quant} cannot be trained. Add --lora RANK, or use --mode infer.")
    if workload.quant:
        return _quantized(trace, SCHEMES[workload.quant])
    if not own:
        return trace
    if trains_all:
        return trace.assuming("The checkpoint is quantized; full training is estimated on unquantized weights")
    scheme = scheme_of_checkpoint(own)
    if scheme is None:
        warning = f"The checkpoint's quantization ({own.get('quant_method')}) is not modelled: weights are full size"
        return replace(trace, warnings=(*trace.warnings, warning))
    return _quantized(trace, scheme)


def _quantized(trace: Trace, scheme: Scheme) -> Trace:
    uses, edit = weight_uses(trace), Edit(trace)
    keeps_trainable = trace.workload.lora or trace.workload.mode == "train"
    chosen = {
        number
        for number in {product.parameter for product in uses.products.values()} - uses.tables - uses.heads
        if not (keeps_trainable and trace.parameters[number].spec.requires_grad)
        and not scheme.keeps(trace.parameters[number].name)
    }
    if not chosen:
        return replace(trace, warnings=(*trace.warnings, f"The model has no linear layer to store in {scheme.name}"))
    for number in chosen:
        parameter = trace.parameters[number]
        row_scales = 4 * parameter.spec.shape[0] if scheme.method in ("int8", "fp8") else 0
        edit.resize(parameter.storage, math.ceil(parameter.spec.numel * scheme.bits / 8) + row_scales)
    note = f"Linear layers take {scheme.bits:.3g} bits a weight ({scheme.name}); embeddings and their head do not"
    return edit.finish(_quantized_ops(edit, uses, chosen, scheme)).assuming(note)


def _as_cache(trace: Trace, cache: CacheScheme) -> Trace:
    uses, edit = weight_uses(trace), Edit(trace)
    sizes = cached_bytes(trace, uses, cache)
    for number, nbytes in sizes.items():
        edit.resize(trace.parameters[number].storage, nbytes)
    runtime = "The ops and the key-value cache are PyTorch's; MLC's own kernels and paged cache will differ"
    if not cache.bits:
        return edit.finish(trace.ops).assuming(runtime)
    if not sizes:
        return replace(trace, warnings=(*trace.warnings, f"The model has no linear layer to store in {cache.name}"))
    scheme = Scheme(cache.name, cache.bits_per_weight, "fused")
    note = f"Linear layers, embeddings and the head take {scheme.bits:.3g} bits a weight ({scheme.name})"
    return edit.finish(_quantized_ops(edit, uses, sizes.keys(), scheme)).assuming(note, runtime)


def _quantized_ops(edit: Edit, uses: WeightUses, chosen: Container[int], scheme: Scheme) -> list[Op]:
    trace = edit.trace
    # Autocast's copies of these weights never exist.
    casts = {
        op.allocates[0]: op.reads[0]
        for op in trace.ops
        if op.kernel.name == "aten._to_copy" and op.allocates and uses.copies.get(op.allocates[0]) in chosen
    }
    kernels: dict[tuple[Kernel, bool], tuple[Kernel | None, Kernel]] = {}
    ops = []
    for index, original in enumerate(trace.ops):
        op = original
        if casts:
            op = op.copy()
            op.frees = tuple(storage for storage in op.frees if storage not in casts)
            if op.allocates and op.allocates[0] in casts:
                op = op.beside(LIFETIME, frees=op.frees)
            op = renamed(op, casts)
        product = uses.products.get(index)
        if product is not None and product.parameter in chosen:
            key = (op.kernel, op.phase != "backward")
            if key not in kernels:
                kernels[key] = _product_kernels(op, product, scheme)
            op = _with_preparation(edit, index, op, *kernels[key])
        ops.append(op)
    return ops


def _product_kernels(op: Op, product: WeightProduct, scheme: Scheme) -> tuple[Kernel | None, Kernel]:
    """Return the kernel that prepares a quantized product's operands, if there is one, and the product's kernel."""
    kernel = op.kernel
    weight, activation = kernel.inputs[product.weight_position], kernel.inputs[product.activation_position]
    is_forward = op.phase in (*FORWARD_PHASES, "recompute")
    # bitsandbytes has a fused kernel for a single row that needs no gradient.
    is_one_row = product_of(kernel).m == 1 and not activation.requires_grad
    if not is_forward or (scheme.method == "expand" and not is_one_row):
        packed = TensorSpec.flat(math.ceil(weight.numel * scheme.bits / 8))
        return Kernel("dryfit.dequantize", (packed,), ("weight",), (weight,)), kernel
    narrow = replace(kernel, arguments={**kernel.arguments, "weight_bits": scheme.bits, "method": scheme.method})
    if scheme.method in ("fused", "expand"):
        return None, narrow
    scratch = [TensorSpec.dense(activation.shape, "int8")]
    if scheme.method == "int8":  # the product comes out in 32-bit integers, and is then scaled
        scratch.append(TensorSpec.dense(kernel.outputs[0].shape, "int32"))
    return Kernel("dryfit.quantize", (activation,), ("activation",), tuple(scratch)), narrow


def _with_preparation(edit: Edit, index: int, op: Op, preparation: Kernel | None, kernel: Kernel) -> Op:
    op = op.copy()
    op.kernel = kernel
    if preparation is not None:
        scratch = tuple(edit.new_storage(spec.nbytes, "temporary") for spec in preparation.outputs)
        edit.before[index].append(op.beside(preparation, writes=scratch, allocates=scratch))
        op.frees += scratch
    return op
