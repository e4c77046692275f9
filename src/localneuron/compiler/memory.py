"""Plan a graph's device memory from the liveness of its values. Every figure is predicted."""

import itertools
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

from localneuron.compiler.program import Program, Role
from localneuron.errors import Source
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.types import TensorType, is_narrow_float, itemsize
from localneuron.targets.calibration import SCRATCHPAD_DOUBT

_LARGEST_LISTED = 10
_NEAR_MATMULS = 3  # Work is fused into a reader that is at most this many matmuls later.
_WIDE_ROW = 16384  # SBUF cannot hold 128 such rows of two operands and a result.
# Computed again wherever they are used, so they hold no memory of their own.
_VIEWS = frozenset(
    "broadcast_in_dim constant iota optimization_barrier reshape result slice transpose".split()
)


class LiveTensor(NamedTuple):
    nbytes: int
    type: str
    source: Source | None


@dataclass(frozen=True)
class MemoryPlan:
    """The predicted bytes of one core's memory, by use."""

    code: int
    constants: int
    io: int  # Inputs and outputs of a call.
    resident: int  # Separated weights and state, which are the caller's tensors.
    scratchpad: int  # The peak of intermediate values that SBUF cannot hold.
    largest: tuple[LiveTensor, ...]  # The largest intermediate values at that peak.
    dma_rings: int = 0  # The descriptors of its transfers. Earlier NEFFs lack this and the next.
    collectives: int = 0  # The buffers through which its collectives pass.

    @property
    def overhead(self) -> int:
        """What a loaded graph takes besides tensors. Graphs on one core share none of it."""
        return self.code + self.dma_rings + self.collectives

    @property
    def least(self) -> int:
        """The total if the compiler packs the scratchpad better than we predict."""
        return self.total - round(self.scratchpad * SCRATCHPAD_DOUBT)

    @property
    def total(self) -> int:
        return self.overhead + self.constants + self.io + self.resident + self.scratchpad


class Buffer(NamedTuple):
    node: Node
    nbytes: int
    first: int
    last: int


def _is_view(node: Node) -> bool:
    widens = node.op == "convert" and itemsize(node.dtype) > itemsize(node.operands[0].dtype)
    return widens or node.op in _VIEWS


def _is_generated(node: Node, constant: set[Node]) -> bool:
    """Whether a value is recomputed for each tile that needs it, such as a mask made from two ranges."""
    return node.op in ops.ELEMENTWISE and all(
        x in constant or x.op == "broadcast_in_dim" for x in node.operands
    )


def is_projection(node: Node) -> bool:
    """Whether a node is a convolution, or a matmul that is no loop over heads or experts."""
    if node.op == "dot_general":
        return not node.attrs["dot_dimension_numbers"].batch(0)
    return node.op in ops.MATRIX


def stored_type(weight: Node, graph: Graph) -> TensorType:
    """The type in which a weight is stored: if it is only read through one cast, the cast's type."""
    dtypes, pending = set(), [weight]
    while pending:
        node = pending.pop()
        for user in graph.users[node]:
            if user.op in ("reshape", "transpose"):
                pending.append(user)
            else:
                dtypes.add(
                    user.dtype if user.op == "convert" and is_narrow_float(user.dtype) else weight.dtype
                )
    return TensorType(weight.shape, dtypes.pop() if len(dtypes) == 1 else weight.dtype)


def buffers(graph: Graph, constants: set[Node]) -> list[Buffer]:
    """The intermediate values that need storage, each with the steps between which it is live.

    A value with one elementwise user is fused into that user, tile by tile, and needs none. But one that
    is read much later, as by the backward pass, is saved: the compiler does not compute it again.
    """
    matmuls = [step for step, node in enumerate(graph.nodes) if node.op in ops.MATRIX]
    stages = dict(
        zip(graph.nodes, itertools.accumulate(x.op in ops.MATRIX for x in graph.nodes), strict=True)
    )
    outputs = set(graph.outputs)
    constant = set(constants)
    reads: dict[Node, set[Node]] = {}  # For a value without storage, the stored ones behind it.
    first: dict[Node, int] = {}
    last: dict[Node, int] = {}

    def is_fused(node: Node) -> bool:
        users = graph.users[node]
        return (
            node not in outputs
            and users[0] is users[-1]
            and users[0].op in ops.ELEMENTWISE
            and stages[users[0]] - stages[node] <= _NEAR_MATMULS
            and node.op != "scatter"  # DMA scatters, in HBM.
            and not ops.is_runtime_op(node)  # Those read and write HBM too.
        )

    for step, node in enumerate(graph.nodes):
        behind: set[Node] = set()
        for x in node.operands:
            if x not in constant:
                behind.update(reads.get(x, (x,)))
        if not behind and (node.op in ops.ELEMENTWISE or node.op in _VIEWS):
            constant.add(node)
        elif _is_view(node) or (len(behind) <= 4 and is_fused(node)) or _is_generated(node, constant):
            reads[node] = behind
        else:
            first[node] = last[node] = step
        for x in behind:
            if x in first:
                last[x] = step
    # An output is written straight into the caller's tensor.
    written = set().union(
        *(reads.get(x, (x,)) for x in outputs if x.op in ("reshape", "result") or x in first)
    )
    sizes = {node: sum(type.nbytes for type in node.result_types) for node in first if node not in written}

    def freed(node: Node) -> int:
        """A projection's wide result, such as logits, keeps its place until the next matmul."""
        made, at = node.operands[0] if node.op == "convert" else node, bisect_left(matmuls, last[node])
        is_wide = made.op == "dot_general" and made.rank > 1 and made.shape[-1] >= _WIDE_ROW
        return matmuls[at] if is_wide and is_projection(made) and at < len(matmuls) else last[node]

    return [Buffer(node, nbytes, first[node], freed(node)) for node, nbytes in sizes.items()]


def weight_nodes(program: Program) -> set[Node]:
    return {program.graph.inputs[i] for i in program.indices(Role.WEIGHT)}


def live_bytes(graph: Graph, live: list[Buffer]) -> list[int]:
    """The bytes that are live at each of the graph's steps."""
    changes = [0] * (len(graph.nodes) + 1)
    for buffer in live:
        changes[buffer.first] += buffer.nbytes
        changes[buffer.last + 1] -= buffer.nbytes
    return list(itertools.accumulate(changes))


def plan(program: Program, live: list[Buffer], sbuf_bytes: int, code_bytes: int) -> MemoryPlan:
    graph = program.graph
    curve = live_bytes(graph, live)
    peak = curve.index(max(curve))
    at_peak = sorted((b for b in live if b.first <= peak <= b.last), key=lambda b: -b.nbytes)

    def parameter_bytes(*roles: Role) -> int:
        return sum(program.parameters[i].type.nbytes for i in program.indices(*roles))

    literals = sum(node.type.nbytes for node in graph.nodes if node.op == "constant")
    outputs = sum(node.type.nbytes for i, node in enumerate(graph.outputs) if i not in program.aliases)
    return MemoryPlan(
        code=code_bytes,
        constants=literals + sum(stored_type(weight, graph).nbytes for weight in weight_nodes(program)),
        io=parameter_bytes(Role.INPUT) + outputs,
        resident=parameter_bytes(Role.SEPARATED, Role.STATE),
        scratchpad=max(curve[peak] - sbuf_bytes, 0),
        largest=tuple(
            LiveTensor(b.nbytes, str(b.node.result_types[0]), b.node.source)
            for b in at_peak[:_LARGEST_LISTED]
        ),
    )
