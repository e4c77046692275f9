"""A first estimate of how long each engine is busy, from shapes and published rates. It is not fitted."""

import math
from collections import Counter
from dataclasses import dataclass

from localneuron.compiler import memory
from localneuron.compiler.program import Program, Role
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.loops import trip_count
from localneuron.graph.types import itemsize
from localneuron.hardware.chips import PARTITIONS, Engines

INSTRUCTION_BYTES = 64
_MOVING_TILE = 512  # Columns streamed through the tensor engine by one instruction.
_VECTOR_TILE = 2048  # Elements of each partition that one vector or scalar instruction covers.
_STATIONARY_LOAD_CYCLES = 64
_INSTRUCTION_CYCLES = 100
_FP32_SLOWDOWN = 4


@dataclass(frozen=True)
class Schedule:
    """Predicted seconds for which each engine is busy in one execution."""

    tensor: float
    vector: float
    scalar: float
    dma: float
    flops: int
    instructions: int

    @property
    def seconds(self) -> float:
        """The engines run side by side, so the busiest one bounds the execution from below."""
        return max(self.tensor, self.vector, self.scalar, self.dma)


def _as_matmuls(node: Node) -> tuple[int, int, int, int]:
    """(how many, rows, columns, contraction) of the plain matmuls that do the work of `node`."""
    x, y = node.operands
    if node.op == "dot_general":
        dims = node.attrs["dot_dimension_numbers"]
        sizes = (
            (x, dims.batch(0)),
            (x, dims.free(0, x.rank)),
            (y, dims.free(1, y.rank)),
            (x, dims.contracting(0)),
        )
        count, rows, columns, depth = (math.prod(side.shape[d] for d in picked) for side, picked in sizes)
        return count, rows, columns, depth
    groups = node.attrs["feature_group_count"]
    features = max(y.shape[node.attrs["dimension_numbers"].kernel[0]], 1)
    useful_taps = y.size // features // math.prod(node.attrs["lhs_dilation"])
    return groups, node.size // features, features // groups, max(useful_taps, 1)


def _matrix_work(node: Node, engines: Engines) -> Counter[str]:
    count, rows, columns, depth = _as_matmuls(node)

    def tiles(stationary: int) -> int:
        return count * math.ceil(depth / PARTITIONS) * math.ceil(stationary / PARTITIONS)

    # Either side may be the one that stays in the array.
    cycles, instructions = min(
        (
            tiles(held) * max(moving, min(held, _STATIONARY_LOAD_CYCLES)),
            tiles(held) * -(-moving // _MOVING_TILE),
        )
        for held, moving in ((rows, columns), (columns, rows))
    )
    x = node.operands[0]
    if itemsize(x.dtype) == 1:
        cycles //= engines.fp8_speedup
    elif itemsize(x.dtype) == 4 and x.op != "reduce_precision":
        cycles *= _FP32_SLOWDOWN
    return Counter(tensor=cycles, instructions=instructions, flops=2 * count * rows * columns * depth)


def _streaming_work(engine: str, elements: int, passes: int = 1) -> Counter[str]:
    per_partition = math.ceil(elements / PARTITIONS)
    instructions = math.ceil(per_partition / _VECTOR_TILE)
    cycles = per_partition * passes + instructions * _INSTRUCTION_CYCLES
    return Counter({engine: cycles, "instructions": instructions})


def _node_work(node: Node, variable: set[Node], engines: Engines) -> Counter[str]:
    if node.op in ops.MATRIX:
        return _matrix_work(node, engines)
    if node.op == "while":
        body = node.regions[1]
        once = _work(body, set(body.inputs), engines)
        return Counter({name: amount * (trip_count(node) or 0) for name, amount in once.items()})
    if node.op in ("convert", "reduce_precision"):
        return Counter()  # The engines cast on the way in and out.
    if node.op in ops.TRANSCENDENTAL:
        return _streaming_work("scalar", node.size)
    if node.op in ops.ELEMENTWISE:
        streams = sum(x in variable and x.op != "broadcast_in_dim" for x in node.operands)
        return _streaming_work("vector", node.size, max(streams, 1))
    if node.op == "reduce_window":
        return _streaming_work(
            "vector", node.result_types[0].size, math.prod(node.attrs["window_dimensions"])
        )
    if node.op in ("reduce", "select_and_scatter", "top_k"):
        return _streaming_work("vector", node.operands[0].size)
    if node.op == "transpose" and node.attrs["permutation"][-1] != node.rank - 1:
        return Counter(tensor=node.size // PARTITIONS, instructions=math.ceil(node.size / PARTITIONS**2))
    if node.op in ("gather", "scatter"):
        return Counter(dma=(node if node.op == "gather" else node.operands[-1]).result_types[0].nbytes)
    return Counter()


def _work(graph: Graph, variable: set[Node], engines: Engines) -> Counter[str]:
    """Cycles for each engine, and bytes for DMA. What depends on constants alone is folded."""
    total: Counter[str] = Counter()
    for node in graph.nodes:
        if not variable.isdisjoint(node.operands):
            variable.add(node)
            total.update(_node_work(node, variable, engines))
    return total


def estimate(program: Program, live: list[memory.Buffer], engines: Engines, lnc_size: int) -> Schedule:
    graph = program.graph
    weights = memory.weight_nodes(program)
    work = _work(graph, set(graph.inputs) - weights, engines)
    for parameter, node in zip(program.parameters, graph.inputs, strict=True):
        # Of an embedding table, only the gathered rows are read.
        if any(user.op != "gather" for user in graph.users[node]):
            work["dma"] += (
                memory.stored_type(node, graph) if parameter.role is Role.WEIGHT else node.type
            ).nbytes
    work["dma"] += sum(node.type.nbytes for node in graph.outputs)
    work["dma"] += sum(
        2 * buffer.nbytes for buffer in live if buffer.nbytes > engines.sbuf_bytes * lnc_size // 2
    )
    return Schedule(
        tensor=work["tensor"] / engines.tensor_hz / lnc_size,
        vector=work["vector"] / engines.vector_hz / lnc_size,
        scalar=work["scalar"] / engines.scalar_hz / lnc_size,
        dma=work["dma"] / engines.hbm_bytes_per_second / lnc_size,
        flops=work["flops"],
        instructions=work["instructions"],
    )
