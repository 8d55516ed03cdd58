"""Declares a group of habits, and finds its values for a workload."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, ClassVar, Self, cast

from dryfit._base.errors import WorkloadError
from dryfit._workload.option import Declaration, Option, option_in
from dryfit._workload.workload import Trainer, Workload

_NANOTRON = "megatron_variant=nanotron"


@dataclass(frozen=True)
class Habits:
    """Related habits. Each field is annotated with an `Option`, and its default is what the plain loop does.

    A habit is a setting that a trainer really has, or a thing that its code does. It is never a correction factor.
    """

    title: ClassVar[str]  # in the manual
    by_trainer: ClassVar[Mapping[Trainer, Mapping[str, Any]]] = {}  # where each trainer differs from the plain loop
    of_nanotron: ClassVar[Mapping[str, Any]] = {}  # where it differs from Megatron

    @classmethod
    def of(cls, workload: Workload) -> Self:
        """Return the habits of the workload's trainer, as changed by --habit."""
        found: Self = _habits(cast(Any, cls), workload.trainer, workload.habit)
        return found

    @classmethod
    def declarations(cls) -> dict[str, Declaration[Option]]:
        return {
            each.name: Declaration(each.name, each.type, each.default, option_in(each.type)) for each in fields(cls)
        }


def habit_text(name: str, value: object) -> str:
    """Return the value of --habit that sets a habit."""
    return f"{name}={str(value).lower() if isinstance(value, bool | None) else value}"


@cache
def _habits(group: Any, trainer: Trainer, changes: tuple[str, ...]) -> Any:
    is_nanotron = _NANOTRON in changes
    if is_nanotron and trainer != "megatron":
        raise WorkloadError(f"--habit {_NANOTRON} changes what Megatron does. Add --trainer megatron.")
    usual = {**group.by_trainer.get(trainer, {}), **(group.of_nanotron if is_nanotron else {})}
    habits, declared = group(**usual), group.declarations()
    for name, _, text in (change.partition("=") for change in changes):
        if name in declared:
            try:
                value = declared[name].validated(None if text == "none" not in declared[name].choices else text)
            except WorkloadError as error:
                reason = str(error).partition(": ")[2]
                raise WorkloadError(f"--habit {name} cannot be {text!r}: {reason}") from None
            habits = replace(habits, **{name: value})
    return habits
