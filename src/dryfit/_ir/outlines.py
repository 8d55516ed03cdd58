"""An outline is a pass without its work, in which one flat parameter stands for many. Searches bound loops with it."""

from collections.abc import Iterable

from dryfit._ir.trace import Parameter, Trace

MERGED_FACT = "merged_parameters"  # by the name of each of an outline's parameters: those that it stands for


class Merged(dict[str, list[Parameter]]):
    """The value of that fact. It has a class of its own because a saved trace's facts are unchecked."""


def is_outline(trace: Trace) -> bool:
    return isinstance(trace.facts.get(MERGED_FACT), Merged)


def unmerged(trace: Trace, parameters: Iterable[Parameter]) -> list[Parameter]:
    """Return the model's own parameters that these stand for. Outside an outline they stand for themselves."""
    if not is_outline(trace):
        return list(parameters)
    return [own for parameter in parameters for own in trace.facts[MERGED_FACT][parameter.name]]
