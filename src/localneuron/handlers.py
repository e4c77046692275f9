"""Whether the running program would catch an error that was raised now, and how it would clean up."""

import ast
import linecache
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

from localneuron.errors import is_internal, is_library


def would_catch(error: type[BaseException]) -> bool:
    """True if an `except` clause or a `suppress` of the program's names `error`, and then goes on.

    A library that called the user's code, such as a server or a test runner, only reports its failure.
    """
    frame: FrameType | None = sys._getframe(1)
    has_left_own = False
    while frame is not None:
        if not is_internal(file := frame.f_code.co_filename) and not (has_left_own and is_library(file)):
            has_left_own |= not is_library(file) and not file.startswith("<")
            names = {kind.__name__ for kind in error.__mro__}
            first, line = frame.f_code.co_firstlineno, frame.f_lineno
            if any(first <= x.body.start and line in x.body and names & x.caught for x in _guards(file)):
                return True
        frame = frame.f_back
    return False


def _running_lines() -> Iterator[tuple[str, int]]:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not is_internal(file := frame.f_code.co_filename):
            yield file, line


def pending_clean_ups() -> set[tuple[str, range]]:
    """The file and the lines of each `finally` block of the program's that has yet to run."""
    return {
        (file, block.clean_up)
        for file, line in _running_lines()
        for block in _guards(file)
        if block.clean_up and line in block.body
    }


def is_running(blocks: Collection[tuple[str, range]]) -> bool:
    return any(file == own and line in lines for file, line in _running_lines() for own, lines in blocks)


class _Guard(NamedTuple):
    body: range  # Of lines.
    caught: set[str]  # The names of the errors that it swallows.
    clean_up: range  # Its `finally` block.


def _lines(statements: Sequence[ast.stmt]) -> range:
    return range(statements[0].lineno, (statements[-1].end_lineno or 0) + 1) if statements else range(0)


@lru_cache(maxsize=256)
def _guards(file: str) -> list[_Guard]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # The file has changed since it was imported.
        return []
    blocks = (node for node in ast.walk(tree) if isinstance(node, ast.Try | ast.With))
    return [_Guard(_lines(x.body), set(_caught(x)), _lines(getattr(x, "finalbody", ()))) for x in blocks]


def _caught(block: ast.Try | ast.With) -> Iterator[str]:
    if isinstance(block, ast.Try):
        for handler in block.handlers:
            if not _gives_up(handler.body[-1]):
                yield from _names(handler.type) if handler.type else ["BaseException"]
        return
    for call in (item.context_expr for item in block.items):
        if isinstance(call, ast.Call) and {"suppress", "raises", "assertRaises", "assertRaisesRegex"} & set(
            _names(call.func)
        ):
            yield from _names(call)


def _gives_up(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return not {"exit", "_exit", "quit"}.isdisjoint(_names(statement.value.func))
    return isinstance(statement, ast.Raise)


def _names(expression: ast.expr) -> Iterator[str]:
    for node in ast.walk(expression):
        if isinstance(node, ast.Name | ast.Attribute):
            yield node.id if isinstance(node, ast.Name) else node.attr
