"""Add fusion barriers, which make XLA store a value that would be costly to recompute in each user.

XLA copies cheap operators into every kernel that uses them, however long the chain. Along a residual stream
each layer then repeats all the layers before it, which is slow to run, and slower to build.
"""

import itertools
from collections.abc import Container
from typing import NamedTuple

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild
from localneuron.graph.types import TensorType, is_complex, itemsize

_FUSED = ops.ELEMENTWISE | {"bitcast_convert", "pad", "reshape", "reverse", "slice", "transpose"}
_NEVER_COPIED = ops.TRANSCENDENTAL - {"cosine", "sine", "tan"}
_FREE = frozenset({"broadcast_in_dim", "constant", "iota"})
_MOST_READS = 2
_MOST_OPERATORS = 12
_SPREAD = 256
_DEEPEST = 120  # Building a kernel takes time with the square of its depth.


class _Cost(NamedTuple):
    """The cost of recomputing a value from stored ones."""

    reads: frozenset[Node] = frozenset()
    operators: int = 0
    depth: int = 0

    @classmethod
    def after(cls, operands: list["_Cost"]) -> "_Cost":
        """Return the cost of an operator on `operands`. Counts stop just past their limits."""
        reads = frozenset(itertools.islice(set().union(*(x.reads for x in operands)), _MOST_READS + 1))
        operators = 1 + min(sum(x.operators for x in operands), _MOST_OPERATORS)
        return cls(reads, operators, 1 + max(x.depth for x in operands))

    @property
    def is_high(self) -> bool:
        return len(self.reads) > _MOST_READS or self.operators > _MOST_OPERATORS


def _shared_values(graph: Graph, apart: Container[str] = ()) -> set[Node]:
    """Find the values that several fusions use. Each operator in `apart` counts as a fusion."""
    kernels: dict[Node, Node] = {}
    outputs, shared = set(graph.outputs), set()
    for node in reversed(graph.nodes):
        users = {kernels[user] if user.op in _FUSED else node for user in graph.users[node]}
        users |= {node} if node in outputs else set()
        kernels[node] = next(iter(users)) if len(users) == 1 and node.op not in apart else node
        if len(users) > 1 or any(user in shared and _only_widens(user) for user in graph.users[node]):
            shared.add(node)
    return shared


def _repeats_under_broadcasts(graph: Graph) -> set[Node]:
    """Find small repeated values under a large broadcast, such as a group norm's statistics.

    Fused into the large loop, they need a division of its index, which prevents vectorization.
    """
    small: set[Node] = set()
    for node in reversed(graph.nodes):
        is_spread = node.op == "broadcast_in_dim" and node.size >= _SPREAD * max(
            node.operands[0].size, _SPREAD
        )
        if is_spread or (node in small and node.op in _FUSED):
            small.update(node.operands)
    repeats = (x for x in small if x.op == "reshape" and x.operands[0].op == "broadcast_in_dim")
    return {x for x in repeats if x.operands[0].operands[0].size > 1 and x.dtype != "i1"}


def _same_bits(x: Node) -> Node:
    if is_complex(x.dtype):
        return ops.complex_of(*(_same_bits(ops.real_valued(part, x)) for part in ("real", "imag")))
    return ops.bitcast(ops.bitcast(x, f"ui{8 * itemsize(x.dtype)}") ^ 1 ^ 1, x.dtype)


def _only_widens(node: Node) -> bool:
    """Whether `node` is a reshape or a widening cast, whose operand is the better value to store."""
    return node.op in ("convert", "reshape") and node.type.nbytes >= node.operands[0].type.nbytes


def _barrier(x: Node) -> Node:
    """Wrap `x` in an identity `map`. XLA never duplicates a `map`, and LLVM later removes its body."""
    element = ops.parameter(TensorType((), x.dtype))
    same = _same_bits(element)
    return Node("map", (x,), x.type, {"dimensions": tuple(range(x.rank))}, (Graph([element], [same]),))


def add_fusion_barriers(graph: Graph) -> Graph:
    """Return `graph` with barriers. It may gain extra outputs, which the caller ignores."""
    shared, costs, anchors = _shared_values(graph), dict[Node, _Cost](), list[Node]()
    # Within one kernel, a value is computed again behind each padding of it, as in the gradient of a pooling.
    shifted = (
        _shared_values(graph, {"pad"}) - shared if any(node.op == "pad" for node in graph.nodes) else set()
    )
    repeats = _repeats_under_broadcasts(graph)

    def cost_of(x: Node) -> _Cost:
        return costs.get(x) or (_Cost() if x.op in _FREE or x.size <= 1 else _Cost(frozenset([x])))

    def build(node: Node, operands: list[Node]) -> Node:
        copy = node.clone(operands)
        if node.op not in _FUSED or not node.size or (node in shared and node.op in _NEVER_COPIED):
            return copy
        cost = _Cost.after([cost_of(x) for x in node.operands])
        is_costly = cost.is_high and node.size > 1
        is_in_one_kernel = cost.depth >= _DEEPEST or (is_costly and node in shifted) or node in repeats
        if node.dtype == "i1" or not (is_in_one_kernel or (is_costly and node in shared)):
            costs[node] = cost
            return copy
        barrier = _barrier(copy)
        if is_in_one_kernel:  # A fence holds only where the value has a second user.
            anchors.append(ops.slice_(barrier, [0] * node.rank, [1] * node.rank))
        return barrier

    return Graph(graph.inputs, rebuild(graph, graph.inputs, build) + anchors)
