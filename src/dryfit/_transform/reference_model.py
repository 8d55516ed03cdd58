"""How a frozen reference model differs from the policy, on whose weights its pass was traced."""

from collections import Counter, defaultdict
from dataclasses import replace

from dryfit._ir.sharding_units import EMBEDDING_FACT, HEAD_FACT, WIDE_SHARDS_FACT
from dryfit._ir.trace import LIFETIME, Label, Op, Trace
from dryfit._transform.editing import Edit, renamed
from dryfit._workload.precision import uniform_precision


def as_loaded(trace: Trace) -> Trace:
    """Return the reference's pass without the fp32 weights that only a model in training is given.

    TRL loads both models alike, so fp32 weights under autocast stay. LLaMA-Factory upcasts only what it trains.
    """
    workload = trace.workload
    trace = replace(trace, facts={name: fact for name, fact in trace.facts.items() if name != WIDE_SHARDS_FACT})
    if workload.dtypes.autocasts and workload.trainer != "llamafactory":
        return trace
    narrow = workload.model_copy(update={"precision": uniform_precision(workload.compute_dtype)})
    return replace(_without_casts(trace) if workload.dtypes.autocasts else trace, workload=narrow)


def _without_casts(trace: Trace) -> Trace:
    """Keep in 16 bits each weight that the pass reads only through autocast's copy."""
    edit, readers = Edit(trace), defaultdict[int, list[Op]](list)
    for op in trace.ops:
        for storage in op.reads if op.kernel.trait != "marker" else ():
            readers[storage].append(op)
    weights: dict[int, int] = {}  # by their copies
    parameters = list(trace.parameters)
    for number, (_, spec, storage) in enumerate(parameters):
        if (casts := readers[storage]) and all(op.kernel.name == "aten._to_copy" and op.allocates for op in casts):
            narrow = casts[0].kernel.outputs[0]
            if narrow.shape == spec.shape and narrow.item_bytes < spec.item_bytes:
                weights |= {op.allocates[0]: storage for op in casts}
                edit.resize(storage, narrow.nbytes)
                parameters[number] = parameters[number]._replace(spec=spec._replace(dtype=narrow.dtype))

    def uncast(op: Op) -> Op:
        op = op.copy() if weights.keys().isdisjoint(op.allocates) else op.beside(LIFETIME, frees=op.frees)
        op.frees = tuple(storage for storage in op.frees if storage not in weights)
        return renamed(op, weights)

    return edit.finish(map(uncast, trace.ops), parameters=parameters)


def with_tied_weights_kept(trace: Trace) -> Trace:
    """Add a whole copy of each tied weight.

    Under FSDP, TRL loads the reference with device_map="auto". accelerate's hooks then outlive the sharding, and with
    them its table of tied weights as they were loaded.
    """
    edit, kept = Edit(trace), list[int]()
    holders = Counter(number for module in trace.modules for number in module.parameters)
    for name, spec, _ in (trace.parameters[number] for number, count in holders.items() if count > 1):
        loaded = spec._replace(dtype=trace.workload.dtypes.parameter)
        kept.append(edit.new_storage(loaded.nbytes, "weight"))
        edit.labels[kept[-1]] = Label(name, loaded)
    return edit.finish(trace.ops, resident=(*trace.resident, *kept))


def as_one_unit(trace: Trace) -> Trace:
    """Return the trace with all its parameters in the root module, so that FSDP finds no other unit."""
    root, *others = trace.modules
    modules = [root._replace(parameters=tuple(range(len(trace.parameters))))]
    modules += (module._replace(parameters=()) for module in others)
    facts = {name: fact for name, fact in trace.facts.items() if name not in (EMBEDDING_FACT, HEAD_FACT)}
    return replace(trace, modules=modules, facts=facts)


def with_buffer_kept(gathered: Trace) -> Trace:
    """Keep the flat buffer of a model's only unit to the end of its pass, since no next gather comes to free it."""
    buffers = tuple(s for op in gathered.ops if op.stream == "communication" for s in op.allocates if s in op.writes)
    ops = [op for op in gathered.ops if not (buffers and op.kernel is LIFETIME and op.frees == buffers)]
    return (
        replace(gathered, ops=[*ops, ops[-1].beside(LIFETIME, frees=buffers)])
        if len(ops) < len(gathered.ops)
        else gathered
    )
