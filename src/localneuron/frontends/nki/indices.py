"""Index tiles, which are affine in their axes, and the masks that comparing them makes."""

import itertools
import operator
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from localneuron.frontends.nki import late
from localneuron.frontends.nki.counters import INTEGERS, TRUTHS, loops_of, plain
from localneuron.frontends.nki.errors import KernelError, KernelTypeError, KernelValueError, listed
from localneuron.frontends.nki.trace import current
from localneuron.graph.types import Shape


class Axes(NamedTuple):
    shape: Shape
    steps: tuple[int, ...]
    terms: tuple[tuple[int, int], ...]  # The axes that matter, each with its step.
    low: int  # The least and the most that they add.
    high: int


@lru_cache(maxsize=4096)
def axes_of(shape: Shape, steps: tuple[int, ...]) -> Axes:
    terms = tuple((axis, step) for axis, step in enumerate(steps) if step and shape[axis] > 1)
    reaches = [step * (shape[axis] - 1) for axis, step in terms]
    return Axes(shape, steps, terms, sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches))


@lru_cache(maxsize=4096)
def common_shape(a: Shape, b: Shape) -> Shape:
    try:
        return np.broadcast_shapes(a, b)
    except ValueError:
        raise KernelValueError(
            f"Index tiles of shapes {listed(a)} and {listed(b)} cannot be broadcast together",
            cause="an axis is known by its position, and these give one position two lengths",
            fix="Give each arange an axis of its own, as with [:, None, None] and [None, :, None].",
        ) from None


class _Symbolic:
    """What index tiles and masks share."""

    __slots__ = ()
    __array_ufunc__ = None

    def __bool__(self) -> NoReturn:
        raise KernelError(
            "Control-flow depending on `nl.arange` or `nl.mgrid` is not supported.",
            cause="this condition has a value for each element of a tile",
            fix="Pass it as an instruction's mask=, and join masks with & in place of `and`.",
        )

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise KernelTypeError(
            f"'{type(self).__name__.lower()}' tensor does not support item assignment",
            cause="it is an expression, and has no memory",
            fix="Make a tile of it with nisa.iota.",
        )


class Index(_Symbolic):
    __slots__ = ("axes", "const", "loops")
    dtype = np.dtype(np.int32)

    def __init__(self, const: int, axes: Axes, loops: int = 0) -> None:
        self.const, self.axes, self.loops = const, axes, loops

    @property
    def shape(self) -> Shape:
        return self.axes.shape

    @property
    def ndim(self) -> int:
        return len(self.axes.shape)

    def __repr__(self) -> str:
        terms = "".join(f" + {step} * i{axis}" for axis, step in self.axes.terms)
        return f"index{listed(self.shape)}({self.const}{terms})"

    def __getitem__(self, key: Any) -> "Index":
        chosen = late.subscripts.select(key, self.shape)
        const, steps = chosen.apply(self.const, self.axes.steps)
        return Index(const, axes_of(chosen.shape, steps), self.loops | chosen.loops)

    def reshape(self, *sizes: Any, shape: Any = None) -> Any:
        return late.constants.tabulated(self, lambda values: values.reshape(*sizes or [shape]))

    def expand_dims(self, axis: Any) -> Any:
        return late.constants.tabulated(self, lambda values: np.expand_dims(values, axis))

    def broadcast_to(self, shape: Any) -> Any:
        return late.constants.tabulated(self, lambda values: np.broadcast_to(values, shape))

    def astype(self, dtype: Any) -> Any:
        return late.maths.copy(self, dtype=dtype)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, INTEGERS):
            return Index(self.const + int(plain(other)), self.axes, self.loops | loops_of(other))
        if type(other) is not Index:
            return _as_tile(operator.add, self, other)
        shape = common_shape(self.shape, other.shape)
        steps = [0] * len(shape)
        for index in (self, other):
            for axis, step in index.axes.terms:
                steps[axis + len(shape) - index.ndim] += step
        return Index(self.const + other.const, axes_of(shape, tuple(steps)), self.loops | other.loops)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, INTEGERS):
            return _as_tile(operator.mul, self, other)
        factor = int(other)  # An access pattern's steps are constants.
        axes = axes_of(self.shape, tuple([step * factor for step in self.axes.steps]))
        return Index(self.const * factor, axes, self.loops)

    def __neg__(self) -> "Index":
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, (*INTEGERS, Index)) else _as_tile(operator.sub, self, other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __truediv__(self, other: Any) -> Any:
        return late.maths.binary("divide", self, other, np.float32)

    def __rtruediv__(self, other: Any) -> Any:
        return late.maths.binary("divide", other, self, np.float32)

    def __pow__(self, other: Any) -> Any:
        return late.maths.binary("power", self, other)

    def __rpow__(self, other: Any) -> Any:
        return late.maths.binary("power", other, self)

    def __floordiv__(self, other: int) -> Any:
        return late.constants.tabulated(self, lambda values: values // operator.index(other))

    def __mod__(self, other: int) -> Any:
        return late.constants.tabulated(self, lambda values: values % operator.index(other))

    def _at_least(self, other: Any, sign: int, margin: int, plain: Callable[[Any, Any], Any]) -> Any:
        if isinstance(other, float) and other.is_integer():
            other = int(other)
        if not isinstance(other, (*INTEGERS, Index)):
            return _as_tile(plain, self, other)
        difference = self - other
        return Mask((((difference if sign > 0 else -difference) + -margin,),))

    def __ge__(self, other: Any) -> Any:
        return self._at_least(other, 1, 0, operator.ge)

    def __gt__(self, other: Any) -> Any:
        return self._at_least(other, 1, 1, operator.gt)

    def __le__(self, other: Any) -> Any:
        return self._at_least(other, -1, 0, operator.le)

    def __lt__(self, other: Any) -> Any:
        return self._at_least(other, -1, 1, operator.lt)

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None else _single((self >= other) & (self <= other))

    def __ne__(self, other: Any) -> Any:
        if other is None:
            return NotImplemented
        if type(differs := (self < other) | (self > other)) is Mask:
            cause = "a mask's comparisons are >= and ==, so the device may refuse it"
            current().doubt("A mask is made with !=", cause=cause, fix="Mask each side by itself.")
        return _single(differs)

    __radd__, __rmul__, __hash__ = __add__, __mul__, object.__hash__


def _single(result: Any) -> Any:
    return Mask(result.rows, is_single=True) if type(result) is Mask else result


def _as_tile(operation: Callable[[Any, Any], Any], index: Index, other: Any) -> Any:
    """What is not affine is computed on the chip. A tile knows how to meet an index."""
    if isinstance(other, float | np.floating | Index):
        return operation(late.constants.materialized(index), other)
    return NotImplemented


class Mask(_Symbolic):
    """Holds where, in any one of its rows, every index is at least 0."""

    __slots__ = ("is_single", "rows")

    def __init__(self, rows: tuple[tuple[Index, ...], ...], is_single: bool = False) -> None:
        self.rows = rows
        self.is_single = is_single or sum(map(len, rows)) == 1  # The kernel wrote one comparison.

    @property
    def shape(self) -> Shape:
        shape: Shape = ()
        for index in itertools.chain(*self.rows):
            shape = common_shape(shape, index.shape)
        return shape

    def __and__(self, other: Any) -> Any:
        if type(other) is Mask:
            return Mask(tuple(a + b for a in self.rows for b in other.rows))
        if other is None or isinstance(other, TRUTHS):
            return self if other is None or other else Mask(((Index(-1, axes_of(self.shape, ())),),))
        return NotImplemented

    def __or__(self, other: Any) -> Any:
        if type(other) is Mask:
            return Mask(self.rows + other.rows)
        if isinstance(other, TRUTHS):
            return Mask(((Index(0, axes_of(self.shape, ())),),)) if other else self
        return NotImplemented

    def __invert__(self) -> "Mask":
        return Mask(tuple(itertools.product(*([-index - 1 for index in row] for row in self.rows))))

    __rand__, __ror__ = __and__, __or__


class Grid(tuple):
    """What `mgrid` gives: an index tile for each axis."""

    __slots__ = ()
    p, x, y, z = (property(operator.itemgetter(axis)) for axis in range(4))

    @property
    def shape(self) -> Shape:
        return len(self), *self[0].shape


def _span(start: Any, stop: Any, step: Any) -> tuple[int, int, int, int]:
    """Its first value, length, step and loops."""
    start = 0 if start is None else start
    values = range(0, stop - start, 1 if step is None else step)
    return operator.index(plain(start)), len(values), values.step, loops_of(start)


def arange(*args: int) -> Index:
    """Index values from `start` up to `stop`. A subscript such as `[:, None]` gives them their axis."""
    bounds = slice(*args)
    start, size, step, loops = _span(bounds.start, bounds.stop, bounds.step)
    return Index(start, axes_of((size,), (step,)), loops)


class _MeshGrid:
    def __getitem__(self, key: Any) -> Any:
        spans = [_span(x.start, x.stop, x.step) for x in (key if type(key) is tuple else (key,))]
        shape = tuple([span[1] for span in spans])

        def indices() -> Iterator[Index]:
            for axis, (start, _, step, loops) in enumerate(spans):
                yield Index(
                    start, axes_of(shape, (0,) * axis + (step,) + (0,) * (len(shape) - axis - 1)), loops
                )

        return Grid(indices()) if type(key) is tuple else next(indices())


mgrid = _MeshGrid()
