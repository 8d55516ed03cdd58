"""Reads source files to learn what a line does with a value: asserts it, branches on it, or keeps it."""

import ast
import linecache
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from dryfit._ir.script_record import Line

_TESTS = (ast.If, ast.While, ast.Assert, ast.IfExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
_ADDING_METHODS = ("append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put", "push")


class Condition(NamedTuple):
    """A test that a line is part of. `to_avoid_` gives the truth values that keep the script on its usual path."""

    line: Line
    to_avoid_failing: bool | None = None
    to_avoid_leaving: bool | None = None  # a loop or a function
    ends_a_loop: bool = False


@cache
def _tree(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _spans(node: ast.AST, number: int) -> bool:
    return bool(getattr(node, "lineno", 0) <= number <= (getattr(node, "end_lineno", None) or 10**9))


def enclosing(line: Line) -> list[ast.AST]:
    """Return the nodes that span a line, the outermost first."""
    nodes: list[ast.AST] = [_tree(line.file)]
    for node in nodes:
        nodes += (child for child in ast.iter_child_nodes(node) if _spans(child, line.number))
    return nodes


@cache
def condition_at(line: Line) -> Condition | None:
    """Return the test that this line is in, or else the next one in its function that uses what the line assigns."""
    nodes = enclosing(line)
    for node in reversed(nodes):
        if isinstance(node, _TESTS) and _spans(node.test, line.number):
            return _described(node, line)
    assigned = {ast.unparse(target) for node in nodes for target in _targets(node)}
    scope = next(node for node in reversed(nodes) if isinstance(node, _SCOPES))
    for node in ast.walk(scope) if assigned else ():
        is_later_test = isinstance(node, ast.If | ast.While | ast.IfExp) and (node.end_lineno or 0) >= line.number
        if is_later_test and assigned & _variables_in(node.test):  # type: ignore[attr-defined]
            return Condition(Line(line.file, node.lineno))  # type: ignore[attr-defined]
    return None


def _targets(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Assign):
        return [each for target in node.targets for each in getattr(target, "elts", [target])]
    return [node.target] if isinstance(node, ast.AugAssign | ast.AnnAssign) else []


def _variables_in(node: ast.AST) -> set[str]:
    return {ast.unparse(each) for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute | ast.Subscript)}


def _described(node: ast.If | ast.While | ast.Assert | ast.IfExp, line: Line) -> Condition:
    senses = set(_senses(node.test, True))
    if len(senses) > 1 or isinstance(node, ast.IfExp | ast.While):
        return Condition(line, ends_a_loop=isinstance(node, ast.While))
    makes_true = senses.pop()
    if isinstance(node, ast.Assert):
        return Condition(line, to_avoid_failing=makes_true)
    last = node.body[-1]
    if isinstance(last, ast.Raise) or ast.unparse(last).startswith(("sys.exit(", "exit(", "quit(")):
        return Condition(line, to_avoid_failing=not makes_true)
    leaves = isinstance(last, ast.Break | ast.Continue | ast.Return)
    return Condition(line, None, not makes_true if leaves else None, ends_a_loop=isinstance(last, ast.Break))


def _senses(test: ast.expr, sense: bool) -> Iterator[bool]:
    """Yield, for each operand of a test's `and`, `or` and `not`, the truth value that counts towards the test's own."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _senses(test.operand, not sense)
    elif isinstance(test, ast.BoolOp):
        for operand in test.values:
            yield from _senses(operand, sense)
    else:
        yield sense


def line_that_adds_to(name: str, file: str, near: int) -> Line | None:
    """Return the line that appends to a variable or attribute of this name, or accumulates in it."""
    found = [node.lineno for node in ast.walk(_tree(file)) if isinstance(node, ast.stmt) and _adds_to(node, name)]
    return Line(file, min(found, key=lambda number: abs(number - near))) if found else None


def _adds_to(statement: ast.stmt, name: str) -> bool:
    def is_it(node: ast.expr) -> bool:
        while isinstance(node, ast.Subscript):
            node = node.value
        return bool(getattr(node, "id", None) == name or getattr(node, "attr", None) == name)

    match statement:
        case ast.AugAssign(target=target):
            return is_it(target)
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr=method))):
            return method in _ADDING_METHODS and is_it(owner)
        case ast.Assign(value=value):
            targets = list(filter(is_it, _targets(statement)))
            reuses = any(isinstance(node, ast.expr) and is_it(node) for node in ast.walk(value))
            return any(isinstance(target, ast.Subscript) or reuses for target in targets)
    return False
