"""Loop indices and program ids: integers that remember which loops they depend on.

On the device these are symbols. Here they have their values, so all that Python can do with an integer works.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

GRID = 1  # The bit of the launch grid. Each loop has the bit after that of the loop around it.


class Counter(int):
    __slots__ = ()
    loops = 0

    def __neg__(self) -> "Counter":
        return type(self)(-int(self))


class Predicate(int):
    """A comparison of counters. A branch on one is a block of the device's program, with its own scope."""

    __slots__ = ()

    def __and__(self, other: Any) -> Any:
        return Predicate(bool(self) and bool(other)) if isinstance(other, int | np.bool_) else NotImplemented

    def __or__(self, other: Any) -> Any:
        return Predicate(bool(self) or bool(other)) if isinstance(other, int | np.bool_) else NotImplemented

    def __invert__(self) -> "Predicate":
        return Predicate(not self)

    def __repr__(self) -> str:
        return repr(bool(self))

    __rand__, __ror__ = __and__, __or__


class _Kinds(dict):
    """A class for each set of loops, since an integer with attributes of its own is slow to make."""

    def __missing__(self, loops: int) -> type[Counter]:
        return self.setdefault(loops, type("Counter", (Counter,), {"__slots__": (), "loops": loops}))


COUNTERS = _Kinds()


def _arithmetic(plain: Callable[[int, int], int]) -> Callable[[Counter, Any], Any]:
    def method(self: Counter, other: Any) -> Any:
        if type(other) is int:
            return type(self)(plain(self, other))
        if isinstance(other, int | np.integer):
            return COUNTERS[self.loops | getattr(other, "loops", 0)](plain(self, operator.index(other)))
        return NotImplemented

    return method


def _comparison(plain: Callable[[Any, Any], bool]) -> Callable[[Counter, Any], Any]:
    def method(self: Counter, other: Any) -> Any:
        if isinstance(other, int):
            return Predicate(plain(int(self), int(other)))
        return Predicate(plain(int(self), other)) if isinstance(other, float | np.number) else NotImplemented

    return method


for _name in "add radd sub rsub mul rmul floordiv rfloordiv mod rmod and rand rshift lshift".split():
    setattr(Counter, f"__{_name}__", _arithmetic(getattr(int, f"__{_name}__")))
for _name in "eq ne lt le gt ge".split():
    setattr(Counter, f"__{_name}__", _comparison(getattr(operator, _name)))
