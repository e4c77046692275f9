"""What a compile prints and logs: dots while it runs, then its status."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from localneuron.compiler.flags import Options
from localneuron.compiler.pipeline import log
from localneuron.errors import HostError, LocalNeuronError

_SECONDS_PER_DOT = 2.0
_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(process)d [neuronx-cc]: %(message)s")

log.setLevel(logging.DEBUG)
log.propagate = False
log.addHandler(logging.NullHandler())


@contextmanager
def _logging_to(handler: logging.Handler, lowest: int, highest: int) -> Iterator[None]:
    thread = threading.get_ident()
    handler.addFilter(lambda record: record.thread == thread and lowest <= record.levelno <= highest)
    handler.setFormatter(_FORMAT)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()


def _log_file(path: str) -> logging.Handler:
    try:
        return logging.FileHandler(path, encoding="utf-8", errors="replace")
    except OSError as error:
        cause = f"{error.strerror} (folder: {Path(path).absolute().parent})"
        raise HostError(
            f"Cannot write {path}", cause=cause, fix="Name another file with --logfile."
        ) from None


@contextmanager
def _dots(always: bool, console: TextIO) -> Iterator[None]:
    finished, shown = threading.Event(), threading.Event()

    def dot() -> None:
        shown.set()
        print(".", end="", file=console, flush=True)

    def tick() -> None:
        while not finished.wait(_SECONDS_PER_DOT):
            dot()

    ticker = threading.Thread(target=tick, name="compile-progress", daemon=True)
    if always:
        dot()
    ticker.start()
    status = "ERROR"
    try:
        yield
        status = "PASS"
    finally:
        finished.set()
        ticker.join()
        if shown.is_set():
            print(f"\nCompiler status {status}", file=console, flush=True)


@contextmanager
def reporting(options: Options, *, always_dots: bool, console: TextIO | None = None) -> Iterator[None]:
    """Show a compile's progress, and write its log. The caller shows any error.

    A quick compile prints nothing, unless `always_dots` is set.
    """
    console = console or sys.stdout
    with ExitStack() as stack:
        if options.logfile:
            level = min(options.verbose, logging.INFO)
            stack.enter_context(_logging_to(_log_file(options.logfile), level, logging.CRITICAL))
        stack.enter_context(_logging_to(logging.StreamHandler(console), options.verbose, logging.INFO))
        stack.enter_context(_dots(always_dots, console))
        try:
            yield
        except LocalNeuronError as error:
            log.error("%s", error)
            raise
