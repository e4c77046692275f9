"""Inspect the call stack: which line of the user's, and which library call, led to the current event."""

import sys
import threading
import traceback
from collections.abc import Collection
from types import FrameType
from typing import Any

from localneuron.errors import Source, is_library, own_source, user_frame

_NOTES = "<localneuron>"
GENERATE = "/transformers/generation/utils.py", "generate"


def outermost_call(functions: Collection[tuple[str, str]]) -> FrameType | None:
    """Find the outermost running call of any of these functions, each a path's ending and a name."""
    names = {name for _, name in functions}
    named = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name in names]
    return next((frame for frame in reversed(named) if function_of(frame, functions)), None)


def function_of(frame: FrameType, functions: Collection[tuple[str, str]]) -> tuple[str, str] | None:
    file, name = frame.f_code.co_filename, frame.f_code.co_name
    return next((each for each in functions if name == each[1] and file.endswith(each[0])), None)


def local_variable(frame: FrameType, name: str) -> Any:
    """Read a local variable of a running function, or None if it has none of that name."""
    variables = frame.f_locals
    value = variables.get(name)
    if isinstance(variables, dict):  # Before Python 3.13 it is a copy, which would keep tensors alive.
        for other in variables.keys() - {_NOTES}:
            del variables[other]
    return value


def notes_of(frame: FrameType) -> dict[str, Any]:
    """Return a dictionary that lives as long as this call. Holding the frame would hold its tensors."""
    frame.f_locals.setdefault(_NOTES, {})
    return local_variable(frame, _NOTES)


def current_own_line() -> Source | None:
    """Return the user's running line. On a thread that has none, the main thread's stands for it."""
    return own_source(sys._getframe()) or own_source(
        sys._current_frames().get(threading.main_thread().ident or 0)
    )


def running_files() -> set[str]:
    return {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}


def driver() -> str:
    """Name the library loop that is running the model, on which a finding's fix depends. Empty if none is."""
    if frame := outermost_call([GENERATE]):
        cache = getattr(local_variable(frame, "generation_config"), "cache_implementation", None)
        return "static generate" if "static" in str(cache) else "generate"
    return "trainer" if any(file.endswith("/transformers/trainer.py") for file in running_files()) else ""


class Callers:
    """Remembers the user's line behind each library line, since graphs compile long after recording."""

    def __init__(self) -> None:
        self._latest: dict[tuple, Source | None] = {}

    def recorded(self, source: Source) -> None:
        if is_library(source.file):
            self._latest[source[:2]] = current_own_line()

    def of(self, source: Source | None) -> Source | None:
        """Return the user's line that led to a library's line, or None if the line is the user's own."""
        if source is None or not is_library(source.file):
            return None
        frame = user_frame()
        is_running = frame is not None and (frame.f_code.co_filename, frame.f_lineno) == source[:2]
        return (None if is_running else self._latest.get(source[:2])) or current_own_line()

    def added_to(self, value: Any) -> Any:
        """Copy an entry, adding to each library source its caller as a fifth item."""
        if isinstance(value, Source):
            return [*value, caller[:2]] if (caller := self.of(value)) else value
        if isinstance(value, dict):
            return {key: self.added_to(item) for key, item in value.items()}
        return [self.added_to(item) for item in value] if isinstance(value, list | tuple) else value
