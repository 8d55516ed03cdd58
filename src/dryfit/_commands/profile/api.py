"""trace, profile and register_flops."""

from collections.abc import Callable
from typing import Any, Unpack

from pydantic import BaseModel, Field

from dryfit._base.errors import WorkloadError
from dryfit._commands.profile.counts import profile_of
from dryfit._commands.profile.result import MAX_DEPTH, Profile
from dryfit._commands.profile.view import View, profile_document
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.kernel_time import fitted_constants
from dryfit._estimate.timing.schedule import times_on
from dryfit._ir.flops import USER_RULES
from dryfit._ir.trace import Kernel
from dryfit._predict.session import Loss, ModelSession
from dryfit._report.output import Destination, check_destinations, write_output
from dryfit._transform.quantize import quantize
from dryfit._workload.workload import WorkloadOptions, parse_options


class _ProfileOptions(BaseModel):
    depth: int | None = Field(default=None, ge=0, le=MAX_DEPTH)
    by: View = "module"


def profile(
    model: object,
    *,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    loss: Loss | None = None,
    depth: int | None = None,
    by: View = "module",
    output: Destination = None,
    **workload: Unpack[WorkloadOptions],
) -> Profile:
    """Counts parameters, FLOPs and bytes moved, by layer and by operator. `mode="train"` adds backward.

    The result has both views; `by` picks the one that `output` shows.
    """
    parse_options(_ProfileOptions, {"depth": depth, "by": by})
    check_destinations(output, inputs=[model, workload.get("hardware")])
    session = ModelSession(model, args, kwargs, loss, workload, default_mode="infer")
    recorded, seconds = quantize(session.trace(session.workload)), None
    if session.workload.gpu is not None:
        device = Device.running(recorded.workload.replace(compile=False), session.gpu(session.workload))
        times = times_on(dict.fromkeys(op.kernel for op in recorded.ops), device, fitted_constants())
        seconds = {kernel: time.seconds for kernel, time in times.items()}
        recorded = recorded.assuming(
            "Times are predicted for each eager kernel on one GPU; `dryfit speed` gives a step"
        )
    result = profile_of(recorded, depth, seconds)
    write_output(output, result, lambda _: profile_document(result, by, depth))
    return result


def register_flops(op: object, rule: Callable[[Kernel], int] | None) -> None:
    """Counts an operator with `rule`, or with None forgets that rule.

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
