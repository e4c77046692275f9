"""Find the user's own line behind a line of a library's."""

import sys
import threading
import traceback
from typing import Any

from localneuron.errors import Source, is_library, own_source, user_frame

# A fix depends on what runs the model. The first that is on the stack counts.
_DRIVERS = {"generate": "/transformers/generation/", "trainer": "/transformers/trainer.py"}


def _present_caller() -> Source | None:
    """A library's thread has no line of the user's, so the main thread's stands for it."""
    return own_source(sys._getframe()) or own_source(
        sys._current_frames().get(threading.main_thread().ident or 0)
    )


def driver() -> str:
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
    return next((name for name, path in _DRIVERS.items() if any(path in file for file in files)), "")


class Callers:
    """A graph is compiled long after it was recorded, so the caller of each library line is kept."""

    def __init__(self) -> None:
        self._latest: dict[tuple, Source | None] = {}

    def recorded(self, source: Source) -> None:
        self._latest[source[:2]] = _present_caller()

    def of(self, source: Source | None) -> Source | None:
        """None if the line is the user's own."""
        if source is None or not is_library(source.file):
            return None
        frame = user_frame()
        is_running = frame is not None and (frame.f_code.co_filename, frame.f_lineno) == source[:2]
        return (None if is_running else self._latest.get(source[:2])) or _present_caller()

    def added_to(self, value: Any) -> Any:
        """A copy of an entry, in which each library's source has its caller as a fifth item."""
        if isinstance(value, Source):
            return [*value, caller[:2]] if (caller := self.of(value)) else value
        if isinstance(value, dict):
            return {key: self.added_to(item) for key, item in value.items()}
        return [self.added_to(item) for item in value] if isinstance(value, list | tuple) else value
