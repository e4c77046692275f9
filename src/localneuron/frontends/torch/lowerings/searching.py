"""Find where values fall: among sorted boundaries, in a set, or in a run of repeats."""

from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch.lazy.recording import NeedsValuesError
from localneuron.frontends.torch.lowerings.indexing import take_along
from localneuron.frontends.torch.lowerings.pointwise import common_type, exactly
from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, widened
from localneuron.frontends.torch.lowerings.scans import scan
from localneuron.graph import ops
from localneuron.graph.ir import Node, Operand
from localneuron.graph.types import TensorType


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
    boundaries, values = (widened(exactly(x, dtype)) for x in (boundaries, values))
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
