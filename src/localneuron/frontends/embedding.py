"""What changes when a C or C++ program has started this interpreter, through `libnrt` or `libtorchneuron`."""

import atexit
import ctypes
import itertools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from localneuron.observe import journal


class _Program:
    watch_exit: Callable[[], None] | None = None  # Makes the C library call `finish` when the program exits.


_lock = threading.Lock()


def attach(watch_exit: int) -> None:
    """Serve a C program. `watch_exit` is a function's address, or 0 if Python is the program after all."""
    if watch_exit:
        _Program.watch_exit = ctypes.CFUNCTYPE(None)(watch_exit)
        # Importing `signal` installs Python's handler, and Ctrl-C would then no longer end the program.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)


def follow_environment() -> None:
    """Take over what the program has changed with `setenv`, which `os.environ` does not notice."""
    if not _Program.watch_exit:
        return
    with _lock:
        block: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
        entries = itertools.takewhile(lambda entry: entry is not None, block if block else ())
        current = {name: value for name, _, value in (entry.partition(b"=") for entry in entries) if name}
        for name in os.environb.keys() - current.keys():
            del os.environb[name]
        os.environb.update(current.items() - os.environb.items())


def watch_exit() -> None:
    """Have `finish` called at exit, before the destructors of all the libraries that are loaded by now."""
    if _Program.watch_exit:
        _Program.watch_exit()


def finish(status: int) -> None:
    """Run Python's exit handlers. The interpreter stays, since the program's destructors may call it."""
    journal.note_exit(int(status != 0))  # C programs fail with -1, which would read as a signal.
    atexit._run_exitfuncs()
