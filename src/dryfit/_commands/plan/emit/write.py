"""Writes the job's folder."""

import shlex

from dryfit._base.folders import staged_folder
from dryfit._commands.plan.emit.launch_files import launch_files
from dryfit._commands.plan.emit.request import EmitRequest
from dryfit._commands.plan.result import Emitted, Plan
from dryfit._hardware.prices import Offer
from dryfit._ir.trace import Trace
from dryfit._workload.workload import Workload


def emit_job(request: EmitRequest, plan: Plan, workload: Workload, trace: Trace, offer: Offer | None) -> Emitted:
    """Write the files that run `plan.plans[0]`, whose whole workload is `workload`.

    `trace` is the search's reference trace. `offer` is None for the user's own machine.
    """
    written = launch_files(plan, workload, request.spec)
    with staged_folder(request.folder) as folder:
        for name, text in written.items():
            (folder / name).write_text(text, encoding="utf-8")
        (folder / "launch.sh").chmod(0o755)
    launch = "sh launch.sh" if offer is None else "sky launch sky.yaml"
    command = f"cd {shlex.quote(str(request.folder))} && {launch}"
    return Emitted(folder=str(request.folder), files=list(written), command=command, warnings=[])
