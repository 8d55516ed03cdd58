"""Loads a model from file.py:factory or package.module:factory."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from dryfit._base.errors import ModelError, suggest, summarize
from dryfit._capture.session import weightless
from dryfit._capture.source import Building
from dryfit._models.factory_call import parse_factory


class FactoryOutput(NamedTuple):
    model: Any
    args: Any = None
    kwargs: dict[str, Any] | None = None
    loss: Any = None


def run_factory(spec: str, building: Building) -> tuple[FactoryOutput, list[str]]:
    """Import and call the factory. Return its result and the assumptions made."""
    place, name, args, kwargs = parse_factory(spec)
    with _importable_from(Path(place).resolve().parent if place.endswith(".py") else Path.cwd()):
        module = _import(place)
        if not hasattr(module, name):
            public = [known for known in vars(module) if not known.startswith("_")]
            raise ModelError(f"{place} has no {name!r}.{suggest(name, public)} Name a function that returns the model.")
        factory = getattr(module, name)
        assumptions: list[str] = []
        if isinstance(factory, nn.Module):
            if args or kwargs:
                raise ModelError(
                    f"{place}:{name} is a model that is built already, so it takes no arguments. Drop them."
                )
            return FactoryOutput(factory), assumptions
        _check_arguments(f"{place}:{name}", factory, args, kwargs)
        factory = partial(factory, *args, **kwargs)
        try:
            with building():
                returned = factory()
        except Exception as error:  # for one, transformers refuses to load weights onto the meta device
            if building is not weightless:
                raise
            if (returned := _with_unread_checkpoints(factory)) is None:
                returned = factory()
                assumptions.append(f"The factory was run with real tensors, as it fails without ({summarize(error)})")

    if isinstance(returned, Mapping):
        built = FactoryOutput(*map(returned.get, FactoryOutput._fields))
    else:
        built = FactoryOutput(*returned[:4]) if isinstance(returned, tuple) and returned else FactoryOutput(returned)
    if not isinstance(built.model, nn.Module):
        raise ModelError(
            f"{spec} returned a {type(returned).__name__}. It must return an nn.Module, (model, args), "
            "(model, args, kwargs), or a dict with the keys model, args, kwargs and loss."
        )
    return built, assumptions


def _with_unread_checkpoints(factory: Any) -> Any:
    """Return what the factory builds if `from_pretrained` reads only configs and headers, or None if that fails too."""
    if library := sys.modules.get("transformers.modeling_utils"):
        from dryfit._capture.sources.unread_checkpoint import pretrained_on_meta

        with suppress(Exception), pretrained_on_meta(library), weightless():
            return factory()
    return None


def _check_arguments(name: str, factory: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    if not callable(factory):
        raise ModelError(f"{name} is a {type(factory).__name__}. Name a function that returns the model.")
    try:
        signature = inspect.signature(factory)
    except ValueError:  # a function written in C
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        form = ", ".join(f"{parameter}=..." for parameter in list(signature.parameters)[:4])
        raise ModelError(f"{name} cannot be called so: {error}. Give its arguments as '{name}({form})'.") from error


@contextmanager
def _importable_from(folder: Path) -> Iterator[None]:
    """Put the folder on `sys.path`, so that the file can import its neighbours as a script can."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _import(place: str) -> ModuleType:
    if not place.endswith(".py"):
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            if error.name is None or not f"{place}.".startswith(f"{error.name}."):
                raise
            raise ModelError(
                f"There is no Python module {place!r}.{suggest(place, ('torchvision', 'timm'))} "
                "For a file, write path/to/file.py:factory."
            ) from error
    if not Path(place).is_file():
        raise ModelError(f"There is no file {place}. Check the path.")
    spec = importlib.util.spec_from_file_location(f"dryfit_factory_{Path(place).stem}", place)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # dataclasses look their module up there
    spec.loader.exec_module(module)
    return module
