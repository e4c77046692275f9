"""Grids: views of a tensor that are indexed by tile, or by block of tiles."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any, Self

from localneuron import differences
from localneuron.frontends.nki.toplevel import dtypes
from localneuron.frontends.nki.toplevel.language.creation import ndarray
from localneuron.frontends.nki.toplevel.scalars import Scalar, holding
from localneuron.frontends.nki.toplevel.tensors import DynamicSlice, NkiTensor, Shape
from localneuron.frontends.nki.toplevel.tracing import current, fail
from localneuron.kernels.errors import KernelValueError
from localneuron.targets.chips import PARTITIONS

differences.Matched(
    "A grid's `.data` has the rows of one tile first, then the rows of tiles, then the columns. An on-chip "
    "grid keeps its rows of tiles side by side."
)
_UNBUILT = differences.NotBuilt(
    "Several run-time indices into a grid, and `.data` or a new tiling of several tiles of a strided slice",
    "An access has one run-time offset, and the layout of such tiles in one operand is not published.",
)


def _sizes(name: str, shape: Any, rank: int | None = None) -> Shape:
    sizes = tuple(map(operator.index, shape))
    if min(sizes, default=0) < 1 or len(sizes) < 2 or len(sizes) != (rank or len(sizes)):
        cause = f"it needs {rank or 'at least 2'} positive sizes"
        raise KernelValueError(
            f"Invalid {name} {shape}", cause=cause, fix="Give one for each tiled dimension."
        )
    return sizes


@dataclass(frozen=True, eq=False)
class NkiGrid:
    """A region of a tensor, with a coordinate for each of its dimensions."""

    _tensor: NkiTensor
    tile_shape: Shape
    _starts: tuple[Any, ...]  # Of the region, in elements. One may be a scalar, or a tile of rows.
    _extents: Shape
    _open: tuple[int, ...]  # The dimensions whose coordinates an integer has not consumed.
    block_shape: Shape = ()
    # If rows of tiles lie side by side on chip: the rows of one. `_tensor` is [P, tiles, ...].
    _folded: int = 0

    _skips: tuple[tuple[int, int], ...] = ()  # Each dimension that a slice strides over, and its stride.

    @property
    def dtype(self) -> str:
        return self._tensor.dtype

    @property
    def buffer(self) -> dtypes.MemoryRegion:
        return self._tensor.buffer

    @property
    def _leading(self) -> int:
        return len(self._extents) - len(self.tile_shape)

    @property
    def _steps(self) -> Shape:
        counts = self.block_shape or (1,) * len(self.tile_shape)
        return (1,) * self._leading + tuple(map(operator.mul, counts, self.tile_shape))

    @property
    def _kept(self) -> list[int]:
        return [dim for dim in range(len(self._extents)) if dim >= self._leading or dim in self._open]

    def _pitch(self, dim: int) -> int:
        """Return the elements from one coordinate to the next."""
        return self._steps[dim] * dict(self._skips).get(dim, 1)

    def _size(self, dim: int) -> int:
        """Return the selected elements along a dimension."""
        whole, rest = divmod(self._extents[dim], self._pitch(dim))
        return whole * self._steps[dim] + rest

    @property
    def index_step_elements(self) -> Shape:
        return tuple(map(self._pitch, self._open))

    @property
    def shape(self) -> Shape:
        return tuple(-(-self._extents[dim] // self._pitch(dim)) for dim in self._open)

    @property
    def element_shape(self) -> Shape:
        return tuple(map(self._size, self._kept))

    @property
    def is_remainder(self) -> bool:
        return any(extent % step for extent, step in zip(self._extents, self._steps, strict=True))

    def _require_dense(self) -> None:
        if self._skips:
            raise _UNBUILT.error(
                "Several tiles of a strided slice cannot be used at once",
                cause="their layout in one operand is not published",
                fix="Index the slice down to one tile.",
            )

    @property
    def is_data_representable(self) -> bool:
        rows, height = self._extents[self._leading], self.tile_shape[0]
        return rows <= height or rows % height == 0 or (not self._folded and rows <= PARTITIONS)

    def __getitem__(self, key: Any) -> Self:
        keys = key if type(key) is tuple else (key,)
        if len(keys) > len(self._open):
            fail(
                f"A grid of shape {self.shape} has too many indices", f"it got {len(keys)}", "Leave some out."
            )
        starts, extents, still_open = list(self._starts), list(self._extents), list(self._open)
        skips = dict(self._skips)
        for item, dim, count in zip(keys, self._open, self.shape, strict=False):
            step, pitch, skip = self._steps[dim], self._pitch(dim), skips.pop(dim, 1)
            if not isinstance(item, slice):
                still_open.remove(dim)
            if isinstance(item, Scalar | NkiTensor):
                starts[dim], extents[dim] = self._at_run_time(item, dim)
                continue
            if isinstance(item, slice):
                chosen = range(*item.indices(count))
            else:
                chosen = range(first := item + count * (item < 0), first + 1)
            if not chosen or chosen.step < 0 or not 0 <= chosen[0] < count:
                fail(
                    f"Invalid index {item} into a grid",
                    f"that coordinate has {count} values",
                    "Check the range.",
                )
            if len(chosen) > 1 and chosen.step * skip > 1:
                skips[dim] = chosen.step * skip
            starts[dim] += chosen[0] * pitch
            extents[dim] = min(chosen[-1] * pitch + step, extents[dim]) - chosen[0] * pitch
        changed = {"_starts": starts, "_extents": extents, "_open": still_open, "_skips": skips.items()}
        return replace(self, **{name: tuple(value) for name, value in changed.items()})  # type: ignore[arg-type]

    def _at_run_time(self, index: Any, dim: int) -> tuple[Any, int]:
        """Return the start and the extent that an index selects. A tile of several indices gathers rows."""
        if isinstance(index, NkiTensor):
            if index.size > 1:
                if dim or self._leading or self._starts[0] or self._skips:
                    raise _UNBUILT.error("This gather from a grid is not built", cause="it needs whole rows")
                return index, index.shape[0]
            tile, index = index, holding(0)
            index.assign(tile.access())
        return self._starts[dim] + index * self._pitch(dim), min(self._steps[dim], self._extents[dim])

    @property
    def data(self) -> NkiTensor:
        """The selection as one operand of an instruction."""
        self._require_dense()
        if isinstance(gathered := self._starts[0], NkiTensor):
            columns = (
                slice(x, x + size) for x, size in zip(self._starts[1:], self._extents[1:], strict=True)
            )
            return self._tensor[(slice(None), *columns)].vector_select(0, gathered)
        if not self.is_data_representable:
            cause = f"its last row of tiles has fewer than {self.tile_shape[0]} rows"
            fail("A grid's selection is not one access pattern", cause, "Select that row of tiles by itself.")
        if sum(isinstance(start, Scalar) for start in self._starts) > 1 or (
            self._folded and isinstance(self._starts[self._leading], Scalar)
        ):
            raise _UNBUILT.error("This run-time index into a grid is not built", cause="it needs two offsets")
        first, height = self._leading, self.tile_shape[0]
        keys: list[Any] = [
            start if dim not in self._kept
            else DynamicSlice(start, size) if isinstance(start, Scalar)
            else slice(start, start + size)
            for dim, (start, size) in enumerate(zip(self._starts, self._extents, strict=True))
        ]  # fmt: skip
        rows = self._extents[first]
        if self._folded:
            tile, row = divmod(self._starts[first], self._folded)
            keys[first] = tile if rows <= self._folded else slice(tile, tile + rows // self._folded)
            return self._tensor[(slice(row, row + min(rows, self._folded)), *keys)]
        view = self._tensor[tuple(keys)]
        if rows <= height or dtypes.is_on_chip(self.buffer) or rows % height:
            return view
        at = self._kept.index(first)
        split = view.reshape_dim(at, (rows // height, height))
        return split.permute([at + 1, *(dim for dim in range(split.ndim) if dim != at + 1)])

    def allocated_like(self, dtype: Any, buffer: Any, name: str, address: Any) -> "NkiGrid":
        grid = _allocate(type(self), self.tile_shape, self.element_shape, buffer, dtype, address, name)
        kept = self._kept
        return replace(grid, block_shape=self.block_shape, _open=tuple(map(kept.index, self._open)))


class NkiTileGrid(NkiGrid):
    """A grid whose coordinates count tiles."""


class NkiBlockGrid(NkiGrid):
    """A grid whose coordinates count blocks of tiles."""


def _grid(kind: type, source: Any, tile_shape: Any) -> Any:
    if isinstance(source, NkiGrid):
        source._require_dense()
        shape = (
            source.tile_shape
            if tile_shape is None
            else _sizes("tile_shape", tile_shape, len(source.tile_shape))
        )
        if source._folded and shape[0] != source.tile_shape[0]:
            cause = "the rows of an on-chip grid's tiles are its partitions"
            fail("A grid cannot be tiled with another height", cause, "Keep tile_shape[0].")
        return kind(
            source._tensor, shape, source._starts, source._extents, tuple(source._kept), (), source._folded
        )
    shape = _sizes("tile_shape", tile_shape or ())
    if len(shape) > source.ndim:
        raise KernelValueError(f"Invalid tile_shape {shape}", cause=f"{source} has fewer dimensions")
    return kind(source, shape, (0,) * source.ndim, source.shape, tuple(range(source.ndim)))


def _allocate(
    kind: type, tile_shape: Any, shape: Any, buffer: Any, dtype: Any, address: Any, name: str
) -> Any:
    tile_shape, shape = _sizes("tile_shape", tile_shape), _sizes("element_shape", shape)
    first = len(shape) - len(tile_shape)
    if first < 0 or not dtypes.is_on_chip(buffer):
        return _grid(kind, ndarray(shape, dtype, buffer, name), tile_shape)
    height = min(tile_shape[0], shape[first])
    free = *shape[:first], -(-shape[first] // height), *shape[first + 1 :]
    tensor = ndarray((height, math.prod(free)), dtype, buffer, name, address).reshape((height, *free))
    return kind(tensor, tile_shape, (0,) * len(shape), shape, tuple(range(len(shape))), (), height)


def _blocked(grid: NkiBlockGrid, block_shape: Any) -> NkiBlockGrid:
    return replace(grid, block_shape=_sizes("block_shape", block_shape, len(grid.tile_shape)))


def tiles(source: Any, *, tile_shape: Any = None) -> NkiTileGrid:
    """View a tensor, or a selection of another grid, by tiles. Those at the edges are clamped."""
    current().require("tiles")
    return _grid(NkiTileGrid, source, tile_shape)


def blocks(source: Any, *, tile_shape: Any = None, block_shape: Any) -> NkiBlockGrid:
    """View a tensor or a grid by blocks of `block_shape` tiles."""
    current().require("blocks")
    return _blocked(_grid(NkiBlockGrid, source, tile_shape), block_shape)


def alloc_tiles(
    *, tile_shape: Any, element_shape: Any, buffer: Any, dtype: Any, address: Any = None, name: str = ""
) -> NkiTileGrid:
    current().require("alloc_tiles")
    return _allocate(NkiTileGrid, tile_shape, element_shape, buffer, dtype, address, name)


def alloc_blocks(
    *,
    tile_shape: Any,
    block_shape: Any,
    element_shape: Any,
    buffer: Any,
    dtype: Any,
    address: Any = None,
    name: str = "",
) -> NkiBlockGrid:
    current().require("alloc_blocks")
    return _blocked(
        _allocate(NkiBlockGrid, tile_shape, element_shape, buffer, dtype, address, name), block_shape
    )
