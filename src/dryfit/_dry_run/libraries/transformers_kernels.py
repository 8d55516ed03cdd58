"""Gives a script's transformers models the stand-ins for CUDA kernels that `dryfit memory` gives them."""

from typing import TYPE_CHECKING, Any

from dryfit._capture.scans.seams import ScanKernels
from dryfit._capture.transformers_support import experts_as_on_cuda
from dryfit._containment.imports import when_imported
from dryfit._dry_run.libraries.replacing import replace

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession

_HUB_KERNELS_NOTE = (
    "No kernels are fetched from the Hub, so layers that transformers would swap for them take its PyTorch path, "
    "which needs at least as much memory"
)


def replace_kernels(session: "ScriptSession", library: Any) -> None:
    enter, scans = session.patches.enter_context, ScanKernels(is_fused=True)

    def write_notes() -> None:
        session.log.assumptions += [note.partition("; --attention")[0] for note in scans.assumptions()]
        session.log.warnings += scans.warnings()

    session.model_hooks.append(scans.stand_in_for_good)
    session.finish_hooks.append(write_notes)
    when_imported("transformers.integrations.moe", lambda _: enter(experts_as_on_cuda(session.gpu, "cuda")))
    if hasattr(library, "kernelize"):
        replace(library, "kernelize", lambda *_, **__: session.log.assumptions.append(_HUB_KERNELS_NOTE))


def refuse_downloads(session: "ScriptSession", kernels: Any) -> None:
    """Make the `kernels` package fail as it does where a kernel has no build, so that its callers fall back."""

    def get_kernel(real: Any, repo_id: str = "", *_: Any, **__: Any) -> None:
        raise ImportError(f"dryfit fetches no kernels, and {repo_id} would need a real CUDA driver (libcuda)")

    replace(kernels, "get_kernel", get_kernel)
