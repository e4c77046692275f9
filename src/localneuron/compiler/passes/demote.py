"""Demote int64 to int32 and fp64 to fp32, but for `--native-int64`. Inputs and outputs keep theirs."""

from typing import Any

import numpy as np

from localneuron import differences
from localneuron.compiler.flags import Options
from localneuron.compiler.passes import hazards
from localneuron.compiler.passes.hazards import HAZARD, Hazard
from localneuron.compiler.program import Program
from localneuron.errors import Source
from localneuron.graph import forms, ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.printer import MARK_PREFIX
from localneuron.graph.rewrite import attribute_to, rebuild
from localneuron.graph.types import NUMPY_TYPES, TensorType, finite_range, is_integer

differences.Matched(
    "Indexing an int64 tensor gives the right values. A report from 2024 of garbled ones is closed, and the "
    "manual lists no such issue.",
    "inferred",
)
differences.Matched(
    "Inside a graph, fp64 is fp32, and int64 is int32 unless `--native-int64=enabled`.", "manual"
)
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


def _constant(node: Node, dtype: str, is_unconfirmed: bool) -> Node:
    values = node.attrs["value"].array
    with np.errstate(over="ignore"):
        narrowed = values.astype(NUMPY_TYPES[dtype])
    if is_integer(dtype):
        # The type's own limits stand for "no limit", as in a maximum's start value.
        (low, high), (new_low, new_high) = finite_range(node.dtype), finite_range(dtype)
        limits = (values == low) | (values == high)
        if np.any((narrowed != values) & ~limits):
            if is_unconfirmed:
                hazards.report(Hazard.PERHAPS_TRUNCATED, node.source)
            else:
                warn_of_truncation("An int64 constant", node.source)
        narrowed = np.where(limits, np.clip(values, new_low, new_high).astype(narrowed.dtype), narrowed)
    return ops.literal(narrowed)


class _Demotion:
    def __init__(self, options: Options) -> None:
        self._types = {"f64": "f32"} if options.keeps_int64 else DEMOTED
        self._is_unconfirmed = options.may_keep_int64
        mark = {HAZARD: Hazard.PERHAPS_TRUNCATED.value} if self._is_unconfirmed else {WAS_64_BIT: True}
        self._marks: dict[str, Any] = {} if options.keeps_int64 else mark

    def _narrow(self, type: TensorType) -> TensorType:
        return TensorType(type.shape, self._types.get(type.dtype, type.dtype))

    def is_wide(self, node: Node) -> bool:
        return any(type.dtype in self._types for type in node.result_types)

    def concerns(self, node: Node) -> bool:
        return node.op in _READS_BITS or node.op == "convert" or bool(node.regions) or self.is_wide(node)

    def narrowed(self, x: Node) -> Node:
        if x.dtype != "i64" or not self._marks:
            return ops.convert(x, self._narrow(x.type).dtype)
        return Node("convert", (x,), self._narrow(x.type), self._marks)

    def build(self, node: Node, operands: list[Node]) -> Node | list[Node]:
        types = tuple(map(self._narrow, node.result_types))
        if node.op == "constant" and self.is_wide(node):
            return _constant(node, types[0].dtype, self._is_unconfirmed)
        if node.op == "convert" and operands[0].dtype == types[0].dtype:
            return operands[0]
        if node.op in _READS_BITS:
            wide = [ops.convert(new, old.dtype) for new, old in zip(operands, node.operands, strict=True)]
            return [ops.convert(x, self._narrow(x.type).dtype) for x in node.clone(wide).results()]
        marks = self._marks if node.op in _CAN_OVERFLOW and node.result_types[0].dtype == "i64" else {}
        regions = tuple(map(self._region, node.regions))
        return node.clone(operands, types if node.is_tuple else types[0], regions, **marks)

    def _region(self, region: Graph) -> Graph:
        inputs = [ops.parameter(self._narrow(parameter.type)) for parameter in region.inputs]
        return Graph(inputs, rebuild(region, inputs, self.build))


def without_64_bits(program: Program, options: Options) -> Program:
    graph, demotion = program.graph, _Demotion(options)
    if not any(map(demotion.is_wide, graph.inputs)) and not forms.has(graph, demotion.is_wide):
        return program
    inputs = [demotion.narrowed(parameter) for parameter in graph.inputs]
    for parameter, narrowed in zip(graph.inputs, inputs, strict=True):
        attribute_to(next((user.source for user in graph.users[parameter]), None), [narrowed])
    results = rebuild(graph, inputs, demotion.build, set(forms.matching(graph, demotion.concerns)))
    outputs = [ops.convert(new, old.dtype) for new, old in zip(results, graph.outputs, strict=True)]
    return program.with_graph(Graph(graph.inputs, outputs))
