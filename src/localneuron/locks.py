"""Locks that a forked child gets unlocked, whichever thread of its parent held them."""

import os
import weakref
from typing import Any, TypeVar

_Lock = TypeVar("_Lock")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe(lock: _Lock) -> _Lock:
    _locks.add(lock)
    return lock


def _unlock_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # As `logging` does with its own.


os.register_at_fork(after_in_child=_unlock_all)
