"""Turns a public function into a command, whose options are declared only by its signature."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

from dryfit._workload.consumer import Consumer
from dryfit._workload.option import Declaration, Option, option_in
from dryfit._workload.workload import NO_CACHE, OPTIONS

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


class CommandOptions(NamedTuple):
    own: Mapping[str, Declaration[Option]]
    consumer: Consumer | None  # None for a command that takes no workload

    def workload_options(self) -> list[Declaration[Option]]:
        """Return the options that `**workload` takes, with this command's defaults."""
        if self.consumer is None:
            return []
        options = {**OPTIONS, "mode": replace(OPTIONS["mode"], default=self.consumer.default_mode)}
        return [declared for declared in (*options.values(), NO_CACHE) if declared.name not in self.own]

    def offers(self, name: str) -> bool:
        """Return whether --help lists the option.

        The others are still parsed, so that they can be refused or warned of.
        """
        return name in self.own or name not in OPTIONS or (self.consumer is not None and self.consumer.offers(name))


def command(
    consumer: Consumer | None = None,
) -> Callable[[Callable[Parameters, Returned]], Callable[Parameters, Returned]]:
    """Validate a function's options before it runs, and list them in its docstring.

    Each parameter whose annotation holds an `Option` is also a flag. None stands for the parameter's default.
    """

    def decorate(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
        signature = inspect.signature(function)
        own = {
            name: Declaration(name, parameter.annotation, parameter.default, option)
            for name, parameter in signature.parameters.items()
            if (option := option_in(parameter.annotation))
        }

        @wraps(function)
        def validating(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
            for name, declared in own.items():
                if name in kwargs and declared.has_checks:
                    kwargs[name] = declared.default if kwargs[name] is None else declared.validated(kwargs[name])
            return function(*args, **kwargs)

        options = CommandOptions(own, consumer)
        plain = [p.replace(annotation=own[p.name].type) if p.name in own else p for p in signature.parameters.values()]
        vars(validating).update(options=options, __signature__=signature.replace(parameters=plain))
        validating.__doc__ = _documented(inspect.getdoc(function) or "", options)
        return validating

    return decorate


def options_of(function: Callable[..., Any]) -> CommandOptions:
    options: CommandOptions = vars(function)["options"]
    return options


def _documented(docstring: str, options: CommandOptions) -> str:
    shared = [declared for declared in options.workload_options() if options.offers(declared.name)]
    sections = [docstring]
    for title, declarations in (("Options:", options.own.values()), ("Workload options:", shared)):
        if declarations:
            sections.append("\n".join([title, *map(_entry, declarations)]))
    return "\n\n".join(sections)


def _entry(declared: Declaration[Option]) -> str:
    return textwrap.fill(
        f"{declared.name}: {declared.description}", 110, initial_indent=" " * 4, subsequent_indent=" " * 8
    )
