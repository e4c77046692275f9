"""Hold back Python's garbage collector during work that makes many lasting objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """Pause garbage collection for a block, where each full pass would visit all of a framework's objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Postponement:
    """Puts collections off while a step is recorded, whose nodes all live until it runs and then go at once.

    Searching them took up to a quarter of a step. Afterwards the collector sees only the program's own
    objects, as with torch-xla, so device tensors in a reference cycle are freed no later than there.
    """

    _YOUNG_OBJECTS = 100_003  # No script would choose it.
    _USUAL_OLD = 10

    def __init__(self) -> None:
        self._usual = 0

    def begin(self) -> None:
        young, middle, old = gc.get_threshold()
        if 0 < young < self._YOUNG_OBJECTS:
            self._usual = young
            # A full collection takes ten small steps, and a compile's objects would soon cause one.
            gc.set_threshold(self._YOUNG_OBJECTS, middle, 10 * old if old == self._USUAL_OLD else old)

    def end(self) -> None:
        young, *older = gc.get_threshold()
        if young == self._YOUNG_OBJECTS:
            gc.set_threshold(self._usual, *older)
