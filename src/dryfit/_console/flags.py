"""Derives a command's flags from the options that its public function declares."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperCommand

from dryfit._console.command import CommandOptions, options_of
from dryfit._console.shared_options import ENGINE, LIMITS, LOAD, OUTPUT
from dryfit._workload.option import Declaration, Option, flag
from dryfit._workload.workload import OptionGroup, WorkloadOption

_PANEL_ORDER = (LOAD, LIMITS, ENGINE, None, *get_args(OptionGroup), OUTPUT)
_METAVARS = {bool: "", int: "N", float: "X", str: "NAME"}

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        show_default=False,
        help="A built-in name, Hugging Face id, folder, config.json, torchvision:NAME, timm:NAME, file.py:factory, "
        "saved trace, or a config of axolotl, TRL, Trainer, LLaMA-Factory or torchtitan.",
    ),
]
Json = Annotated[bool, typer.Option("--json", metavar="", help="Print the result as JSON.", rich_help_panel="Output")]
Debug = Annotated[
    bool, typer.Option("--debug", metavar="", help="Show the traceback of an error.", rich_help_panel="Output")
]

Callback = Callable[..., None]


def command_for(
    app: typer.Typer, function: Callable[[], Callable[..., Any]], name: str | None = None
) -> Callable[[Callback], Callback]:
    """Add a command with a flag for each option of `function()`, a public function that `@command` decorates.

    The callback declares the positional arguments and the flags that Python has no use for. It receives the rest as
    `**options`. `function` is called only once this command is chosen, so that no command imports another's work.
    """

    def register(callback: Callback) -> Callback:
        class DeferredCommand(TyperCommand):
            """A command that builds its flags on first use, since `dryfit --help` needs only a name and a summary."""

            def __init__(self, **settings: Any) -> None:
                super().__init__(**settings)
                del self.params

            @cached_property
            def whole(self) -> Any:
                return _whole_command(self.name, callback, options_of(function()))

            @cached_property
            def params(self) -> Any:  # type: ignore[override]
                return self.whole.params

            def make_context(self, *args: Any, **kwargs: Any) -> Any:
                return self.whole.make_context(*args, **kwargs)

        app.command(name or callback.__name__, cls=DeferredCommand, help=inspect.getdoc(callback))(lambda: None)
        return callback

    return register


def _whole_command(name: str | None, callback: Callback, options: CommandOptions) -> Any:
    declared = sorted(
        [*options.own.values(), *options.workload_options()], key=lambda each: _PANEL_ORDER.index(each.option.group)
    )
    written = inspect.signature(callback).parameters.values()
    parameters = [
        *(_parameter(each, hidden=not options.offers(each.name)) for each in declared),
        *(each.replace(kind=each.KEYWORD_ONLY) for each in written if each.kind is not each.VAR_KEYWORD),
    ]

    def run(**values: Any) -> None:
        callback(**{key: value for key, value in values.items() if value is not None})

    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    single = typer.Typer(add_completion=False)
    single.command(name, help=inspect.getdoc(callback))(run)
    return typer.main.get_command(single)


def _parameter(declared: Declaration[Option], *, hidden: bool) -> inspect.Parameter:
    """Convert an option to a typer parameter. An omitted flag is None, which distinguishes it from its default.

    Values are only parsed here. The public function validates them, so the command and Python report errors alike.
    """
    option = declared.option
    parsed_as = next((kind for kind in (bool, int, float) if declared.member_types == (kind,)), str)
    spelling = flag(declared.name)
    if declared.default is True or (declared.is_switch and isinstance(option, WorkloadOption)):  # a trainer may set it
        spelling += f"/{flag(f'no_{declared.name}')}"
    settings = typer.Option(
        spelling,
        *filter(None, [option.short_flag]),
        help=declared.description,
        metavar=option.metavar or _METAVARS[parsed_as],
        show_default=False,
        hidden=hidden,
        rich_help_panel=option.group and option.group.capitalize(),
    )
    kind: Any = str if declared.reads_text else parsed_as
    if option.repeats:
        kind = list[str]
    is_required = declared.default is inspect.Parameter.empty
    return inspect.Parameter(
        declared.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if is_required else None,
        annotation=Annotated[kind if is_required else kind | None, settings],
    )
