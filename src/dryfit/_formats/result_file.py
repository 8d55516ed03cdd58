"""Reads what dryfit saved: a result, or a trace."""

import re
from collections.abc import Iterable

from pydantic import ValidationError

from dryfit._estimate.work import work_of
from dryfit._formats.json_file import check_version, json_in
from dryfit._record.errors import DryfitError, NewerFormat, first_problem
from dryfit._record.result_kinds import KINDS
from dryfit._record.results import Answer
from dryfit._record.trace import Kernel, Trace
from dryfit._record.trace_file import load_trace

_FORMAT = re.compile(r'"format"\s*:\s*"(dryfit-[\w-]+)"')


def saved_format(text: str) -> str | None:
    """What a file of dryfit's says that it is, found without parsing it."""
    found = _FORMAT.search(text)
    return found[1] if found else None


def parse_result(path: object, text: str) -> Answer:
    """A later dryfit may add keys within a format's version. They are left out, with a warning."""
    content = json_in(path, text)
    name = str(content.get("format")) if isinstance(content, dict) else ""
    if not name.startswith("dryfit-"):
        raise DryfitError(f"{path} is no result of dryfit's. Save one with -o FILE.json.")
    if name not in KINDS:
        raise NewerFormat(path, f"the format {name[:40]}")
    kind = KINDS[name]
    check_version(path, content, kind)
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problems = error.errors()
        if any(problem["type"] != "extra_forbidden" for problem in problems):
            raise DryfitError(f"{path} is damaged ({first_problem(error)}). Make it again.") from error
    keys = ", ".join(list(dict.fromkeys(str(problem["loc"][-1]) for problem in problems))[:5])
    warning = f"Keys that this dryfit does not know are left out: {keys}. Upgrade it to see them"
    return kind.model_validate(content | {"warnings": [*content.get("warnings", ()), warning]}, extra="ignore")


def parse_trace(path: object, text: str) -> Trace:
    trace = load_trace(path, text)
    check_kernels(path, {op.kernel for op in trace.ops})
    return trace


def check_kernels(path: object, kernels: Iterable[Kernel]) -> None:
    """Only an operator's formula knows which operands it needs."""
    for kernel in kernels:
        try:
            work_of(kernel)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise DryfitError(f"{path} is damaged ({kernel.name} has the wrong operands). Make it again.") from error
