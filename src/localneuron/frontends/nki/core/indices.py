"""Index tiles, the masks that comparing them makes, and the subscripts that use them.

An index tile is affine in its axes. A subscript is read as an affine map from the axes of the view to the
dimensions of the tensor.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from localneuron.frontends.nki.core.loop_index import (
    INTEGERS,
    TRUTHS,
    LoopIndex,
    concrete,
    loops_of,
    refuse_as_number,
)
from localneuron.frontends.nki.core.trace import current, refuse
from localneuron.graph.types import Shape
from localneuron.kernels.errors import KernelError, KernelTypeError, KernelValueError, listed
from localneuron.kernels.memory import evaluate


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
    """The base of index tiles and masks, which have no truth value and no memory."""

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
    """An index tile: a constant, plus a step along each axis."""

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
        chosen = select(key, self.shape)
        const, steps = chosen.apply(self.const, self.axes.steps)
        return Index(const, axes_of(chosen.shape, steps), self.loops | chosen.loops)

    def _mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> Any:
        """Apply `function` to the values. The result is an index if it is affine, and else a tile."""
        values = function(np.broadcast_to(evaluate((self.const, self.axes.steps), self.shape), self.shape))
        shape, const = values.shape, int(values.flat[0])
        steps = tuple(
            int(values.take(1, axis).flat[0]) - const if size > 1 else 0 for axis, size in enumerate(shape)
        )
        if (evaluate((const, steps), shape) == values).all():
            return Index(const, axes_of(shape, steps), self.loops)
        return current().overloads.index_table(values, self.loops)

    def reshape(self, *sizes: Any, shape: Any = None) -> Any:
        return self._mapped(lambda values: values.reshape(*sizes or [shape]))

    def expand_dims(self, axis: Any) -> Any:
        return self._mapped(lambda values: np.expand_dims(values, axis))

    def broadcast_to(self, shape: Any) -> Any:
        return self._mapped(lambda values: np.broadcast_to(values, shape))

    def astype(self, dtype: Any) -> Any:
        return current().overloads.copy(self, dtype=dtype)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, INTEGERS):
            return Index(self.const + int(concrete(other)), self.axes, self.loops | loops_of(other))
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
        return current().overloads.binary("divide", self, other, np.float32)

    def __rtruediv__(self, other: Any) -> Any:
        return current().overloads.binary("divide", other, self, np.float32)

    def __pow__(self, other: Any) -> Any:
        return current().overloads.binary("power", self, other)

    def __rpow__(self, other: Any) -> Any:
        return current().overloads.binary("power", other, self)

    def __floordiv__(self, other: int) -> Any:
        return self._mapped(lambda values: values // operator.index(other))

    def __mod__(self, other: int) -> Any:
        return self._mapped(lambda values: values % operator.index(other))

    def _at_least(self, other: Any, sign: int, margin: int, compare: Callable[[Any, Any], Any]) -> Any:
        if isinstance(other, float) and other.is_integer():
            other = int(other)
        if not isinstance(other, (*INTEGERS, Index)):
            return _as_tile(compare, self, other)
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
            current().warn_may_refuse("A mask is made with !=", cause=cause, fix="Mask each side by itself.")
        return _single(differs)

    __radd__, __rmul__, __hash__ = __add__, __mul__, object.__hash__


def _single(result: Any) -> Any:
    return Mask(result.rows, is_single=True) if type(result) is Mask else result


def _as_tile(operation: Callable[[Any, Any], Any], index: Index, other: Any) -> Any:
    """Compute an operation that is not affine on the chip. A tile operand handles the operation itself."""
    if isinstance(other, float | np.floating | Index):
        return operation(current().overloads.to_tile(index), other)
    return NotImplemented


class Mask(_Symbolic):
    """A condition on index tiles. It holds where, in any one of its `rows`, every index is at least 0."""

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
    """The result of `mgrid`: an index tile for each axis."""

    __slots__ = ()
    p, x, y, z = (property(operator.itemgetter(axis)) for axis in range(4))

    @property
    def shape(self) -> Shape:
        return len(self), *self[0].shape


def _span(start: Any, stop: Any, step: Any) -> tuple[int, int, int, int]:
    """Return a range's first value, length and step, and the loops that it depends on."""
    start = 0 if start is None else start
    values = range(0, stop - start, 1 if step is None else step)
    return operator.index(concrete(start)), len(values), values.step, loops_of(start)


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


_ALL = slice(None)
Terms = tuple[tuple[int, int], ...]  # Axes of the view, each with its step.


class DynamicIndex:
    """A tile of run-time indices plus an index tile. Outside a subscript, it acts as their sum."""

    __slots__ = ("index", "tile")

    def __init__(self, tile: Any, index: Index) -> None:
        self.tile, self.index = tile, index

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int | LoopIndex | Index):
            return DynamicIndex(self.tile, self.index + other)
        return current().overloads.binary("add", self, other)

    def __getattr__(self, name: str) -> Any:
        return getattr(current().overloads.to_tile(self), name)

    __radd__ = __add__


class Selection:
    """A parsed subscript: the view's shape, and how each dimension of the tensor is indexed."""

    __slots__ = ("dims", "dynamic", "loops", "overrun", "shape")

    def __init__(self) -> None:
        self.shape: Shape = ()
        self.dims: list[tuple[int, Terms]] = []  # For each dimension, where it starts and how it moves.
        self.overrun: list[int] = []  # The dimensions that it leaves, unless a mask stops it.
        self.dynamic: list[tuple[int, Any]] = []  # Dimensions, with their tiles.
        self.loops = 0

    def apply(self, offset: int, strides: Sequence[int]) -> tuple[int, tuple[int, ...]]:
        """Convert an affine form in the tensor's dimensions to one in the view's axes."""
        steps = [0] * len(self.shape)
        for (start, terms), stride in zip(self.dims, strides, strict=True):
            offset += start * stride
            for axis, step in terms:
                steps[axis] += step * stride
        return offset, tuple(steps)


def _bound(value: Any, size: int) -> int:
    """Return an index as an integer. A negative one counts from the end, unless a loop computed it."""
    if type(value) is LoopIndex:
        return value.value
    try:
        number = operator.index(value)
    except KernelError:
        raise
    except TypeError:
        raise KernelTypeError(
            f"Unsupported tensor index of type '{type(value).__name__}'",
            cause="a subscript is an integer, a slice of integers, an index tile, or a tile of indices",
            fix="Divide with //, and build index tiles with nl.arange or nl.mgrid.",
        ) from None
    return int(number) + size if -size <= number < 0 else int(number)


def _completed(key: Any, rank: int) -> list[Any]:
    """Return the subscript as a list, with `...` for each dimension that it leaves out."""
    items = list(key) if isinstance(key, tuple) else [key]
    given, gap = 0, None
    for position, item in enumerate(items):
        if item is Ellipsis:
            if gap is not None:
                raise KernelError("A subscript can only have a single ellipsis", cause="this one has more")
            gap = position
        elif type(item) is Grid:
            return _completed((*items[:position], *item, *items[position + 1 :]), rank)
        elif item is not None:
            given += 1
    if given > rank:
        raise KernelError(
            f"Too many indices for tensor: it has {rank} dimensions, but {given} were indexed",
            cause="a subscript has at most one entry for each dimension",
        )
    if gap is None:
        return items + [...] * (rank - given)
    return items[:gap] + [...] * (rank - given) + items[gap + 1 :]


def select(
    key: Any, shape: Shape, tile_type: type | None = None, partition: int = -1, name: Any = None
) -> Selection:
    """Parse a subscript. The dimension `partition` stays, with size 1, even if an integer indexes it."""
    items = _completed(key, len(shape))
    for item in items:
        if type(item) is Index or type(item) is DynamicIndex or type(item) is tile_type:
            if not _picks_a_block(items, tile_type, partition):
                return _advanced(items, shape, tile_type, name)
            break
    chosen, dim = Selection(), 0
    sizes: list[int] = []
    for item in items:
        if item is None:
            sizes.append(1)
            continue
        size = shape[dim]
        if item is Ellipsis or type(item) is slice:
            first, length, step = (0, size, 1) if item is Ellipsis else _sliced(item, size, chosen)
            last = first + (length - 1) * step
            chosen.dims.append((first, ((len(sizes), step),)))
            sizes.append(length)
        else:
            if type(item) is tile_type:
                chosen.dynamic.append((dim, item))
                first = last = 0
            else:
                first = last = _bound(item, size)
            chosen.loops |= getattr(item, "loops", 0)
            chosen.dims.append((first, ((len(sizes), 1),) if dim == partition else ()))
            if dim == partition:
                sizes.append(1)
        if not (0 <= first < size and 0 <= last < size):
            chosen.overrun.append(dim)
        dim += 1
    chosen.shape = tuple(sizes)
    return chosen


def _picks_a_block(items: list[Any], tile_type: Any, partition: int) -> bool:
    """Whether run-time indices are single numbers, which drop their dimensions as integers do.

    In HBM, one index before one slice is a gather of a single row, which stays a row.
    """
    if any(type(x) in (Index, DynamicIndex) or (type(x) is tile_type and x.size > 1) for x in items):
        return False
    kinds = [type(x) for x in items if x is Ellipsis or type(x) in (slice, tile_type)]
    return partition >= 0 or kinds[0] is not tile_type or len(kinds) - kinds.count(tile_type) > 1


def _sliced(item: slice, size: int, chosen: Selection) -> tuple[int, int, int]:
    step = 1 if item.step is None else operator.index(item.step)
    start = (0 if step > 0 else size - 1) if item.start is None else _bound(item.start, size)
    stop = (size if step > 0 else -1) if item.stop is None else _bound(item.stop, size)
    if type(item.start) is LoopIndex or type(item.stop) is LoopIndex:
        if getattr(item.stop, "probe", stop) - getattr(item.start, "probe", start) != stop - start:
            refuse_as_number(
                "The length of a slice cannot be interpreted as an integer: it depends on a loop"
            )
        chosen.loops |= getattr(item.start, "loops", 0) | getattr(item.stop, "loops", 0)
    return start, len(range(start, stop, step)), int(step)


def _advanced(items: list[Any], shape: Shape, tile_type: type | None, name: Any) -> Selection:
    chosen, has_index, has_slice = Selection(), False, False
    common: Shape = ()
    for dim, item in enumerate(items):
        if type(item) is tile_type or type(item) is DynamicIndex:
            tile, items[dim] = (item.tile, item.index) if type(item) is DynamicIndex else (item, 0)
            chosen.dynamic.append((dim, tile))
            chosen.loops |= getattr(tile, "loops", 0)
            item = items[dim]
        if type(item) is Index:
            has_index = True
            if item.axes.shape != common:
                common = common_shape(common, item.axes.shape)
        elif item is None or type(item) is slice:
            has_slice = True
    if has_index and has_slice:
        refuse(
            "Mixing basic tensor indexing and advanced tensor indexing is not supported.",
            cause="this subscript has both a slice and an index tile",
            fix="Use slices for every dimension, or index tiles for every one. Integers go with both.",
        )
    if len(common) == 1:
        raise KernelError(
            f"indexing tensor `{name() if name else 'index'}` with 1d arange is not supported",
            cause="an index tile needs a partition axis and a free one, as on-chip memory has",
            fix="Write nl.arange(n)[:, None] or nl.arange(n)[None, :], or use a slice.",
        )
    rank = len(common)
    for _, tile in chosen.dynamic:
        own = (*tile.shape, *[1] * len(common))[: max(len(common), len(tile.shape))]
        if any(a != b and 1 not in (a, b) for a, b in zip(own, common, strict=False)):
            common_shape(own, common)
        common = tuple(map(max, own, (*common, *[1] * len(own))))
    sizes = list(common)
    for dim, (item, size) in enumerate(zip(items, shape, strict=True)):
        if type(item) is Index:
            axes, shift = item.axes, rank - len(item.axes.shape)
            low, high = item.const + axes.low, item.const + axes.high
            chosen.dims.append(
                (item.const, tuple((a + shift, s) for a, s in axes.terms) if shift else axes.terms)
            )
            chosen.loops |= item.loops
        elif item is Ellipsis or type(item) is slice:
            # A dimension that is left out takes the place of an unused axis, or else adds one.
            low, length, step = _sliced(_ALL if item is Ellipsis else item, size, chosen)
            high = low + (length - 1) * step
            if length > 1 and len(sizes) == len(common) and len(sizes) > 1 and sizes[-1] == 1:
                sizes.pop()
            chosen.dims.append((low, ((len(sizes), step),) if length > 1 else ()))
            sizes += [length] * (length > 1)
        else:
            low = high = _bound(item, size)
            chosen.dims.append((low, ()))
            chosen.loops |= getattr(item, "loops", 0)
        if (low < 0 or high >= size) and all(dim != other for other, _ in chosen.dynamic):
            chosen.overrun.append(dim)
    chosen.shape = tuple(sizes)
    return chosen
