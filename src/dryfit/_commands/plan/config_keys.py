"""Says a plan's set-up in the keys of the config that was planned for."""

from dryfit._predict.session import ModelSession
from dryfit._results.config_edit import ConfigEdit
from dryfit._trainer_configs.writing.rewriter import Rewriter, filled_in
from dryfit._workload.workload import Workload


def edits_for(session: ModelSession, workload: Workload) -> list[ConfigEdit] | None:
    """Return what to change in the files so that they run this workload. None if there are none, or they cannot."""
    if session.config is None or session.config.main is None or workload.mode != "train":
        return None
    base = filled_in(session.base, session.reference_trace(folded=True).workload)
    rewritten = Rewriter(session.config, base).rewritten(workload)
    return rewritten and rewritten.edits
