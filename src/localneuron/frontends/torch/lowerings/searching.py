"""Operators that find positions or bins: `argmax`, `topk`, `median`, `searchsorted`, `histc` and others."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch.lazy.recording import NeedsValuesError
from localneuron.frontends.torch.lowerings.indexing import at_least_1d, take_along
from localneuron.frontends.torch.lowerings.pointwise import as_exact_operand, common_type
from localneuron.frontends.torch.lowerings.reductions import scan
from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, upcast, wrap_dim
from localneuron.graph import ops
from localneuron.graph.ir import Node, Operand
from localneuron.graph.types import TensorType, is_float

# Extremes with their positions, and order statistics. The device cannot sort, but it has top-k.


Pair = tuple[TensorType, TensorType]


def first_true(condition: Node, dim: int) -> Node:
    """The position of the first true element along `dim`, or of the last element. Keeps the dimension."""
    positions = ops.select(condition, ops.iota(condition.shape, dim), condition.shape[dim] - 1)
    return ops.reduce("minimum", positions, [dim], keepdim=True)


def extreme(combiner: str, x: Node, dim: int) -> tuple[Node, Node]:
    """The maximum or minimum along `dim` and its first position. A NaN beats every number."""
    best = ops.reduce(combiner, x, [dim], keepdim=True)
    return best, first_true(ops.eq(x, best) | ops.ne(x, x), dim)


def _shaped(out: Pair, values: Node, indices: Node) -> tuple[Node, Node]:
    return ops.reshape(values, out[0].shape), ops.reshape(indices, out[1].shape)


def _extreme_along(combiner: str, out: Pair, x: Node, dim: int, keepdim: bool = False) -> tuple[Node, Node]:
    return _shaped(out, *extreme(combiner, upcast(at_least_1d(x)), wrap_dim(dim, x.rank)))


def _position(combiner: str, out: TensorType, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    return _extreme_along(combiner, (out, out), ops.reshape(x, (-1,)) if dim is None else x, dim or 0)[1]


lowers(aten.max.dim)(functools.partial(_extreme_along, "maximum"))
lowers(aten.min.dim)(functools.partial(_extreme_along, "minimum"))
lowers(aten.argmax)(functools.partial(_position, "maximum"))
lowers(aten.argmin)(functools.partial(_position, "minimum"))


def _rows(x: Node, dim: int) -> Node:
    """Move `dim` to the end."""
    x = at_least_1d(x)
    return ops.move_dim(x, wrap_dim(dim, x.rank), x.rank - 1)


def ranked(rows: Node, k: int, largest: bool) -> tuple[Node, Node]:
    """Return the top `k` of each row, and their positions. NaN is the largest, and ties keep their order."""
    if is_float(rows.dtype):
        keys = upcast(rows) if largest else -upcast(rows)
        # Top-k orders by bits, where PyTorch ignores the sign of a zero or a NaN.
        keys = ops.select(ops.eq(keys, 0), 0, keys)
        keys = ops.select(ops.ne(keys, keys), math.nan if largest else -math.nan, keys)
    else:
        keys = ops.convert(rows, "i32") if rows.dtype == "i1" else rows
        keys = keys if largest else ~keys
    positions = ops.top_k(keys, k)[1]
    return take_along(rows, rows.rank - 1, positions), positions


@lowers(aten.topk.default)
def topk(
    out: Pair, x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Node, Node]:
    results = ranked(_rows(x, dim), k, largest)
    return _shaped(out, *(ops.move_dim(r, r.rank - 1, wrap_dim(dim, x.rank)) for r in results))


@lowers(aten.kthvalue.default)
def kthvalue(out: Pair, x: Node, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Node, Node]:
    return _shaped(out, *(ops.slice_dim(r, r.rank - 1, k - 1, k) for r in ranked(_rows(x, dim), k, False)))


def _median(rows: Node, ignore_nan: bool) -> tuple[Node, Node]:
    """The lower of two middle values."""
    last, length = rows.rank - 1, rows.shape[-1]
    is_nan = ops.ne(rows, rows)
    nans = ops.reduce("add", ops.convert(is_nan, "i32"), [last], keepdim=True)
    order = ranked(rows, (length + 1) // 2, largest=False)[1]
    position = take_along(order, last, ops.maximum(length - 1 - nans, 0) / 2)
    if not ignore_nan:
        position = ops.select(nans > 0, first_true(is_nan, last), position)
    return take_along(rows, last, position), position


def _median_along(ignore_nan: bool, out: Pair, x: Node, dim: int, keepdim: bool = False) -> tuple[Node, Node]:
    return _shaped(out, *_median(_rows(x, dim), ignore_nan))


def _median_of_all(ignore_nan: bool, out: TensorType, x: Node) -> Node:
    if not x.size:
        return ops.full((), math.nan, x.dtype)
    return ops.reshape(_median(ops.reshape(x, (-1,)), ignore_nan)[0], ())


for _op, _ignore_nan in ((aten.median, False), (aten.nanmedian, True)):
    lowers(_op.dim)(functools.partial(_median_along, _ignore_nan))
    lowers(_op.default)(functools.partial(_median_of_all, _ignore_nan))


@lowers(aten.mode.default)
def mode(out: Pair, x: Node, dim: int = -1, keepdim: bool = False) -> tuple[Node, Node]:
    """The smallest of the commonest values, and its last position."""
    rows = _rows(x, dim)
    last = rows.rank - 1
    values, order = ranked(rows, rows.shape[last], largest=False)
    previous = ops.pad(values, 0, [0] * last + [1], [0] * last + [-1])
    steps = ops.iota(rows.shape, last)
    run_starts = scan("maximum", ops.select(ops.ne(values, previous), steps, 0), last)
    end = extreme("maximum", steps - run_starts, last)[1]
    return _shaped(out, take_along(values, last, end), take_along(order, last, end))


# Find where values fall: among sorted boundaries, in a set, or in a run of repeats.


def insertion_points(boundaries: Node, values: Node, right: bool) -> Node:
    """A binary search along the last dimension. One row of boundaries serves values of any shape."""
    length = boundaries.shape[-1]
    low, high = ops.full(values.shape, 0, "i32"), ops.full(values.shape, length, "i32")
    for _ in range(length.bit_length()):
        middle = ops.minimum(low + (high - low) / 2, length - 1)
        if boundaries.rank == 1:
            probe = ops.take(boundaries, 0, middle)
        else:
            probe = take_along(boundaries, boundaries.rank - 1, middle)
        is_before = (probe > values if right else probe >= values) | (low >= high)
        low, high = ops.select(is_before, low, middle + 1), ops.select(is_before, middle, high)
    return low


@lowers(aten.searchsorted)
def searchsorted(
    out: TensorType,
    boundaries: Node,
    values: Operand,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Node | None = None,
    **_: Any,
) -> Node:
    dtype = common_type(boundaries, values)
    if sorter is not None:
        boundaries = take_along(boundaries, boundaries.rank - 1, sorter)
    boundaries, values = (upcast(as_exact_operand(x, dtype)) for x in (boundaries, values))
    return insertion_points(boundaries, values, right or side == "right")


@lowers(aten.bucketize)
def bucketize(out: TensorType, values: Operand, boundaries: Node, **options: Any) -> Node:
    return searchsorted(out, boundaries, values, **options)


@decomposes(aten.isin)
def isin(elements: Tensor | float, members: Tensor | float, *, invert: bool = False, **_: Any) -> Tensor:
    """Compares every pair, where PyTorch's own decomposition sorts."""
    if not isinstance(members, Tensor):
        found = aten.eq(elements, members)
    elif not isinstance(elements, Tensor):
        found = (members == elements).any()
    else:
        found = (elements.unsqueeze(-1) == members.flatten()).any(-1)
    return ~found if invert else found


@decomposes(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if output_size is None:
        raise NeedsValuesError
    positions = torch.arange(output_size, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), positions, right=True).to(repeats.dtype)


@lowers(aten.nonzero_static.default)
def nonzero_static(out: TensorType, x: Node, *, size: int, fill_value: int = -1) -> Node:
    if not x.size:
        return ops.full(out.shape, fill_value, out.dtype)
    seen = scan("add", ops.convert(ops.reshape(ops.ne(x, 0), (-1,)), "i32"), 0)
    rest = insertion_points(seen, ops.iota((size, 1), 0), right=True)
    is_found, coordinates = rest < x.size, []
    for length in reversed(x.shape):
        coordinates.append(ops.binary("remainder", rest, length))
        rest = rest / length
    return ops.select(is_found, ops.concatenate(coordinates[::-1], 1), fill_value)


# Histograms and segments

Limits = Sequence[float] | None


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _outer_edges(x: Tensor, limits: Limits) -> tuple[Tensor, Tensor]:
    if limits is not None and not -math.inf < limits[0] <= limits[1] < math.inf:
        raise RuntimeError(f"The range of a histogram must be finite and ascending, but is {list(limits)}")
    if limits is None and x.numel():
        return x.min(), x.max()
    low, high = limits or (0, 1)
    return x.new_full((), low), x.new_full((), high)


def _spread(low: Tensor, high: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    return torch.where(low == high, low - margin, low), torch.where(low == high, high + margin, high)


def _totals(bins: Tensor, is_counted: Tensor, weights: Tensor, count: int) -> Tensor:
    return weights.new_zeros(count).index_add(0, bins.where(is_counted, 0), weights.where(is_counted, 0))


def _check_bins(count: int) -> None:
    if count <= 0:
        raise RuntimeError(f"bins must be > 0, but got {count}")


@decomposes(aten.histc.default)
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    _check_bins(bins)
    values = _wide(x).flatten()
    limits = None if min == max and x.numel() else (min, max)
    low, high = _spread(*_outer_edges(values, limits), margin=1)
    positions = ((values - low) * bins / (high - low)).clamp(0, bins - 1).long()
    return _totals(positions, (values >= low) & (values <= high), torch.ones_like(values), bins).to(x.dtype)


@decomposes(aten._histogramdd_bin_edges.default)
def even_edges(x: Tensor, bins: Sequence[int], *, range: Limits = None, **_: Any) -> list[Tensor]:
    edges = []
    for dim, (column, count) in enumerate(zip(x.unbind(-1), bins, strict=True)):
        _check_bins(count)
        low, high = _spread(*_outer_edges(column, range and range[2 * dim : 2 * dim + 2]), margin=0.5)
        edges.append(torch.linspace(low, high, count + 1, dtype=x.dtype, device=x.device))
    return edges


@decomposes(aten._histogramdd_from_bin_tensors.default)
def counts_between(
    x: Tensor, bins: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    points = _wide(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    cells = points.new_zeros(len(points), dtype=torch.int64)
    is_inside, volumes = torch.ones_like(cells, dtype=torch.bool), points.new_ones(())
    for column, edges in zip(points.unbind(1), map(_wide, bins), strict=True):
        count = len(edges) - 1
        # The last bin includes its right edge.
        cells = cells * count + (torch.searchsorted(edges, column, right=True) - 1).clamp(max=count - 1)
        is_inside = is_inside & (column >= edges[0]) & (column <= edges[-1])
        volumes = volumes.unsqueeze(-1) * edges.diff()
    weights = points.new_ones(len(points)) if weight is None else _wide(weight).flatten()
    totals = _totals(cells, is_inside, weights, volumes.numel()).view(volumes.shape)
    return (totals / totals.sum() / volumes if density else totals).to(x.dtype)


@decomposes(aten._histogramdd_from_bin_cts.default)
def counts_in_even_bins(x: Tensor, bins: Sequence[int], *, range: Limits = None, **options: Any) -> Tensor:
    return counts_between(x, even_edges(x, bins, range=range), **options)


@decomposes(aten.histogram.bin_ct, aten.histogram.bins_tensor)
def histogram(
    x: Tensor, bins: Tensor | int = 100, *, range: Limits = None, **options: Any
) -> tuple[Tensor, Tensor]:
    points = x.reshape(x.numel(), 1)
    edges = bins if isinstance(bins, Tensor) else even_edges(points, [bins], range=range)[0]
    return counts_between(points, [edges], **options), edges


# The scatter's name for each reduction, and where it starts.
_SEGMENT_REDUCTIONS = {
    "sum": ("sum", 0.0),
    "mean": ("sum", 0.0),
    "prod": ("prod", 1.0),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


@decomposes(aten.segment_reduce.default)
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
    **_: Any,
) -> Tensor:
    if offsets is None:
        if lengths is None:
            raise RuntimeError("segment_reduce(): Either lengths or offsets must be defined.")
        offsets = torch.constant_pad_nd(lengths.cumsum(-1), (1, 0))
    axis, count = axis % data.dim(), offsets.shape[-1] - 1
    trailing = (..., *[None] * (data.dim() - axis - 1))
    positions = torch.arange(data.shape[axis], device=data.device).expand(*offsets.shape[:-1], -1)
    # Two spare segments take what lies before the first offset and after the last.
    segments = torch.searchsorted(offsets, positions, right=True)[trailing].expand(data.shape)
    reduction, start = _SEGMENT_REDUCTIONS[reduce]
    shape = (*data.shape[:axis], count + 2, *data.shape[axis + 1 :])
    totals = _wide(data).new_full(shape, start if initial is None else initial)
    totals = totals.scatter_reduce(axis, segments, _wide(data), reduction).narrow(axis, 1, count)
    if reduce == "mean":
        totals = totals / offsets.diff()[trailing].clamp(min=0 if initial is None else 1)
    return totals.to(data.dtype)
