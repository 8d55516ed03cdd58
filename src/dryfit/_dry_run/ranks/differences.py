"""Finds where a script builds or runs a model under a condition on its rank, so that other ranks may hold more."""

import ast
import re
import sys
from functools import cache
from types import FrameType

from dryfit._dry_run.script_lines import ScriptLines
from dryfit._dry_run.source_code import enclosing
from dryfit._ir.script_record import Line

_RANK = re.compile(r"\b(((get|my|global|local|world|node|ddp|pp)_)*rank|is_(main|master)\w*|master_process)\b", re.I)
_READS_RANK = re.compile(r"(get_rank\(\)|RANK'[])]\)?)( == 0)?$")
# These ask whether there are ranks at all, or about the rank of a matrix.
_NO_CHOICE = re.compile(r"rank\W* (== -1|!= -1|> -1|>= 0|< 0|> 0|is None|is not None)$", re.I)


def branch_on_rank(lines: ScriptLines) -> Line | None:
    """Return the user's line that chose by rank to run what is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if lines.is_users(frame) and (branch := _branch_around(Line(frame.f_code.co_filename, frame.f_lineno))):
            return branch
        frame = frame.f_back
    return None


@cache
def _branch_around(line: Line) -> Line | None:
    nodes = enclosing(line)
    for node in nodes:
        if (choice := _choice_in(node)) and not _NO_CHOICE.search(text := ast.unparse(choice)):
            names = {each.id for each in ast.walk(choice) if isinstance(each, ast.Name)}
            if _RANK.search(text) or names & _rank_variables(nodes[0]):
                return Line(line.file, choice.lineno)
    return None


@cache
def _rank_variables(file: ast.AST) -> set[str]:
    """Return the variables that a file assigns its rank to."""
    names = set()
    for node in (node for node in ast.walk(file) if isinstance(node, ast.Assign)):
        targets, values = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
        for target, value in zip(targets, values, strict=False):
            if _READS_RANK.search(ast.unparse(value)):
                names.add(ast.unparse(target))
    return names


def _choice_in(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.If(test=choice) | ast.IfExp(test=choice) | ast.Match(subject=choice):
            return choice
        case ast.For(iter=ast.Call(func=ast.Name(id="range")) as span):
            return span
        case ast.ListComp(generators=[first, *_]) | ast.GeneratorExp(generators=[first, *_]):
            return first.iter
    return None
