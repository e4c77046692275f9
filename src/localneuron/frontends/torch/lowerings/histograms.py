"""`histc`, `histogram`, `histogramdd` and `segment_reduce`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch.lowerings.registry import aten, decomposes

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
