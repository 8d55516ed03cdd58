"""Stores weights in fewer bits, as a checkpoint or --quant says, and changes the products that use them."""

from collections.abc import Mapping
from dataclasses import replace

from dryfit._base.errors import WorkloadError
from dryfit._ir.flops import product_of
from dryfit._ir.module_tree import in_frozen_parts
from dryfit._ir.quantization_facts import checkpoint_method
from dryfit._ir.trace import FORWARD_PHASES, LIFETIME, Kernel, Op, TensorSpec, Trace
from dryfit._transform.cache_schemes import CACHE_SCHEMES, CacheScheme, check_cache_workload
from dryfit._transform.editing import Edit, renamed
from dryfit._transform.quantizers.conversion import conversions_of
from dryfit._transform.quantizers.notes import Notes
from dryfit._transform.quantizers.scheme import Scheme
from dryfit._transform.weight_cache import cached_bytes
from dryfit._transform.weight_products import WeightProduct, WeightUses, weight_uses


def quantize(trace: Trace) -> Trace:
    """Apply the workload's quantization, or else the checkpoint's own."""
    workload = trace.workload
    if workload.quant in CACHE_SCHEMES:
        check_cache_workload(workload)
        if trace.has_adapters:
            raise WorkloadError(f"A cache in {workload.quant} has no adapters. Pass the base, as if they were merged.")
        return _as_cache(trace, CACHE_SCHEMES[workload.quant])
    method = checkpoint_method(trace)
    if not (workload.quant or method):
        return trace
    beside = in_frozen_parts(trace)
    sizes = [(own.spec.numel, own.spec.requires_grad) for n, own in enumerate(trace.parameters) if n not in beside]
    has_adapters = 2 * sum(numel for numel, is_trained in sizes if is_trained) < sum(numel for numel, _ in sizes)
    if workload.mode != "train" or has_adapters or trace.has_adapters:
        return _quantized(trace)
    if workload.quant:
        raise WorkloadError(f"Weights in {workload.quant} cannot be trained. Add --lora RANK, or use --mode infer.")
    return trace.assuming(f"The checkpoint is in {method}; full training is estimated on unquantized weights")


def _quantized(trace: Trace) -> Trace:
    uses, edit = weight_uses(trace), Edit(trace)
    conversions, warnings = conversions_of(trace, uses)
    packed: dict[int, Scheme] = {}
    for quantizer, _, chosen, why_expanded in conversions:
        for number, (layer, scheme) in chosen.items():
            _, spec, storage = trace.parameters[number]
            if not why_expanded:
                nbytes = scheme.nbytes(layer.shape)
                edit.resize(storage, nbytes, unsharded_bytes=scheme.unsharded_bytes(layer.shape))
                packed[number] = Scheme(8 * nbytes / (spec.numel or 1), scheme.method)
            elif quantizer.keeps_scales_when_expanded and layer.family != "experts":
                edit.resize(storage, spec.nbytes + scheme.scale_bytes(layer.shape))
    notes = Notes(trace, uses, conversions)
    warnings = list(dict.fromkeys([*trace.warnings, *warnings, *notes.warnings()]))
    stored = edit.finish(_quantized_ops(edit, uses, packed), warnings=tuple(warnings))
    return stored.assuming(*dict.fromkeys(notes.assumptions()))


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
    packed = dict.fromkeys(sizes, Scheme(cache.bits_per_weight, "fused"))
    note = f"Linear layers, embeddings and the head take {cache.bits_per_weight:.3g} bits a weight ({cache.name})"
    return edit.finish(_quantized_ops(edit, uses, packed)).assuming(note, runtime)


def _quantized_ops(edit: Edit, uses: WeightUses, packed: Mapping[int, Scheme]) -> list[Op]:
    """Return the ops for these packed parameters. A scheme's code has its share of the scales here."""
    trace = edit.trace
    # Autocast's copies of these weights never exist, and the kernels for experts pick theirs in place.
    casts = {
        op.allocates[0]: op.reads[0]
        for op in trace.ops
        if op.kernel.name != "aten.clone" and op.allocates and uses.copies.get(op.allocates[0]) in packed
    }
    kernels: dict[tuple[Kernel, bool, Scheme], tuple[Kernel | None, Kernel]] = {}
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
        if product is not None and (scheme := packed.get(product.parameter)):
            key = (op.kernel, op.phase != "backward", scheme)
            if key not in kernels:
                kernels[key] = _product_kernels(op, product, scheme)
            op = _with_preparation(edit, index, op, *kernels[key])
        ops.append(op)
    _keep_int8_inputs(edit, ops, uses, packed)
    return ops


def _keep_int8_inputs(edit: Edit, ops: list[Op], uses: WeightUses, packed: Mapping[int, Scheme]) -> None:
    """Keep each LLM.int8() layer's input until its backward. bitsandbytes does so, and hides it from checkpointing."""
    weights = {number for number, scheme in packed.items() if scheme.method == "int8"}
    int8 = [index for index, product in uses.products.items() if product.parameter in weights]
    backward = {ops[index].node: index for index in int8 if ops[index].phase == "backward"}
    needed_until: dict[int, int] = {}
    for index in int8:
        if ops[index].phase == "forward" and ops[index].node in backward:
            storage = ops[index].reads[uses.products[index].activation_position]
            needed_until[storage] = max(needed_until.get(storage, 0), backward[ops[index].node])
    for index, op in enumerate(ops if needed_until else ()):
        if early := [storage for storage in op.frees if needed_until.get(storage, 0) > index]:
            ops[index] = op.copy()
            ops[index].frees = tuple(storage for storage in op.frees if storage not in early)
            for storage in early:
                ops[needed_until[storage]].frees += (storage,)
                edit.storages[storage] = edit.storages[storage]._replace(role="activation")


def _product_kernels(op: Op, product: WeightProduct, scheme: Scheme) -> tuple[Kernel | None, Kernel]:
    """Return the kernel that prepares a quantized product's operands, if there is one, and the product's kernel."""
    kernel = op.kernel
    weight, activation = kernel.inputs[product.weight_position], kernel.inputs[product.activation_position]
    is_forward = op.phase in (*FORWARD_PHASES, "recompute")
    # bitsandbytes has a fused kernel for a single row that needs no gradient.
    is_one_row = product_of(kernel).m == 1 and not activation.requires_grad
    if not is_forward or (scheme.method == "expand" and not is_one_row):
        packed = TensorSpec.flat(scheme.code_bytes(weight.shape))
        return Kernel("dryfit.dequantize", (packed,), ("weight",), (weight,)), kernel
    packing = {"weight_bits": scheme.code_bits, "weight_position": product.weight_position, "method": scheme.method}
    narrow = replace(kernel, arguments={**kernel.arguments, **packing})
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
