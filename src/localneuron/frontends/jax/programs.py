"""Turn the module that JAX lowered into the program that each core runs."""

from typing import Any, NamedTuple

import numpy as np

from localneuron.compiler.program import Program
from localneuron.frontends.jax import private
from localneuron.graph import foreign, hlo, ops, reader
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import apply, rebuild, rewrite, trip_count
from localneuron.graph.types import TensorType

RANK = TensorType((), "ui32")
_IDENTITIES = ("partition_id", "replica_id")
_CHANNEL_ATTRIBUTES = ("channel_handle", "use_global_device_ids")


class Lowered(NamedTuple):
    program: Program  # If `takes_rank`, its last parameter is the core's place among the devices.
    takes_rank: bool
    donated: list[int]
    partitioned: private.Partitioned | None
    functions: list[str]

    @property
    def is_trivial(self) -> bool:
        return not self.takes_rank and not any(map(ops.is_runtime_op, self.program.graph.nodes))


def lower(request: private.Request) -> Lowered:
    functions = {
        op.attributes["sym_name"].value: op for op in request.module.body if op.OPERATION_NAME == "func.func"
    }
    partitioned = private.partition(request) if len(request.devices) > 1 else None
    graph = hlo.read_trusted(partitioned.hlo) if partitioned else reader.read(request.module)
    for node in graph.nodes:  # JAX may give a constant the line that called the whole function.
        if node.op == "constant" and (users := graph.users.get(node)) and (used_at := users[0].source):
            node.source = (node.source or used_at)._replace(file=used_at.file, line=used_at.line)
    graph = _unrolled(foreign.normalise(graph))
    graph, takes_rank = _for_any_core(graph, len(request.devices))
    donated = _donated(functions["main"])
    return Lowered(
        Program.of(graph, _aliases(graph, donated)), takes_rank, donated, partitioned, [*functions]
    )


def _donated(main: Any) -> list[int]:
    given = main.attributes.get("arg_attrs", ())
    return [i for i, each in enumerate(given) if "tf.aliasing_output" in each or "jax.buffer_donor" in each]


def _aliases(graph: Graph, donated: list[int]) -> dict[int, int]:
    """Alias each donated input to the first output of the same type."""
    free: dict[TensorType, list[int]] = {}
    for position in reversed(donated):
        free.setdefault(graph.inputs[position].type, []).append(position)
    return {i: free[x.type].pop() for i, x in enumerate(graph.outputs) if free.get(x.type)}


def _unrolled(graph: Graph) -> Graph:
    """Unroll the loops that hold a collective or a kernel. The device's compiler unrolls every loop."""

    def rule(node: Node) -> list[Node] | None:
        body_nodes = node.regions[1].walk() if node.op == "while" else ()
        if not any(ops.is_runtime_op(inner) or inner.op in _IDENTITIES for inner in body_nodes):
            return None
        if (count := trip_count(node)) is None:
            return None
        body = node.regions[1]
        state, captured = list(node.operands[: len(body.outputs)]), node.operands[len(body.outputs) :]
        for _ in range(count):
            state = apply(body, [*state, *captured])
        return state

    return rewrite(graph, rule)


def _for_any_core(graph: Graph, count: int) -> tuple[Graph, bool]:
    """Make the rank a last parameter, so that one NEFF serves every core. Also say whether it is used."""
    rank = ops.parameter(RANK)

    def rule(node: Node) -> Node | None:
        if node.op == "partition_id" and count > 1:
            return rank
        if node.op in _IDENTITIES:
            return ops.full((), 0, RANK.dtype)
        return _plain_collective(node, count) if node.op in ops.COLLECTIVES else None

    graph = rewrite(graph, rule, deep=False)
    takes_rank = rank in graph.outputs or any(rank in node.operands for node in graph.nodes)
    if not takes_rank:
        return graph, False
    return _with_local_reads_clamped(Graph([*graph.inputs, rank], graph.outputs), rank), True


def _with_local_reads_clamped(graph: Graph, rank: Node) -> Graph:
    """Clamp the gathers from sharded arrays, where each core reads out of range and masks the result."""
    varying = graph.dependents([rank])

    def build(node: Node, operands: list[Node]) -> Node:
        if node.op != "gather" or node.operands[1] not in varying:
            return node.clone(operands)
        (x, indices), numbers = operands, node.attrs["dimension_numbers"]
        last = [x.shape[d] - node.attrs["slice_sizes"][d] for d in numbers.start_index_map]
        limits, dims = ops.literal(np.array(last, np.int32)), [numbers.index_vector_dim]
        if numbers.index_vector_dim == indices.rank:
            limits, dims = ops.reshape(limits, ()), []
        limits = ops.broadcast_in_dim(limits, indices.shape, dims)
        return node.clone([x, ops.clamp(ops.convert(indices, "i32"), 0, limits)])

    return Graph(graph.inputs, rebuild(graph, graph.inputs, build))


def _plain_collective(node: Node, count: int) -> Node:
    """Copy a collective with its groups given as ranks, and without XLA's channels."""
    attrs = {name: value for name, value in node.attrs.items() if name not in _CHANNEL_ATTRIBUTES}
    groups = attrs.get("replica_groups")
    counts_replicas = node.op in ("all_gather", "all_reduce", "reduce_scatter")
    if groups == () or (counts_replicas and "use_global_device_ids" not in node.attrs):
        attrs["replica_groups"] = (tuple(range(count)),)
    return Node(node.op, node.operands, node.type, attrs, node.regions, node.source)
