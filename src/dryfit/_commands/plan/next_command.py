"""Spells out the command that a user would run after a plan."""

import os
import shlex
from collections.abc import Iterator, Mapping

from dryfit._base.errors import DryfitError
from dryfit._commands.plan.emit.config_request import checked_for_config
from dryfit._commands.plan.emit.launchable import check_launchable
from dryfit._predict.predictor import SEARCHED_COUNTS
from dryfit._predict.session import ModelSession
from dryfit._workload.mesh import mesh_of
from dryfit._workload.option import flag
from dryfit._workload.workload import OPTIONS, Workload, flag_words

_IN_HOURS = ("deadline", "startup")


def next_command(session: ModelSession, model: str, own_options: Mapping[str, object], lead: Workload) -> str:
    """Return the same plan with --emit if that can run `lead`, or else the command that shows `lead` in detail."""
    if session.spec.kind == "config" and _is_launchable(session, lead):
        return shlex.join(["dryfit", "plan", model, *_given_flags(session), *_flags(own_options), "--emit", "job"])
    command = "split" if mesh_of(lead).pipeline > 1 else "memory"
    mode = ["--mode", "train"] if command == "split" and lead.mode == "train" else []
    return shlex.join(["dryfit", command, model, *mode, *session.flags(lead, SEARCHED_COUNTS)])


def _given_flags(session: ModelSession) -> list[str]:
    """A config pins options too, and those need no flag."""
    asked = session.workload
    if not (session.config and session.config.main):
        return asked.flags(session.pinned & asked.model_dump(exclude_none=True).keys())
    given = (name for name in OPTIONS if name in session.given)
    return [word for name in given for word in flag_words(name, session.given[name], usual=True)]


def _is_launchable(session: ModelSession, workload: Workload) -> bool:
    try:
        if workload.trainer == "plain":
            check_launchable(workload)
        else:
            checked_for_config(session, None, None)
    except DryfitError:
        return False
    return True


def _flags(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        if value is True:
            yield flag(name)
        elif isinstance(value, list | tuple):
            items = list(map(os.fspath, value))
            for item in items if name == "prices" else [",".join(items)]:
                yield from (flag(name), item)
        elif isinstance(value, float):
            yield from (flag(name), _short(value) + ("h" if name in _IN_HOURS else ""))
        elif value is not None and value is not False:
            yield from (flag(name), str(value))


def _short(value: float) -> str:
    """Spell a number as people type it, such as 500M."""
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if value >= scale and value % (scale / 10) == 0:
            return f"{value / scale:.12g}{suffix}"
    return f"{value:.12g}"
