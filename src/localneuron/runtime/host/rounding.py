"""Stochastic rounding. It is a setting of the runtime, so it is applied at load, to the same NEFF."""

import itertools
import math
from collections.abc import Collection

from localneuron.graph import ops
from localneuron.graph.hashing import GOLDEN_RATIO, mix
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild
from localneuron.graph.types import TensorType

_DROPPED_BITS = {"bf16": 16, "f16": 13}  # Of an fp32 mantissa.
_INEXACT = ops.TRANSCENDENTAL | {"add", "convert", "divide", "multiply", "subtract"}


def _rounded(x: Node, dtype: str, key: Node) -> Node:
    """Add noise below the last kept bit, then cut: the chance to go up is the distance already covered."""
    position = ops.broadcast_to(key, x.shape)
    for dim in range(x.rank):
        position = position + ops.iota(x.shape, dim, "ui32") * (math.prod(x.shape[dim + 1 :]) % 2**32)
    dropped = 2 ** _DROPPED_BITS[dtype] - 1
    bits = (ops.bitcast(x, "ui32") + (mix(position) & dropped)) & (2**32 - 1 - dropped)
    return ops.convert(ops.select(ops.ne(x, x), x, ops.bitcast(bits, "f32")), dtype)


def round_stochastically(graph: Graph, fixed: Collection[int]) -> Graph:
    """The graph with one more parameter, a ui32 seed. Weights, and loops' bodies, still round to nearest."""
    seed = ops.parameter(TensorType((), "ui32"))
    variable = {node for position, node in enumerate(graph.inputs) if position not in fixed}
    points = itertools.count(1)

    def build(node: Node, operands: list[Node]) -> Node:
        if not variable.isdisjoint(node.operands):
            variable.add(node)
        if node not in variable or node.op not in _INEXACT or node.dtype not in _DROPPED_BITS:
            return node.clone(operands)
        wide = [ops.convert(x, "f32") for x in operands]
        exact = wide[0] if node.op == "convert" else node.clone(wide, wide[0].type)
        return _rounded(exact, node.dtype, mix(mix(seed) + next(points) * GOLDEN_RATIO % 2**32))

    return Graph([*graph.inputs, seed], rebuild(graph, graph.inputs, build))
