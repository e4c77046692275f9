"""Run-time checks for what the device would report or get wrong, and XLA would silently accept.

Each check is one boolean, computed with the graph. They come back together, as one extra output.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from localneuron import differences
from localneuron.compiler.passes.demote import WAS_64_BIT
from localneuron.compiler.passes.hazards import HAZARD, Hazard
from localneuron.errors import Source
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.types import finite_range, is_float, itemsize


class Finding(Enum):
    """The kinds of problem that a check can detect."""

    OUT_OF_BOUNDS = auto()
    DROPPED_WRITE = auto()
    TRUNCATED = auto()
    INFINITY_IN_MATMUL = auto()
    OUTPUT_NOT_FINITE = auto()


class Check(NamedTuple):
    """One kind of problem, at the source line of the operator that is checked."""

    finding: Finding | Hazard
    source: Source | None


class Checked(NamedTuple):
    """A graph with the checks that were added to it."""

    graph: Graph  # If there are checks, its last output holds a flag for each.
    checks: list[Check]
    infinities_become_nan: bool = False  # On the chip's tensor engine, which kernels use.


_LARGEST_BF16 = finite_range("bf16")[1]
_KEEPS_INFINITY = ops.MOVEMENT | frozenset(
    "abs add convert divide maximum minimum multiply negate reduce reduce_precision select subtract".split()
)


_INFINITY_IN_MATMUL = differences.DeviceFault(
    "An infinity in a matmul's input can turn the whole result into NaN on Trn1 and Inf2. Here it gives IEEE "
    "results. It is seen if it comes from a constant or shows in a traced model's output.",
    "manual",
    fix="Compile with --enable-saturate-infinity, or use a large finite value.",
)


def report_infinity(source: Source | None) -> None:
    _INFINITY_IN_MATMUL.report(
        "An infinity reaches a matrix multiplication",
        cause="on Trn1 and Inf2 this can turn the whole result into NaN. A cast may have made the infinity",
        source=source,
    )


def _anywhere(condition: Node) -> Node:
    return ops.reduce("or", condition, range(condition.rank))


def _out_of_bounds(node: Node) -> Node | None:
    indices, vector_dim, last = ops.index_bounds(node)
    if not last or not indices.size:
        return None
    limits = ops.literal(np.array(last, np.uint32))
    if vector_dim < indices.rank:
        limits = ops.broadcast_in_dim(limits, indices.shape, [vector_dim])
    # As unsigned numbers, negative indices are out of range too.
    return _anywhere(ops.convert(ops.convert(indices, "i32"), "ui32") > limits)


def _truncated(node: Node) -> Node | None:
    """Return whether a value that was demoted from 64 bits has overflowed, or None if it cannot."""
    x = node.operands[0]
    if node.op == "convert":
        if is_float(x.dtype):
            # An infinity fits no integer type, so there 64 bits would be no better.
            size = ops.absolute(ops.convert(x, "f32"))
            return _anywhere((size > 2.0**31) & (size < math.inf))
        if itemsize(x.dtype) < 4:
            return None
        exact = ops.convert(x, "i64")
    elif node.regions or node.attrs.get("combiner") in ("maximum", "minimum", "and", "or"):
        return None
    else:
        exact = node.clone([ops.convert(x, "i64") for x in node.operands], node.type._replace(dtype="i64"))
    return _anywhere(ops.ne(exact, ops.convert(node, "i64")))


def _is_infinite(x: Node) -> Node:
    return _anywhere(ops.eq(ops.absolute(ops.convert(x, "f32")), math.inf))


_EXACT_IN_FP32 = 2**24


def _is_mask_value(x: Node) -> Node:
    """A finite mask is safe: the fault is a maximum's start value, which only minus infinity is below."""
    return ops.eq(ops.convert(x, "f32"), -math.inf)


def _has_masked_row(largest: Node, products: set[Node]) -> Node | None:
    """Return whether a softmax has a row that is masked in full.

    This reads the mask where it can, since a second use of the scores would keep attention from being tiled.
    """
    x = largest.operands[0]
    while x.op == "convert":
        x = x.operands[0]
    masked = None
    if x.op == "add" and (masks := [each for each in x.operands if each not in products]) and x in products:
        masked = _is_mask_value(masks[0])
    elif x.op == "select" and x in products and x.operands[0] not in products:
        choice, first, second = x.operands
        if first not in products:
            masked = choice & _is_mask_value(first)
        elif second not in products:
            masked = ~choice & _is_mask_value(second)
    elif x not in products:
        return _anywhere(_is_mask_value(largest))
    return None if masked is None else _anywhere(ops.reduce("and", masked, largest.attrs["dimensions"]))


def _scores(graph: Graph) -> set[Node]:
    """The results of matmuls, and what is computed from them with no reduction between."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.op in ops.MATRIX or (node.op != "reduce" and not found.isdisjoint(node.operands)):
            found.add(node)
    return found


def _occurs(hazard: Hazard, node: Node, scores: Callable[[], set[Node]]) -> Node | None:
    """Return whether the values of a marked node are among those that the release treats differently."""
    x = node.operands[0]
    match hazard:
        case Hazard.SATURATED:
            return _anywhere(node)
        case Hazard.PERHAPS_TRUNCATED:
            return _truncated(node)
        case Hazard.WOULD_SATURATE:
            return _anywhere(ops.ne(ops.convert(node, x.dtype), x))
        case Hazard.ROUNDED | Hazard.WOULD_ROUND | Hazard.LARGE_QUOTIENT:
            size = ops.absolute(ops.convert(node if hazard is Hazard.WOULD_ROUND else x, "f32"))
            return _anywhere(size > _EXACT_IN_FP32)
        case Hazard.BOOLEAN_SUM:
            return _anywhere(x & node.operands[1])
        case Hazard.MASKED_ROW:
            return _has_masked_row(node, scores())
        case Hazard.INFINITE_SUM:
            return _is_infinite(node)


def _reached_by_infinite_constants(graph: Graph) -> set[Node]:
    reached = set()
    for node in graph.nodes:
        is_number = node.op == "constant" and is_float(node.dtype)
        if is_number and np.any(np.abs(node.attrs["value"].array.astype(np.float32)) > _LARGEST_BF16):
            reached.add(node)
        # A reduction's start value is no element of its result.
        elements = node.operands[:1] if node.op == "reduce" else node.operands
        if node.op in _KEEPS_INFINITY and not reached.isdisjoint(elements):
            reached.add(node)
    return reached


def _conditions(
    graph: Graph, watch_infinities: bool, repeatable: bool, stray_writes: Finding | None
) -> Iterator[tuple[Check, Node | None]]:
    suspects = _reached_by_infinite_constants(graph) if watch_infinities else set()
    matrices = [node for node in graph.nodes if node.op in ops.MATRIX] if watch_infinities else []
    scores = functools.cache(functools.partial(_scores, graph))
    for node in graph.nodes:
        if HAZARD in node.attrs:
            hazard = Hazard(node.attrs[HAZARD])
            yield Check(hazard, node.source), _occurs(hazard, node, scores)
        if node.op in ("gather", "scatter"):
            if finding := (Finding.OUT_OF_BOUNDS if node.op == "gather" else stray_writes):
                yield Check(finding, node.source), _out_of_bounds(node)
        elif WAS_64_BIT in node.attrs:
            yield Check(Finding.TRUNCATED, node.source), _truncated(node)
    for node in matrices:
        for x in filter(suspects.__contains__, node.operands):
            yield Check(Finding.INFINITY_IN_MATMUL, node.source), _is_infinite(x)
    # Looking at every matmul's inputs would cost several percent. An infinity there nearly always shows in
    # an output, and only then is `infinity_search` run.
    outputs = [ops.convert(x, "f32") for x in graph.outputs if matrices and is_float(x.dtype)]
    if outputs and repeatable:
        sums = (ops.reduce("add", x, range(x.rank)) for x in outputs)
        yield (
            Check(Finding.OUTPUT_NOT_FINITE, None),
            ~ops.unary("is_finite", functools.reduce(operator.add, sums)),
        )


def _with_flags(graph: Graph, outputs: tuple[Node, ...], found: list[tuple[Check, Node]]) -> Checked:
    flags = [ops.stack([condition for _, condition in found], 0)] if found else []
    return Checked(Graph(graph.inputs, [*outputs, *flags]), [check for check, _ in found])


def with_checks(
    graph: Graph,
    watch_infinities: bool,
    repeatable: bool = True,
    stray_writes: Finding | None = Finding.OUT_OF_BOUNDS,
) -> Checked:
    """Add the run-time checks to `graph`.

    `repeatable` says that the inputs outlive an execution, so that they can be searched afterwards.
    `stray_writes` is the finding for a scatter index that is out of range.
    """
    conditions = _conditions(graph, watch_infinities, repeatable, stray_writes)
    found = [(check, flag) for check, flag in conditions if flag is not None]
    return _with_flags(graph, graph.outputs, found)._replace(infinities_become_nan=watch_infinities)


def bounds_search(graph: Graph) -> Checked:
    """Return a graph that computes only whether each gather and scatter is out of range."""
    accesses = (node for node in graph.nodes if node.op in ("gather", "scatter"))
    flags = ((Check(Finding.OUT_OF_BOUNDS, node.source), _out_of_bounds(node)) for node in accesses)
    return _with_flags(graph, (), [(check, flag) for check, flag in flags if flag is not None])


def infinity_search(graph: Graph) -> Checked:
    """Return a graph that computes only whether each matmul reads an infinity."""
    found = [
        (Check(Finding.INFINITY_IN_MATMUL, node.source), _is_infinite(x))
        for node in graph.nodes
        if node.op in ops.MATRIX
        for x in node.operands
        if is_float(x.dtype)
    ]
    return _with_flags(graph, (), found)
