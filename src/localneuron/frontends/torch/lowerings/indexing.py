"""Gathers: `embedding`, `index`, `index_select`, `gather` and `take`.

An index that is out of range must reach the graph unchanged, so that the execution fails.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from localneuron.frontends.torch.lazy.recording import NeedsValuesError
from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, wrap_dim
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import Shape, TensorType


def at_least_1d(x: Node) -> Node:
    return x if x.rank else ops.unsqueeze(x, 0)


def from_end(index: Node, size: int) -> Node:
    """Wrap negative indices. One that is out of range stays out of range."""
    return ops.select(index < 0, index + size, index)


def element_indices(index: Node, dim: int) -> list[Node]:
    """An index for every dimension: `index` for `dim`, and each element's own position for the others."""
    return [index if d == dim else ops.iota(index.shape, d, index.dtype) for d in range(index.rank)]


def take_along(x: Node, dim: int, index: Node) -> Node:
    return ops.gather(x, range(x.rank), element_indices(index, dim))


class AdvancedIndex(NamedTuple):
    """The tensors of `x[i, :, j]`, as `ops.gather` and `ops.scatter` take them."""

    dims: list[int]
    indices: list[Node]
    at: int

    @classmethod
    def of(cls, x: Node, indices: Sequence[Node | None]) -> "AdvancedIndex":
        given = {d: index for d, index in enumerate(indices) if index is not None}
        dims = list(given)
        are_adjacent = dims[-1] - dims[0] == len(dims) - 1
        wrapped = [from_end(index, x.shape[d]) for d, index in given.items()]
        return cls(dims, wrapped, dims[0] if are_adjacent else 0)

    def selected_shape(self, x: Node) -> Shape:
        kept = [size for d, size in enumerate(x.shape) if d not in self.dims]
        batch = np.broadcast_shapes(*(index.shape for index in self.indices))
        return (*kept[: self.at], *batch, *kept[self.at :])


@lowers(aten.embedding)
def embedding(out: TensorType, weight: Node, indices: Node, *_: object) -> Node:
    return ops.take(weight, 0, indices)


@lowers(aten.index_select.default)
def index_select(out: TensorType, x: Node, dim: int, index: Node) -> Node:
    return ops.reshape(ops.take(at_least_1d(x), wrap_dim(dim, x.rank), index), out.shape)


@decomposes(aten.index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    # Masks are turned away here, because the meta kernel cannot size their result either.
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        raise NeedsValuesError
    return aten._unsafe_index(x, indices)


@lowers(aten._unsafe_index.Tensor)
def index_by_position(out: TensorType, x: Node, indices: Sequence[Node | None]) -> Node:
    return ops.gather(x, *AdvancedIndex.of(x, indices))


@lowers(aten.gather.default)
def gather(out: TensorType, x: Node, dim: int, index: Node, **_: Any) -> Node:
    return ops.reshape(take_along(at_least_1d(x), wrap_dim(dim, x.rank), at_least_1d(index)), out.shape)


@lowers(aten.take.default)
def take(out: TensorType, x: Node, index: Node) -> Node:
    return ops.take(ops.reshape(x, (-1,)), 0, from_end(index, x.size))
