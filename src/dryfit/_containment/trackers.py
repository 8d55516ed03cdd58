"""Switches experiment trackers off, whatever the script and the user's environment ask for."""

import os
import sys
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from dryfit._containment.imports import when_imported
from dryfit._containment.inert import Inert, InertModule

# wandb has a mode that does nothing. These lack one, or one that a script's arguments cannot undo.
_REPLACED = ("mlflow", "comet_ml", "neptune", "neptune_scale", "clearml", "aim", "trackio", "swanlab", "dagshub")
_COMMON_WORDS = ("aim", "neptune")  # a project's own package may be called this


class _ReplacedTrackers:
    """Imports an inert module in place of a tracker that is installed."""

    def __init__(self) -> None:
        self._replaced: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _REPLACED and self._is_installed(name):
            self._replaced.add(name)
        if name.partition(".")[0] not in self._replaced:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def _is_installed(self, name: str) -> bool:
        spec = PathFinder.find_spec(name)
        if spec is None or spec.origin is None:
            return False
        beside = os.listdir(os.path.dirname(os.path.dirname(spec.origin)))
        return name not in _COMMON_WORDS or any(other.startswith(f"{name}-") for other in beside)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return InertModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def _disable_wandb(wandb: Any) -> None:
    start = wandb.init
    sweep_values: dict[str, Any] = {}

    @wraps(start)
    def init(*arguments: Any, **named: Any) -> Any:
        os.environ["WANDB_MODE"] = "disabled"
        run = start(*arguments, **named | {"mode": "disabled"})
        if sweep_values:
            run.config.update(sweep_values, allow_val_change=True)
        return run

    def sweep(sweep: Any, *_: Any, **__: Any) -> str:
        for name, choice in (sweep() if callable(sweep) else sweep).get("parameters", {}).items():
            sweep_values[name] = choice["values"][0] if "values" in choice else choice.get("value", choice.get("min"))
        return "dry-run"

    def agent(sweep_id: str, function: Any = None, *_: Any, **__: Any) -> None:
        if function is not None:
            function()

    wandb.init, wandb.sweep, wandb.agent = init, sweep, agent
    wandb.login = lambda *_, **__: True
    wandb.Api = Inert()  # it can delete and change runs, in any mode


def _keep_only_tensorboard(integrations: Any) -> None:
    """Trainer needs no tracker to be installed or logged in. TensorBoard only writes files, which the report lists."""
    choose = integrations.get_reporting_integration_callbacks
    integrations.get_reporting_integration_callbacks = lambda report_to: [
        callback for callback in choose(report_to) if callback is integrations.TensorBoardCallback
    ]


def switch_off_trackers(scratch: str) -> None:
    # The variables reach clients that are not imported under their usual names.
    os.environ.update(
        WANDB_MODE="disabled",
        WANDB_ERROR_REPORTING="false",
        MLFLOW_TRACKING_URI=f"file://{scratch}/tmp/mlruns",
        COMET_MODE="offline",
        COMET_START_ONLINE="0",
        NEPTUNE_MODE="debug",
        CLEARML_OFFLINE_MODE="1",
        SWANLAB_MODE="disabled",
        HF_HUB_DISABLE_TELEMETRY="1",
    )
    sys.meta_path.insert(0, _ReplacedTrackers())
    when_imported("wandb", _disable_wandb)
    when_imported("transformers.integrations.integration_utils", _keep_only_tensorboard)
