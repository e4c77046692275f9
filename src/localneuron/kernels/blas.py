"""Keep NumPy's BLAS on one thread while a kernel runs.

A tile's product is too small to share. On a busy machine its threads wait a whole time slice for each other,
which made a replay forty times slower.
"""

import ctypes
import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from localneuron.locks import fork_safe

_lock = fork_safe(threading.Lock())
_earlier: list[int] = []  # For each kernel that is running, the threads that it found.


@cache
def _controls() -> tuple[Any, Any] | None:
    """Return OpenBLAS's getter and setter of the thread count, or None if NumPy uses another BLAS."""
    try:
        library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    except (ImportError, OSError):
        return None
    for name in ("scipy_openblas_{}_num_threads64_", "openblas_{}_num_threads64_", "openblas_{}_num_threads"):
        if hasattr(library, name.format("set")):
            return getattr(library, name.format("get")), getattr(library, name.format("set"))
    return None


@contextmanager
def one_thread() -> Iterator[None]:
    if (controls := _controls()) is None:
        yield
        return
    get_threads, set_threads = controls
    with _lock:
        _earlier.append(get_threads())
        set_threads(1)
    try:
        yield
    finally:
        with _lock:
            set_threads(_earlier.pop())  # Whichever ends last gets what the first one found.
