"""The base of the writers, each of which knows one trainer's keys."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeVar

from dryfit._trainer_configs.writing.edit import EditedKeys, Section
from dryfit._workload.habits.known import GROUPS
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload

Method = TypeVar("Method", bound=Callable[..., None])


def settings_of(workload: Workload) -> dict[str, Any]:
    """Return a workload's options and habits by name, each in one spelling."""
    mesh = mesh_of(workload)
    if mesh.sharding_group.ranks == 1 < mesh.gpus and not workload.offload:  # it then has nothing to share out
        mesh = mesh._replace(sharding=None)
    habits = {name: value for group in GROUPS for name, value in vars(group.of(workload)).items()}
    spelled = {
        "batch": workload.micro_batch,
        "accumulate": workload.micro_batches_per_step,
        "loss_kernel": workload.running_loss_kernel,
        "lora_dropout": workload.lora_dropout or 0.0,
        "gpus": mesh.gpus,
        "parallel": mesh.spelled(),
        "offloaded_state": tuple(part for part in workload.offload if part != "activations"),
    }
    options = {name: value for name, value in vars(workload).items() if name not in ("habit", "chunked_loss")}
    return options | spelled | habits


def writes(*settings: str) -> Callable[[Method], Method]:
    """Mark a writer's method to be run when any of these options or habits changes, or always if none is named."""

    def marked(method: Method) -> Method:
        method.settings = settings  # type: ignore[attr-defined]
        return method

    return marked


class Writer:
    """Edits files that read as `old`, so that they read as `new`. What it cannot express, it leaves as it is.

    With `states_all` it also writes what does not change, as a new file should.
    """

    def __init__(self, files: EditedKeys, old: Workload, new: Workload, *, states_all: bool = False) -> None:
        self.files, self.old, self.new = files, old, new
        self.main, self.mesh, self.settings = Section(files), mesh_of(new), settings_of(new)
        self._states_all = states_all

    @cached_property
    def _changed(self) -> set[str]:
        return {name for name, value in settings_of(self.old).items() if value != self.settings[name]}

    def changes(self, *settings: str) -> bool:
        return self._states_all or not self._changed.isdisjoint(settings)

    def differs(self, setting: str) -> bool:
        return setting in self._changed

    def write(self) -> None:
        for name, settings in self._methods():
            if not settings or self.changes(*settings):
                getattr(self, name)()

    def _methods(self) -> Iterable[tuple[str, tuple[str, ...]]]:
        """Return the marked methods in the order of their first definition. An override need not be marked again."""
        members = (member for owner in reversed(type(self).__mro__) for member in vars(owner).items())
        return {name: method.settings for name, method in members if hasattr(method, "settings")}.items()
