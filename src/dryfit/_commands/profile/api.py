"""The functions `profile` and `register_flops`."""

from collections.abc import Callable
from typing import Annotated, Any, Unpack

from pydantic import Field

from dryfit._base.collector import collector_paused
from dryfit._base.errors import WorkloadError
from dryfit._commands.profile.counts import profile_of
from dryfit._commands.profile.result import MAX_DEPTH, Profile
from dryfit._commands.profile.view import View, profile_document
from dryfit._console.command import command
from dryfit._console.shared_options import Output
from dryfit._hardware.gpus import Gpu
from dryfit._ir.flops import USER_RULES
from dryfit._ir.trace import Kernel, Trace
from dryfit._predict.session import Loss, ModelSession
from dryfit._report.output import check_destinations, write_output
from dryfit._transform.fp8 import in_fp8
from dryfit._transform.quantize import quantize
from dryfit._transform.recomputation.selective import recompute_selectively
from dryfit._workload.consumer import PIPELINE_OPTIONS, PREDICTED_OPTIONS, Consumer, Ignored
from dryfit._workload.keywords import WorkloadOptions
from dryfit._workload.mesh import gathers_in_16_bits
from dryfit._workload.option import Option

_OF_THE_LOOP = ("optimizer", "keep_grads", "offload")
_OF_THE_CLUSTER = ("gpus_per_node", "keep_gathered", "sequence_parallel", *PIPELINE_OPTIONS)
_ONE_GPU = "profile counts the whole model on one GPU (`dryfit memory` and `dryfit speed` spread it)"
_ONE_MICRO_BATCH = "profile counts one micro-batch, with no optimizer step"
_PROFILE = Consumer(
    "profile",
    honours=PREDICTED_OPTIONS - {*_OF_THE_LOOP, *_OF_THE_CLUSTER, "compile", "network"},
    ignores=(
        # Mixed precision under FSDP runs other ops, so there --gpus and --parallel do change the counts.
        Ignored(
            ("gpus", "parallel", *_OF_THE_CLUSTER), _ONE_GPU, when=lambda workload: not gathers_in_16_bits(workload)
        ),
        Ignored(_OF_THE_CLUSTER, _ONE_GPU),
        # GRPO generates for all of a step's micro-batches at once, so there --accumulate changes the ops.
        Ignored((*_OF_THE_LOOP, "accumulate"), _ONE_MICRO_BATCH, when=lambda workload: workload.objective != "grpo"),
        Ignored(_OF_THE_LOOP, _ONE_MICRO_BATCH),
        Ignored(("compile",), "profile counts eager ops"),
    ),
    default_mode="infer",
)


@command(_PROFILE)
@collector_paused()
def profile(
    model: object,
    *,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    loss: Loss | None = None,
    depth: Annotated[int | None, Field(ge=0, le=MAX_DEPTH), Option("Levels of the module tree to list.")] = None,
    by: Annotated[View, Option("What each row is.")] = "module",
    output: Output = None,
    **workload: Unpack[WorkloadOptions],
) -> Profile:
    """Count parameters, FLOPs and bytes moved, by layer and by operator. `mode="train"` adds backward.

    The result has both views; `by` picks the one that `output` shows.
    """
    check_destinations(output, inputs=[model, workload.get("hardware")])
    session = ModelSession(model, args, kwargs, loss, workload, _PROFILE)
    check_destinations(output, inputs=session.files)
    if gathers_in_16_bits(session.workload) and (workload.get("parallel") or workload.get("gpus")):
        session.warnings.append(f"FSDP only made the weights 16-bit: {_ONE_GPU}")
    recorded, seconds = quantize(in_fp8(recompute_selectively(session.trace(session.workload)))), None
    if session.workload.gpu is not None:
        seconds = _kernel_seconds(recorded, session.gpu(session.workload))
        recorded = recorded.assuming(
            "Times are predicted for each eager kernel on one GPU; `dryfit speed` gives a step"
        )
    result = session.with_warnings(profile_of(recorded, depth, seconds))
    write_output(output, result, lambda _: profile_document(result, by, depth))
    return result


def _kernel_seconds(trace: Trace, gpu: Gpu) -> dict[Kernel, float]:
    from dryfit._estimate.timing.device import Device  # counting alone does not wait for the time model
    from dryfit._estimate.timing.kernel_time import fitted_constants
    from dryfit._estimate.timing.schedule import times_on

    kernels = dict.fromkeys(op.kernel for op in trace.ops)
    times = times_on(kernels, Device.running(trace.workload, gpu), fitted_constants())
    return {kernel: time.seconds for kernel, time in times.items()}


def register_flops(op: object, rule: Callable[[Kernel], int] | None) -> None:
    """Register a rule that counts an operator's FLOPs, or remove it with None.

    `op` is a name such as "mylib::scan", or the operator itself. The rule receives a Kernel and returns its FLOPs;
    0 says that the op does no matrix work.
    """
    spelled = str(getattr(op, "_qualname", op)).replace("::", ".").removeprefix("torch.ops.")
    if "." not in spelled:
        raise WorkloadError(f"{spelled!r} is no operator name. Write it as uncounted_ops does, such as 'mylib.scan'.")
    name = ".".join(spelled.split(".")[:2])  # a rule covers every overload
    if rule is None:
        USER_RULES.pop(name, None)
    else:
        USER_RULES[name] = rule
