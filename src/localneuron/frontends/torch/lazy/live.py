"""The storages that the next step must look at: those made or written since the last one.

Tensors inside a trace or a fragment belong to that graph alone, and are not watched.
"""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")

_FEWEST_BEFORE_PRUNING = 10_000

operator_counts: Counter[Any] = Counter()  # Of the operators recorded on watched tensors.


class _State(threading.local):
    is_tracking = True


state = _State()
_touched: list[weakref.ref] = []
_limit = _FEWEST_BEFORE_PRUNING
# A step donates the buffers that no cell needs, so it must not come between an operator's read and its
# result.
lock = threading.RLock()
os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


def exclusive(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For what reads device tensors and records something from them."""

    @wraps(function)
    def locked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with lock:
            return function(*args, **kwargs)

    return locked


@contextmanager
def untracked() -> Iterator[None]:
    outer, state.is_tracking = state.is_tracking, False
    try:
        yield
    finally:
        state.is_tracking = outer


def touch(cell: Any) -> None:
    global _limit
    _touched.append(weakref.ref(cell))
    if len(_touched) > _limit:
        cells = take()
        _touched.extend(map(weakref.ref, cells))
        _limit = _FEWEST_BEFORE_PRUNING + 2 * len(cells)


def take() -> list[Any]:
    """The touched cells that are still alive, which are then forgotten."""
    with lock:
        references = _touched[:]
        del _touched[: len(references)]  # Another thread may have added more.
    return [cell for cell in dict.fromkeys(reference() for reference in references) if cell is not None]
