"""Demote int64 to int32 and fp64 to fp32, since no engine has 64 bits. Inputs and outputs keep theirs."""

import numpy as np

from localneuron import differences
from localneuron.compiler.flags import Options
from localneuron.compiler.program import Program
from localneuron.errors import Source
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.printer import MARK_PREFIX
from localneuron.graph.rewrite import attribute_to, rebuild
from localneuron.graph.types import NUMPY_TYPES, TensorType, finite_range, is_integer

differences.Matched(
    "Indexing an int64 tensor gives the right values. A report from 2024 of garbled ones is closed, and the "
    "manual lists no such issue.",
    "inferred",
)
differences.Matched("Inside a graph, int64 is int32 and fp64 is fp32.", "manual")
_TRUNCATED = differences.WrongResult(
    "An int64 value that does not fit in 32 bits loses its high bits.",
    "manual",
    fix="Keep integers within the range of int32, or do this arithmetic on the CPU.",
)

DEMOTED = {"i64": "i32", "ui64": "ui32", "f64": "f32"}

# Marks an operator that could leave 32 bits, so that the runtime can warn when it does.
WAS_64_BIT = f"{MARK_PREFIX}was_64_bit"
_CAN_OVERFLOW = frozenset({"add", "convert", "multiply", "reduce", "shift_left", "subtract"})
# The shapes of these depend on the width of their types.
_READS_BITS = frozenset({"bitcast_convert", "rng_bit_generator"})


def warn_of_truncation(what: str, source: Source | None) -> None:
    _TRUNCATED.report(
        f"{what} does not fit in 32 bits, and is truncated",
        cause="the device treats int64 as int32, and drops the high bits",
        source=source,
    )


def _narrow(type: TensorType) -> TensorType:
    return TensorType(type.shape, DEMOTED.get(type.dtype, type.dtype))


def _constant(node: Node) -> Node:
    values, dtype = node.attrs["value"].array, DEMOTED[node.dtype]
    with np.errstate(over="ignore"):
        narrowed = values.astype(NUMPY_TYPES[dtype])
    if is_integer(dtype):
        # The type's own limits stand for "no limit", as in a maximum's start value.
        (low, high), (new_low, new_high) = finite_range(node.dtype), finite_range(dtype)
        limits = (values == low) | (values == high)
        if np.any((narrowed != values) & ~limits):
            warn_of_truncation("An int64 constant", node.source)
        narrowed = np.where(limits, np.clip(values, new_low, new_high).astype(narrowed.dtype), narrowed)
    return ops.literal(narrowed)


def _is_wide(node: Node) -> bool:
    return any(type.dtype in DEMOTED for type in node.result_types)


def _narrowed(x: Node) -> Node:
    if x.dtype != "i64":
        return ops.convert(x, _narrow(x.type).dtype)
    return Node("convert", (x,), _narrow(x.type), {WAS_64_BIT: True})


def _demote(node: Node, operands: list[Node]) -> Node | list[Node]:
    types = tuple(map(_narrow, node.result_types))
    if node.op == "constant" and _is_wide(node):
        return _constant(node)
    if node.op == "convert" and operands[0].dtype == types[0].dtype:
        return operands[0]
    if node.op in _READS_BITS:
        wide = [ops.convert(new, old.dtype) for new, old in zip(operands, node.operands, strict=True)]
        return [ops.convert(x, _narrow(x.type).dtype) for x in node.clone(wide).results()]
    marks = {WAS_64_BIT: True} if node.op in _CAN_OVERFLOW and node.result_types[0].dtype == "i64" else {}
    regions = tuple(map(_demoted_region, node.regions))
    return node.clone(operands, types if node.is_tuple else types[0], regions, **marks)


def _demoted_region(region: Graph) -> Graph:
    inputs = [ops.parameter(_narrow(parameter.type)) for parameter in region.inputs]
    return Graph(inputs, rebuild(region, inputs, _demote))


def demote(program: Program, options: Options) -> Program:
    graph = program.graph
    if not any(map(_is_wide, (*graph.inputs, *graph.walk()))):
        return program
    inputs = [_narrowed(parameter) for parameter in graph.inputs]
    for parameter, narrowed in zip(graph.inputs, inputs, strict=True):
        attribute_to(next((user.source for user in graph.users[parameter]), None), [narrowed])
    results = rebuild(graph, inputs, _demote)
    outputs = [ops.convert(new, old.dtype) for new, old in zip(results, graph.outputs, strict=True)]
    return program.with_graph(Graph(graph.inputs, outputs))
