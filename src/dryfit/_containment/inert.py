"""Objects that accept whatever a script does with a tracker, and do nothing."""

from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, Self

_TEXT = "dry-run"
_TEXT_ATTRIBUTES = ("id", "name", "hash", "url", "run_id", "run_uuid", "run_name", "experiment_id", "artifact_uri")


class _Settings(dict[str, Any]):
    """A run's `config`, from which scripts read their own settings back."""

    __setattr__ = dict.__setitem__

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def update(self, values: Any = (), **_: Any) -> None:  # type: ignore[override]
        super().update(vars(values) if hasattr(values, "__dict__") and not hasattr(values, "keys") else values)


_settings = _Settings()


def _attribute(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if name in _TEXT_ATTRIBUTES:
        return _TEXT
    if name in ("connect", "connect_configuration"):  # ClearML hands the settings back
        return lambda *arguments, **named: next(iter([*arguments, *named.values()]))
    if name.startswith("MAX_"):  # MLflow's limits, with which its callers compare
        return 1000
    if name.endswith(("Error", "Exception")):
        return type(name, (Exception,), {})
    return _settings if name == "config" else Inert()


class Inert:
    """Serves as a function, a class, a base class, a decorator, a context manager and an empty container."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return _attribute(name)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if not isinstance(named.get("config"), str | None):
            _settings.update(named["config"])
        decorates = len(arguments) == 1 and not named and isinstance(arguments[0], FunctionType)
        return arguments[0] if decorates else Inert()

    def __getitem__(self, key: Any) -> "Inert":
        return Inert()

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type(_TEXT, (Inert,), {}),)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, Inert)

    def __or__(self, other: object) -> Self:  # in annotations
        return self

    __ror__ = __or__

    def __repr__(self) -> str:
        return _TEXT

    __fspath__ = __repr__


class InertModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name == "__version__":
            from importlib.metadata import distributions

            return next((found.version for found in distributions(name=self.__name__)), "0")
        return _attribute(name)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return Inert()(*arguments, **named)
