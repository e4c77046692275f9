"""Choose the types that the host computes in. The values stay the device's: a narrow float widens exactly."""

from localneuron.graph import collectives, ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rewrite
from localneuron.graph.types import is_narrow_float


def _in_fp32(node: Node) -> Node:
    wide = node.clone([ops.convert(x, "f32") for x in node.operands], node.type._replace(dtype="f32"))
    return ops.convert(wide, node.dtype)


def _in_bf16(dot: Node) -> Node:
    x, y = dot.operands
    dims = dot.attrs["dot_dimension_numbers"]
    rows = dims.free(0, x.rank)
    # A single row misses XLA's bf16 kernel, so it is padded to two.
    if len(rows) != 1 or x.shape[rows[0]] != 1:
        return ops.convert(ops.dot_general(x, y, dims, "f32"), dot.dtype)
    padded = ops.pad(x, 0, [0] * x.rank, [int(d == rows[0]) for d in range(x.rank)])
    result = ops.slice_dim(ops.dot_general(padded, y, dims, "f32"), len(dims.batch(0)), 0, 1)
    return ops.convert(result, dot.dtype)


def _reduced_wide(node: Node) -> list[Node] | None:
    """In a type that every transport can add. A sum of narrow floats is so rounded only once."""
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
            if native_bf16 and node.op == "dot_general" and all(x.dtype == "bf16" for x in node.operands):
                return _in_bf16(node)
            return _in_fp32(node) if any(is_narrow_float(x.dtype) for x in node.operands) else None
        if node.op in ops.COLLECTIVES and "combiner" in node.attrs:
            return _reduced_wide(node)
        accumulates = node.op in ("reduce", "reduce_window") and "combiner" in node.attrs
        if (accumulates or node.op == "erf") and is_narrow_float(node.dtype):
            return _in_fp32(node)
        return None

    return rewrite(graph, rule)
