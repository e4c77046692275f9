"""Read a subscript as an affine map from the axes of the view to the dimensions of the tensor."""

import operator
from collections.abc import Sequence
from typing import Any

from localneuron.frontends.nki import late
from localneuron.frontends.nki.counters import Counter, refuse_as_number
from localneuron.frontends.nki.errors import KernelError, KernelTypeError
from localneuron.frontends.nki.indices import Grid, Index, common_shape
from localneuron.frontends.nki.trace import refuse
from localneuron.graph.types import Shape

_ALL = slice(None)
Terms = tuple[tuple[int, int], ...]  # Axes of the view, each with its step.


class Dynamic:
    """A tile of run-time indices, plus an index tile. Outside a subscript, their sum."""

    __slots__ = ("index", "tile")

    def __init__(self, tile: Any, index: Index) -> None:
        self.tile, self.index = tile, index

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int | Counter | Index):
            return Dynamic(self.tile, self.index + other)
        return late.maths.binary("add", self, other)

    def __getattr__(self, name: str) -> Any:
        return getattr(late.constants.materialized(self), name)

    __radd__ = __add__


class Selection:
    __slots__ = ("dims", "dynamic", "loops", "overrun", "shape")

    def __init__(self) -> None:
        self.shape: Shape = ()
        self.dims: list[tuple[int, Terms]] = []  # For each dimension, where it starts and how it moves.
        self.overrun: list[int] = []  # The dimensions that it leaves, unless a mask stops it.
        self.dynamic: list[tuple[int, Any]] = []  # Dimensions, with their tiles.
        self.loops = 0

    def apply(self, offset: int, strides: Sequence[int]) -> tuple[int, tuple[int, ...]]:
        """Any affine form in the tensor's dimensions, as one in the view's axes."""
        steps = [0] * len(self.shape)
        for (start, terms), stride in zip(self.dims, strides, strict=True):
            offset += start * stride
            for axis, step in terms:
                steps[axis] += step * stride
        return offset, tuple(steps)


def _bound(value: Any, size: int) -> int:
    """Python's own negative numbers count from the end. One that a loop computed is an overrun."""
    if type(value) is Counter:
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
    """With `...` for each dimension that the subscript leaves out."""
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
    """`partition` is the dimension that stays, with size 1, even if an integer picks from it."""
    items = _completed(key, len(shape))
    for item in items:
        if type(item) is Index or type(item) is Dynamic or type(item) is tile_type:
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
    if any(type(x) in (Index, Dynamic) or (type(x) is tile_type and x.size > 1) for x in items):
        return False
    kinds = [type(x) for x in items if x is Ellipsis or type(x) in (slice, tile_type)]
    return partition >= 0 or kinds[0] is not tile_type or len(kinds) - kinds.count(tile_type) > 1


def _sliced(item: slice, size: int, chosen: Selection) -> tuple[int, int, int]:
    step = 1 if item.step is None else operator.index(item.step)
    start = (0 if step > 0 else size - 1) if item.start is None else _bound(item.start, size)
    stop = (size if step > 0 else -1) if item.stop is None else _bound(item.stop, size)
    if type(item.start) is Counter or type(item.stop) is Counter:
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
        if type(item) is tile_type or type(item) is Dynamic:
            tile, items[dim] = (item.tile, item.index) if type(item) is Dynamic else (item, 0)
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
