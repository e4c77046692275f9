"""Loop indices and program ids, which are symbols on the device.

Every iteration of a loop runs here, so an index has a value. Only the language may read that value: a kernel
that uses an index as a Python number is refused.
"""

import dis
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from localneuron import differences
from localneuron.frontends.nki.core.trace import current
from localneuron.kernels.errors import KernelTypeError

GRID = 1  # The bit of the launch grid. Each loop has the bit after that of the loop around it.
# No small prime divides `_FAR` plus a multiple of `_APART`, so `%` keeps a probe apart from its value.
_FAR, _APART = 1_000_003, 2 * 3 * 5 * 7 * 11 * 13
_UNROLL = "Loop with nl.static_range, whose index is a Python integer, or use a mask or an `if` statement."

_AS_NUMBER = differences.Refusal(
    "The index of `affine_range`, `sequential_range` or `range` in a kernel, and a program id, "
    "cannot be a Python number: a list's subscript, a size, a loop's bound, an argument of `min`.",
    "manual",
    fix=_UNROLL,
    raises=KernelTypeError,
)
_NOT_AFFINE = differences.PossibleRefusal(
    "Arithmetic on a loop index that is not affine, such as `i * j`, `i & 1` or `i * 0.5`.", fix=_UNROLL
)


def refuse_as_number(text: str) -> None:
    cause = (
        "the device traces a loop's body once, and a grid's kernel once, with a symbol for the index. "
        "Python's `range` in a kernel is such a loop too"
    )
    current().once(_AS_NUMBER.refuse, text, cause=cause)


class LoopIndex:
    """A loop index, a program id, or an affine expression of them.

    `probe` is its value in a distant iteration, which shows whether it really varies, as `i - i` does not.
    `loops` has a bit for each loop that it depends on.
    """

    __slots__ = ("loops", "probe", "value")

    def __init__(self, value: int, probe: int, loops: int) -> None:
        self.value, self.probe, self.loops = value, probe, loops

    @classmethod
    def of_loop(cls, value: int, bit: int) -> "LoopIndex":
        return cls(value, value + _FAR + _APART * bit.bit_length(), bit)

    def __index__(self) -> int:
        if self.value != self.probe:
            kind = "ProgramId" if self.loops == GRID else "LoopVar"
            refuse_as_number(f"'{kind}' object cannot be interpreted as an integer")
        return self.value

    def __bool__(self) -> bool:
        return bool(self.__index__())

    def __abs__(self) -> int:
        return abs(self.__index__())

    def __neg__(self) -> "LoopIndex":
        return LoopIndex(-self.value, -self.probe, self.loops)

    def __pos__(self) -> "LoopIndex":
        return self

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __array__(self, *args: Any, **options: Any) -> np.ndarray:
        return np.array(self.__index__())

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """Handle operators whose other operand is a NumPy integer."""
        numbers = [x.item() if isinstance(x, np.generic | np.ndarray) and not x.ndim else x for x in inputs]
        if ufunc in _UFUNCS and method == "__call__" and not any(type(x) is np.ndarray for x in numbers):
            return _UFUNCS[ufunc](*numbers)
        return getattr(ufunc, method)(*(int(x) if type(x) is LoopIndex else x for x in inputs), **options)


class Predicate:
    """A comparison of loop indices. A branch on one is a block with its own scope on the device."""

    __slots__ = ("value",)
    __array_ufunc__ = None

    def __init__(self, value: bool) -> None:
        self.value = value

    def __bool__(self) -> bool:
        """Allow a branch on the predicate, and refuse its use by `min`, `in` or a dict's lookup.

        Python calls this method for all of them, also in helpers whose source is not rewritten, so only the
        caller's current bytecode tells them apart.
        """
        frame = sys._getframe(1)
        instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if any(word in instruction for word in ("CALL", "CONTAINS", "SUBSCR", "BINARY")):
            return bool(self.__index__())
        return self.value

    def __index__(self) -> int:
        refuse_as_number("'ScalarPredicate' object cannot be interpreted as a Python value")
        return int(self.value)

    def __and__(self, other: Any) -> Any:
        return (
            Predicate(self.value and bool(concrete(other))) if isinstance(other, TRUTHS) else NotImplemented
        )

    def __or__(self, other: Any) -> Any:
        return Predicate(self.value or bool(concrete(other))) if isinstance(other, TRUTHS) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return self.__index__() == concrete(other)

    def __invert__(self) -> "Predicate":
        return Predicate(not self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    __rand__, __ror__, __hash__ = __and__, __or__, object.__hash__


INTEGERS = (int, np.integer, LoopIndex)
TRUTHS = (int, np.bool_, Predicate)
_UFUNCS = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul,
    np.floor_divide: operator.floordiv, np.remainder: operator.mod, np.equal: operator.eq,
    np.not_equal: operator.ne, np.less: operator.lt, np.less_equal: operator.le, np.greater: operator.gt,
    np.greater_equal: operator.ge,
}  # fmt: skip


def concrete(x: Any) -> Any:
    """Return a symbol's value in this iteration. Call it only where the device accepts a symbol."""
    return x.value if type(x) is LoopIndex or type(x) is Predicate else x


def _operator(name: str, is_reflected: bool) -> Callable[[LoopIndex, Any], Any]:
    forward: Any = divmod if name == "divmod" else getattr(operator, f"__{name}__")
    apply: Any = (lambda a, b: forward(b, a)) if is_reflected else forward
    is_sum = name in ("add", "sub")
    is_affine = is_sum or name == "mul" or (name in ("floordiv", "mod") and not is_reflected)
    needs_number = name in ("truediv", "pow", "divmod") or (is_reflected and name in ("lshift", "rshift"))

    def method(self: LoopIndex, other: Any) -> Any:
        if is_affine and type(other) is int:
            return LoopIndex(apply(self.value, other), apply(self.probe, other), self.loops)
        if not isinstance(other, (*INTEGERS, float, np.floating)):
            return NotImplemented
        if needs_number or self.value == self.probe:
            return apply(int(self), int(other) if needs_number and type(other) is LoopIndex else other)
        value, probe = (other.value, other.probe) if type(other) is LoopIndex else (other, other)
        is_whole = isinstance(other, INTEGERS)
        if not (is_whole and is_affine and (is_sum or value == probe)):
            cause = "the device adds indices, and multiplies or divides them by constant integers"
            current().once(_NOT_AFFINE.warn, "An expression of a loop index is not affine", cause=cause)
            value = apply(self.value, value)
            return (
                LoopIndex(int(value), int(value) + _FAR, self.loops | loops_of(other)) if is_whole else value
            )
        return LoopIndex(
            apply(self.value, int(value)), apply(self.probe, int(probe)), self.loops | loops_of(other)
        )

    return method


def loops_of(x: Any) -> int:
    return getattr(x, "loops", 0)


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[LoopIndex, Any], Any]:
    def method(self: LoopIndex, other: Any) -> Any:
        is_number = isinstance(other, (*INTEGERS, float, np.floating))
        return Predicate(bool(compare(self.value, concrete(other)))) if is_number else NotImplemented

    return method


for _name in "add sub mul floordiv mod and or xor lshift rshift truediv pow divmod".split():
    setattr(LoopIndex, f"__{_name}__", _operator(_name, is_reflected=False))
    setattr(LoopIndex, f"__r{_name}__", _operator(_name, is_reflected=True))
for _name in "eq ne lt le gt ge".split():
    setattr(LoopIndex, f"__{_name}__", _comparison(getattr(operator, _name)))
