"""Integers that are known only at run time, and the loops that they steer."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from localneuron.frontends.nki.toplevel.dtypes import NAMES
from localneuron.frontends.nki.toplevel.tracing import Scope, Trace, current, fail, scratch
from localneuron.kernels.errors import KernelTypeError
from localneuron.kernels.functions import BITVEC, COMPARISONS
from localneuron.kernels.ir import FREE, LOOP, REPEAT, Access
from localneuron.settings.kernels import NKI_FRONTEND

NO_REORDER = "no_reorder"
_WIDE_OPERATORS = frozenset({"add", "multiply", "subtract"})
OPERATORS = (
    _WIDE_OPERATORS | COMPARISONS | BITVEC.keys() - {"invert"} | {"divide", "fmod", "maximum", "minimum"}
)


def _operator(op: str, is_reversed: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: "Scalar", other: Any) -> Any:
        if not isinstance(other, Scalar) and not hasattr(other, "__index__"):
            return NotImplemented
        return compute(op, *((other, self) if is_reversed else (self, other)))

    return method


class Scalar:
    """An integer in a register of the engines' sequencers."""

    def __init__(self, format: str = "i32") -> None:
        self.place, self.is_read_only = scratch(format, (1, 1)), False

    @property
    def dtype(self) -> str:
        return NAMES[self.place.dtype]

    def assign(self, value: "int | Access") -> Any:
        if self.is_read_only:
            fail("A loop's index cannot be written", "the loop steps it", "Keep your own counter in a tile.")
        return current().emit("scalar", FREE, (self.place,), (value, 0), ("bypass",))

    def __index__(self) -> int:
        raise KernelTypeError(
            "A run-time scalar cannot be used as a Python integer",
            cause="its value is not known while the kernel is traced",
            fix="Use it in nl.fori_loop, in nl.ds, or as a scalar_offset.",
        )

    def __bool__(self) -> bool:
        """Trace `while register:`. The first test opens a run-time loop, and the second one closes it."""
        trace, frame = current(), sys._getframe(1)
        if trace.loops and trace.loops[-1][0] == (id(frame), frame.f_lineno):
            _, condition = trace.loops.pop()
            condition.assign(self.place)
            _end_loop(trace)
            return False
        _check_parsed(trace, "A run-time value in `while` or `if`", "nl.while_loop")
        trace.loops.append(((id(frame), frame.f_lineno), condition := holding(self)))
        _begin_loop(trace, condition, 1)
        return True

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)

    def __neg__(self) -> "NkiScalar":
        return compute("subtract", 0, self)


class VirtualRegister(Scalar):
    """A register of 32 bits, which instructions write."""


class NkiScalar(Scalar):
    """A value that is computed on the device. Arithmetic on it is traced, and wraps at its width."""

    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("left_shift"), _operator("right_shift")
    __hash__ = object.__hash__


def operand(value: Any) -> int | Access:
    return value.place if isinstance(value, Scalar) else operator.index(value)


def holding(value: Any, kind: type[Scalar] = NkiScalar) -> Any:
    """Return a new scalar that starts as `value`."""
    scalar = kind(value.place.dtype if isinstance(value, Scalar) else "i32")
    scalar.assign(operand(value))
    return scalar


def compute(op: str, x: Any, y: Any) -> NkiScalar:
    formats = {value.place.dtype for value in (x, y) if isinstance(value, Scalar)} or {"i32"}
    if len(formats) > 1:
        fail(
            "Scalars of different types cannot be combined",
            f"they are {x.dtype} and {y.dtype}",
            "Use one type.",
        )
    if "i64" in formats and op not in _WIDE_OPERATORS:
        fail(
            f"An int64 scalar does not support {op}", "it has only +, - and *", "Load it from an int32 tile."
        )
    result = NkiScalar("i32" if op in COMPARISONS else formats.pop())
    current().emit("scalar", FREE, (result.place,), (operand(x), operand(y)), (op,))
    return result


def _check_parsed(trace: Trace, what: str, instead: str) -> None:
    if not trace.version.parses_dynamic_loops and NKI_FRONTEND.get() != "custom":
        trace.refuse_since(
            f"{what} is not supported by the tracing frontend",
            f"NKI {trace.version.name} runs a kernel as Python, which cannot branch on a run-time value",
            f"Use {instead}, or set NKI_COMPILER_FRONTEND=custom.",
        )
    trace.warn_deprecated("dynamic_range", instead)


def _begin_loop(trace: Trace, condition: Scalar, trips: int) -> None:
    if any(name == NO_REORDER for name, _ in trace.regions):
        fail("A run-time loop cannot be inside no_reorder()", "only static loops can", "Move the loop out.")
    trace.emit(LOOP, FREE, (), (condition.place,), (trips,))
    trace.scope = Scope(trace.scope)


def _end_loop(trace: Trace) -> None:
    trace.emit(REPEAT, FREE, ())
    trace.scope.is_open, trace.scope = False, trace.scope.parent or trace.top


def _counted(lower: Any, upper: Any, step: Any) -> Iterator[Scalar]:
    """Yield a run-time loop's index once, and record the loop around what the caller records meanwhile."""
    trace, bounds = current(), [x for x in (lower, upper) if isinstance(x, Scalar)]
    if isinstance(step, Scalar) or operator.index(step) < 1:
        fail("Invalid step for a run-time loop", "it must be a positive constant", "Count upwards.")
    if any(x.place.dtype == "i64" for x in bounds):
        fail("An int64 scalar cannot bound a loop", "the test has 32 bits", "Load it from an int32 tile.")
    index, end, condition = holding(lower, LoopIndex), holding(upper), NkiScalar()
    test = "scalar", FREE, (condition.place,), (index.place, end.place), ("less",)
    index.is_read_only = True
    trace.emit(*test)
    _begin_loop(trace, condition, 1 if bounds else len(range(lower, upper, step)))
    yield index
    trace.emit("scalar", FREE, (index.place,), (index.place, operator.index(step)), ("add",))
    trace.emit(*test)
    _end_loop(trace)


class LoopIndex(NkiScalar, VirtualRegister):
    """What a run-time loop gives its body. It serves wherever either kind of scalar does."""


def dynamic_range(start: Any, stop: Any = None, step: int = 1) -> Iterator[Scalar]:
    """A loop that runs on the device, in the older form."""
    _check_parsed(current(), "nl.dynamic_range", "nl.fori_loop")
    return _counted(0, start, step) if stop is None else _counted(start, stop, step)


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any], Any], step: int = 1) -> None:
    """Run `body_fun(i)` on the device for each `i` in `range(lower, upper, step)`."""
    current().require("fori_loop")
    for index in _counted(lower, upper, step):
        if body_fun(index) is not None:
            fail(
                "The body of fori_loop cannot return a value", "state lives in tensors", "Write it to a tile."
            )


def while_loop(init: Any, body_fun: Callable[[Any], Any]) -> None:
    """Run `body_fun` on the device while the condition, which it returns anew, is not zero."""
    (trace := current()).require("while_loop")
    _begin_loop(trace, condition := holding(init, LoopIndex), 1)
    if not isinstance(following := body_fun(condition), Scalar):
        fail(
            "The body of while_loop must return the next condition",
            f"it returned a {type(following).__name__}, and not a register or a scalar",
            "Return nisa.scalar_load(tile).",
        )
    condition.assign(following.place)
    _end_loop(trace)
