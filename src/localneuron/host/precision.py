"""Choose the types that the host computes in. The values stay the device's: a narrow float widens exactly."""

import math
from functools import partial

from localneuron import differences
from localneuron.graph import collectives, ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rewrite
from localneuron.graph.types import is_narrow_float, itemsize

differences.Matched(
    "One PyTorch operator on bf16 or fp16 tensors computes in fp32 and rounds once.", "inferred"
)
differences.Matched("Subnormal fp32 numbers count as zero.", "inferred")

_MOST_ROWS_ON_NARROW_WEIGHTS = 8
_FEWEST_ROUNDED_AS_BITS = 2**16


def _in_fp32(node: Node) -> Node:
    wide = node.clone([ops.convert(x, "f32") for x in node.operands], node.type._replace(dtype="f32"))
    return ops.convert(wide, node.dtype)


def _in_bf16(dot: Node) -> Node:
    return ops.convert(dot.clone(dot.operands, dot.type._replace(dtype="f32")), dot.dtype)


def _has_bf16_kernel(dot: Node) -> bool:
    """Whether XLA can run this in bf16. It cannot for some transposed left operands."""
    dims, rank = dot.attrs["dot_dimension_numbers"], dot.operands[0].rank
    is_plain = not dims.batch(0) and not any(1 in x.shape for x in dot.operands)
    return (is_plain or dims.contracting(0) == (rank - 1,)) and all(x.dtype == "bf16" for x in dot.operands)


def is_narrow_matmul(node: Node) -> bool:
    return node.op == "dot_general" and node.operands[0].dtype == "bf16"


def without_narrow_matmuls(graph: Graph) -> Graph:
    return rewrite(graph, lambda node: _in_fp32(node) if is_narrow_matmul(node) else None)


def _mostly_reads_weights(dot: Node) -> bool:
    """Whether widening the bf16 weight would cost more than the matmul itself, as in decode."""
    x, y = dot.operands
    rows = math.prod(x.shape[d] for d in dot.attrs["dot_dimension_numbers"].free(0, x.rank))
    return y.op == "parameter" and rows <= _MOST_ROWS_ON_NARROW_WEIGHTS


def bits_type(dtype: str) -> str:
    """Return the type in which to update a tensor in place.

    XLA widens a whole tensor of narrow floats to write to a part of it, but writes integers in place.
    """
    return f"ui{8 * itemsize(dtype)}" if is_narrow_float(dtype) else dtype


def as_type(x: Node, dtype: str) -> Node:
    x = x.operands[0] if x.op == "bitcast_convert" and x.operands[0].shape == x.shape else x
    return x if x.dtype == dtype else ops.bitcast(x, dtype)


def _is_large_rounding(node: Node) -> bool:
    is_rounding = node.op == "convert" and (node.operands[0].dtype, node.dtype) == ("f32", "bf16")
    return is_rounding and node.size >= _FEWEST_ROUNDED_AS_BITS


def _rounded_as_bits(node: Node) -> Node:
    bits, high_half = ops.bitcast(x := node.operands[0], "ui32"), partial(ops.binary, "shift_right_logical")
    nearest = ops.select(ops.ne(x, x), bits | 2**22, bits + 0x7FFF + (high_half(bits, 16) & 1))
    return ops.bitcast(ops.convert(high_half(nearest, 16), "ui16"), "bf16")


def with_fast_roundings(graph: Graph) -> Graph:
    """Round large tensors to bf16 with integer arithmetic, three times as fast as XLA's convert."""
    if not any(map(_is_large_rounding, graph.walk())):
        return graph
    return rewrite(graph, lambda node: _rounded_as_bits(node) if _is_large_rounding(node) else None)


def _written_as_bits(node: Node) -> Node:
    bits, (x, indices, updates) = bits_type(node.dtype), node.operands
    written = node.clone([as_type(x, bits), indices, as_type(updates, bits)], node.type._replace(dtype=bits))
    return ops.bitcast(written, node.dtype)


def _reduced_wide(node: Node) -> list[Node] | None:
    """Run a reducing collective in a type that every transport can add, so that it rounds only once."""
    dtype = node.result_types[0].dtype
    wide = "f32" if is_narrow_float(dtype) else "i64" if dtype in ("i1", "i16", "ui16", "ui32") else dtype
    if wide == dtype:
        return None
    results = collectives.in_types(node, wide, [ops.convert(x, wide) for x in node.operands]).results()
    return [ops.convert(x, dtype) for x in results]


def widen(graph: Graph, native_bf16: bool) -> Graph:
    """Multiply and accumulate in fp32, as the device does, by the fastest route that the host has."""

    def rule(node: Node) -> Node | list[Node] | None:
        if node.op in ops.MATRIX:
            is_bf16 = node.op == "dot_general" and _has_bf16_kernel(node)
            if is_bf16 and (native_bf16 or _mostly_reads_weights(node)):
                return _in_bf16(node)
            return _in_fp32(node) if any(is_narrow_float(x.dtype) for x in node.operands) else None
        if node.op == "bitcast_convert" and node.shape == node.operands[0].shape:
            return as_type(node.operands[0], node.dtype)
        if node.op == "scatter" and node.attrs.get("combiner") == "replace" and is_narrow_float(node.dtype):
            return _written_as_bits(node)
        if node.op in ops.COLLECTIVES and "combiner" in node.attrs:
            return _reduced_wide(node)
        accumulates = node.op in ("reduce", "reduce_window") and "combiner" in node.attrs
        if (accumulates or node.op == "erf") and is_narrow_float(node.dtype):
            return _in_fp32(node)
        return None

    return rewrite(graph, rule)
