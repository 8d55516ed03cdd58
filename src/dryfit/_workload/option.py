"""Declares, validates and describes options.

An option is a parameter or a field whose annotation holds an `Option`:

    steps: Annotated[int | None, Field(ge=1, le=100), Option("Steps in the timeline.", default="2")] = None
"""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Generic, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BeforeValidator, ConfigDict, TypeAdapter, ValidationError

from dryfit._base.errors import WorkloadError
from dryfit._workload.synonyms import Synonyms


@dataclass(frozen=True)
class Option:
    """An option's help text and command-line presentation. Its type and default come from the annotated field."""

    help: str
    _: KW_ONLY
    default: str | None = None  # in words, where leaving the option out lets dryfit or the model decide
    metavar: str | None = None
    group: str | None = None  # the panel of --help that lists it
    short_flag: str | None = None
    repeats: bool = False  # the flag is given once for each item, and not once with commas
    synonyms: Synonyms | None = None


OptionT = TypeVar("OptionT", bound=Option, covariant=True)


@dataclass(frozen=True)
class Declaration(Generic[OptionT]):
    """An option with its name, its whole annotation and its default value."""

    name: str
    annotation: Any
    default: Any
    option: OptionT

    @property
    def type(self) -> Any:
        return get_args(self.annotation)[0]

    @cached_property
    def member_types(self) -> tuple[Any, ...]:
        """The members of the option's union type, without None."""
        return tuple(_members(self.type))

    @property
    def choices(self) -> tuple[str, ...]:
        return tuple(value for kind in self.member_types if get_origin(kind) is Literal for value in get_args(kind))

    @property
    def is_switch(self) -> bool:
        return self.member_types == (bool,)

    @property
    def reads_text(self) -> bool:
        """Whether the option has its own way to read a text, such as 10B for a number."""
        return any(isinstance(extra, BeforeValidator) for extra in self.annotation.__metadata__)

    @property
    def has_checks(self) -> bool:
        """Whether the option has choices or validators beyond its plain type."""
        return bool(self.choices) or not all(isinstance(extra, Option) for extra in self.annotation.__metadata__)

    @property
    def default_text(self) -> str:
        if self.option.default is not None:
            return self.option.default
        return "" if self.is_switch or self.default in (None, ()) else str(self.default)

    @property
    def description(self) -> str:
        """The help, the choices and the default, as sentences."""
        sentences = [self.option.help]
        if self.choices:
            sentences.append(f"One of {in_words(self.choices, 'or')}.")
        if self.default_text:
            sentences.append(f"Default: {self.default_text}.")
        return " ".join(sentences)

    def validated(self, value: Any) -> Any:
        """Return the value as the declared type, or raise a WorkloadError that names the flag."""
        if synonyms := self.option.synonyms:
            if advice := synonyms.advice(value):
                raise WorkloadError(f"{flag(self.name)} cannot be {value!r}: {advice}.")
            value = synonyms.canonical(value, self.choices)
        try:
            return self._adapter.validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].replace("Input should", "it should", 1)
            shown = problem["input"]
            shown = value if isinstance(value, str) and isinstance(shown, float) else repr(shown)  # as it was typed
            raise WorkloadError(f"{flag(self.name)} cannot be {shown}: {reason}.") from None

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation, config=ConfigDict(allow_inf_nan=False))


def option_in(annotation: Any) -> Any:
    """Return the `Option` that an annotation holds, or None."""
    extras = annotation.__metadata__ if get_origin(annotation) is Annotated else ()
    return next((extra for extra in extras if isinstance(extra, Option)), None)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def in_words(items: Sequence[str], conjunction: str = "and") -> str:
    """Join items as a sentence does: "a, b and c"."""
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}" if len(items) > 1 else "".join(items)


def _members(kind: Any) -> Iterator[Any]:
    if get_origin(kind) in (Union, UnionType):
        for member in get_args(kind):
            yield from _members(member)
    elif kind is not NoneType:
        yield kind
