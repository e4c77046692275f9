"""Track the live tensors that the next step must compute: those made or written since the last step.

Tensors inside a trace or a fragment belong to that graph alone, and are not tracked.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from localneuron.locks import fork_safe

_P = ParamSpec("_P")
_R = TypeVar("_R")

_MIN_PRUNING_LIMIT = 10_000

operator_counts = Counter[str]()  # Of the operators recorded on tracked tensors, by their names in ATen.


class _State(threading.local):
    is_tracking = True  # False inside a trace or a fragment.


@dataclass
class _Pending:
    """The work that awaits the next step. It belongs to the tensors, which outlive a simulation."""

    cells: list[weakref.ref] = field(default_factory=list)
    pruning_limit: int = _MIN_PRUNING_LIMIT  # Dead references are dropped when `cells` grows past it.
    operators: int = 0  # Recorded since the last execution.


state, pending = _State(), _Pending()
# A step donates the buffers that no cell needs, so it must not run between an operator's read and its write.
lock = fork_safe(threading.RLock())


def exclusive(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run a function that reads and writes device tensors under the lock, so that no step interrupts it."""

    @wraps(function)
    def locked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with lock:
            return function(*args, **kwargs)

    return locked


@contextmanager
def untracked() -> Iterator[None]:
    """Keep the tensors that this thread makes in the block out of later steps."""
    outer, state.is_tracking = state.is_tracking, False
    try:
        yield
    finally:
        state.is_tracking = outer


def touch(cell: Any) -> None:
    """Have the next step look at this cell."""
    (touched := pending.cells).append(weakref.ref(cell))
    if len(touched) > pending.pruning_limit:
        cells = take()
        pending.cells.extend(map(weakref.ref, cells))
        pending.pruning_limit = _MIN_PRUNING_LIMIT + 2 * len(cells)


def take() -> list[Any]:
    """Remove and return the touched cells that are still alive."""
    with lock:
        references = pending.cells[:]
        del pending.cells[: len(references)]  # Another thread may have added more.
    return [cell for cell in dict.fromkeys([reference() for reference in references]) if cell is not None]
