"""Gathers and scatters. An index out of range must reach the graph as it is, so that the execution fails."""

from localneuron.frontends.torch.lowerings.registry import aten, lowers, wrap_dim
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType


@lowers(aten.embedding)
def embedding(out: TensorType, weight: Node, indices: Node, *_: object) -> Node:
    return ops.take(weight, 0, indices)


@lowers(aten.index_select.default)
def index_select(out: TensorType, x: Node, dim: int, index: Node) -> Node:
    rows = x if x.rank else ops.unsqueeze(x, 0)
    return ops.reshape(ops.take(rows, wrap_dim(dim, x.rank), index), out.shape)
