"""Tell the user what a long wait is for."""

import itertools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def shown(work: str) -> Iterator[None]:
    """Print `work` to the standard error at intervals, while the block lasts. A quick one prints nothing."""
    finished = threading.Event()

    def remind() -> None:
        for count in itertools.count(1):
            if finished.wait(SECONDS_BETWEEN_LINES):
                return
            with suppress(OSError, ValueError):
                print(f"[localneuron] {work}: {count * SECONDS_BETWEEN_LINES:g} s so far.", file=sys.stderr)

    reminder = threading.Thread(target=remind, name="localneuron-progress", daemon=True)
    reminder.start()
    try:
        yield
    finally:
        finished.set()
        reminder.join()
