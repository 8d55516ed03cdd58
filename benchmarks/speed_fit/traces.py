"""Traces the measured runs, keeping the traces in a folder so that a second fit is quick."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import timm

from dryfit import DryfitError
from dryfit._ir.trace import Kernel, Trace
from dryfit._ir.trace_file import load_trace, save_trace
from dryfit._predict.session import ModelSession
from speed_fit.runs import Run, torch_release

# An image model is traced once at this batch. No width is a multiple of it, so whatever is, scales with the batch.
_PRIME_BATCH = 1009


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def traced(runs: list[Run], folder: Path) -> Iterator[tuple[Run, Trace]]:
    """Yield each run of one model with its trace. Runs are dropped if the model has changed or no longer runs."""
    model = runs[0].model
    if isinstance(model, dict):
        (path := folder / f"config-{_digest(model)}.json").write_text(json.dumps(model))
        model = path
    sessions: dict[tuple[int | None, bool], ModelSession] = {}
    loaded: dict[Path, Trace | None] = {}
    for run in runs:
        options = run.options
        is_image = str(model).startswith(("timm:", "torchvision:"))
        if is_image:
            options = options | {"batch": _PRIME_BATCH, "gpu": None, "compile": False}
        if run.table == "llm_train":  # MPT's layer norms stay in 16 bits, which GPT-2's would not under autocast
            options = options | {"precision": "bf16"}
        path = folder / f"{_digest([run.model, options, run.has_fast_norm])}.json"
        if path not in loaded:
            if not path.exists():
                asked = ModelSession(model, None, None, None, options | {"no_cache": True})
                session = sessions.setdefault((options.get("image"), run.has_fast_norm), asked)
                timm.layers.set_fast_norm(run.has_fast_norm)  # which a model reads as it is built
                try:
                    save_trace(session.trace(asked.workload), path)
                except DryfitError as error:
                    print(f"dropped: {error}"[:200], flush=True)
                    path.write_text("")
            loaded[path] = load_trace(path, text) if (text := path.read_text()) else None
        trace = loaded[path]
        if trace is None or not _is_the_measured_model(trace, run) or _had_other_attention(trace, run):
            continue
        if is_image:
            trace = replace(_with_batch(trace, run.options["batch"]), workload=trace.workload.replace(**run.options))
        if run.table == "llm_train":
            trace = _with_flash_attention(trace)
            trace = replace(trace, workload=trace.workload.replace(precision=run.options["precision"]))
        yield run, trace


def _is_the_measured_model(trace: Trace, run: Run) -> bool:
    """Some of timm's runs first merged branches and norms into convolutions, which barely changes the count."""
    millions = sum(parameter.spec.numel for parameter in trace.parameters) / 1e6
    return "params_m" not in run.row or abs(millions - float(run.row["params_m"])) <= 0.006 + 0.0005 * millions


def _had_other_attention(trace: Trace, run: Run) -> bool:
    """Before torch 2.5, SDPA's fallback stayed in 16 bits. Today's, which is what a trace records, runs in fp32."""
    is_early = run.table.startswith("timm") and torch_release(run.row) < (2, 5)
    return is_early and any(op.kernel.name == "aten._safe_softmax" for op in trace.ops)


def _with_flash_attention(trace: Trace) -> Trace:
    """MPT ran FlashAttention on H100s too, where torch would now pick cuDNN's faster kernel."""
    renamed = {
        kernel: replace(kernel, name=kernel.name.replace("cudnn_attention", "flash_attention"))
        for kernel in {op.kernel for op in trace.ops}
        if "cudnn_attention" in kernel.name
    }
    return replace(trace, ops=[op.running(renamed.get(op.kernel, op.kernel)) for op in trace.ops])


def _with_batch(trace: Trace, batch: int) -> Trace:
    def scaled(size: int) -> int:
        return size // _PRIME_BATCH * batch if size % _PRIME_BATCH == 0 else size

    def rescaled(kernel: Kernel) -> Kernel:
        if kernel.trait in ("marker", "view"):
            return kernel
        inputs, outputs = (
            tuple(
                spec._replace(shape=tuple(map(scaled, spec.shape)), strides=tuple(map(scaled, spec.strides)))
                for spec in specs
            )
            for specs in (kernel.inputs, kernel.outputs)
        )
        # CondConv gives each sample a group of its own.
        arguments = {name: scaled(value) if name == "groups" else value for name, value in kernel.arguments.items()}
        return replace(kernel, inputs=inputs, outputs=outputs, arguments=arguments)

    kernels = {kernel: rescaled(kernel) for kernel in {op.kernel for op in trace.ops}}
    ops = [op.copy() for op in trace.ops]
    for op in ops:
        op.kernel = kernels[op.kernel]
    storages = [storage._replace(nbytes=scaled(storage.nbytes)) for storage in trace.storages]
    return replace(trace, ops=ops, storages=storages)
