"""The functions that a rewritten kernel calls, so that its Python acts as when the device traces it once."""

import builtins
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from localneuron import differences
from localneuron.frontends.nki.core import assignment
from localneuron.frontends.nki.core.indices import Mask
from localneuron.frontends.nki.core.loop_index import Predicate, refuse_as_number
from localneuron.frontends.nki.core.tensors import Tensor
from localneuron.frontends.nki.core.trace import Scope, current, refuse
from localneuron.frontends.nki.language.loops import DeviceLoop, sequential_range
from localneuron.frontends.nki.typing import TensorSpec

_CARRIED = differences.WrongResult(
    "A variable that a kernel's loop rebinds, or a Python number that it adds to, starts every "
    "trip with the value that it had before the loop.",
    "manual",
)
_BOOLEAN = differences.PossibleRefusal(
    "Masks, or comparisons of loop indices, joined with `and`, `or` or `not`. The manual rules that out, and "
    "one of its examples does it.",
    "manual",
    fix="Write (a) & (b), (a) | (b) or ~(a).",
)
differences.Matched(
    "In a kernel, and in each function that it passes a tensor to, `for ... in range` is `sequential_range`. "
    "An `if` statement may test a loop index or a program id.",
    "manual",
)


def loop(function: Any) -> Any:
    """Replace `range` in a `for` statement with `sequential_range`."""
    return sequential_range if function is builtins.range else function


def paired(iterable: Any) -> Any:
    """Check an argument of `enumerate` or `zip` in a `for` statement."""
    if type(iterable) is DeviceLoop and len(iterable) > 1:
        current().report_traced_once(
            "A loop of a kernel is passed to enumerate or zip",
            cause="the device traces its body once, so only the first count or item is ever seen",
            fix="Compute the other value from the loop's index, or loop with nl.static_range.",
        )
    return iterable


@contextmanager
def _scoped(test: Predicate) -> Iterator[bool]:
    trace = current()
    scope = trace.scope = Scope(trace.scope, site=trace.scope.visit(trace.source()))
    try:
        yield test.value
        trace.flush()
    finally:
        trace.leave(scope)


def branch(test: Any) -> Any:
    """Enter an `if` statement, which is a scope of its own if it tests a loop index."""
    return _scoped(test) if type(test) is Predicate else nullcontext(test)


def escaped(name: str, value: Any) -> None:
    """Check a variable that was assigned in the branch that is ending, and is read after it."""
    trace = current()
    if isinstance(value, int | float):
        place = trace.scope.site, trace.scope.visit(trace.source())
        if trace.shared.setdefault(("escaped", place, name), value) != value and value == value:
            refuse(
                f"Local variable '{name}' is referenced outside of its parent scope",
                cause="an `if` on a loop index or a program id gives it another number on different trips, "
                "but the device traces the lines after that `if` only once",
                fix="Move the lines that use it into both branches, or loop with nl.static_range.",
            )


def condition(test: Any) -> Any:
    """Check the test of a conditional expression or a `while`, which Python itself must decide."""
    if type(test) is Predicate:
        refuse_as_number("'ScalarPredicate' object cannot be interpreted as a Python value")
        return test.value
    return test


def operand(value: Any) -> Any:
    """Check an operand of `and`, `or` or `not`."""
    if type(value) is Predicate:
        text = "Comparisons of loop indices are joined with `and`, `or` or `not`"
        current().once(_BOOLEAN.warn, text, cause="the device may refuse that, or keep only one of them")
    return value


def both(first: Any, second: Callable[[], Any]) -> Any:
    """Evaluate `first and second()` in a `mask=` argument."""
    if type(first) is not Mask:
        return operand(first) and second()
    cause = "the device may keep only the last of them. Here all apply"
    current().once(_BOOLEAN.warn, "Masks are joined with `and`, which is not supported", cause=cause)
    return first & second()


class _LoopEntry:
    """The values that variables had when a loop was entered."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.placed, self.is_first_iteration = current().placed, True


def iterations(iterable: Any) -> Iterator[tuple[Any, _LoopEntry | None]]:
    """Yield a loop's items, each with the values that its variables are reset to."""
    entry = _LoopEntry() if type(iterable) is DeviceLoop else None
    for item in iterable:
        yield item, entry
        if entry:
            entry.is_first_iteration = False


def carried(entry: _LoopEntry | None, name: str, value: Any, is_converted: bool) -> Any:
    """Return the value that a variable has at the start of an iteration, if the body reassigns it.

    If the body only converts it, as to another shape or type, starting afresh changes nothing.
    """
    if entry is None:
        return value
    first = (
        entry.values.setdefault(name, value) if entry.is_first_iteration else entry.values.get(name, value)
    )
    if first is value or is_converted or isinstance(value, Mask | Predicate):
        return first
    trace = current()
    if type(value) is Tensor:
        text = (
            f"shadowing local tensor '{name}' with a new object, use '{name}[...]' if you want to update the "
            "existing object"
        )
        fix = f"Declare it before the loop and assign with {name}[...] =, or loop with nl.static_range."
    elif repr(value) == repr(first) or trace.placed > entry.placed:  # Kernels count addresses so, on purpose.
        return first
    else:
        text = f"The variable '{name}' does not change from one trip of a loop to the next"
        fix = "Compute it from the loop's index, or loop with nl.static_range."
    cause = f"the device traces the loop's body once, so every trip sees `{name}` as it was before the loop"
    trace.once(_CARRIED.report, text, cause=cause, fix=fix)
    return first


def annotated(value: Any, annotation: Callable[[], Any]) -> Any:
    """Check a tensor against the shape in its annotation."""
    if type(value) is Tensor:
        try:
            spec = annotation()
        except NameError:  # Python itself never evaluates it.
            return value
        if isinstance(spec, TensorSpec) and spec.shape is not None:
            value.assert_shape(spec.shape)
    return value


def rebound(value: Any, old: Callable[[], Any]) -> Any:
    """Make `b = nl.loop_reduce(...)` reduce into the existing `b`."""
    try:
        earlier = old()
    except NameError:
        return value
    if type(earlier) is not Tensor or not earlier.storage.scope.is_open or earlier.sizes != value.sizes:
        return value
    assignment.assign(earlier, value)
    return earlier
