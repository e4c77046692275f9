"""Read the running program's frames, to learn which call an execution belongs to."""

import sys
import traceback
from collections.abc import Collection
from types import FrameType
from typing import Any

_NOTES = "<localneuron>"


def outermost(functions: Collection[tuple[str, str]]) -> FrameType | None:
    """The outermost running call of any of these functions: the end of a file's path, and a name."""
    names = {name for _, name in functions}
    named = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name in names]
    return next((frame for frame in reversed(named) if function_of(frame, functions)), None)


def function_of(frame: FrameType, functions: Collection[tuple[str, str]]) -> tuple[str, str] | None:
    file, name = frame.f_code.co_filename, frame.f_code.co_name
    return next((each for each in functions if name == each[1] and file.endswith(each[0])), None)


def read(frame: FrameType, name: str) -> Any:
    """A variable of a function's frame, or None."""
    variables = frame.f_locals
    value = variables.get(name)
    if isinstance(variables, dict):  # Before Python 3.13 it is a copy, which would keep tensors alive.
        for other in variables.keys() - {_NOTES}:
            del variables[other]
    return value


def notes_of(frame: FrameType) -> dict[str, Any]:
    """A dictionary that lasts as long as this call. To hold the frame would be to hold its tensors."""
    frame.f_locals.setdefault(_NOTES, {})
    return read(frame, _NOTES)
