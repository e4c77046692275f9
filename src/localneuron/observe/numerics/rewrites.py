"""Graph rewrites for numerics studies: change dtypes, undo `--auto-cast`, and replay collectives."""

import functools
from collections.abc import Container, Mapping

from localneuron.compiler.flags import Options
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild, rewrite
from localneuron.graph.types import TensorType, is_float
from localneuron.targets.formats import CAST_FORMATS, Format

_KEEP_THEIR_TYPES = frozenset({"bitcast_convert", "constant", "custom_call", "rng_bit_generator"})


def retyped(graph: Graph, dtypes: Mapping[str, str], kept: Container[Node] = ()) -> Graph:
    """Rewrite a graph to compute in other dtypes. Its parameters and the nodes in `kept` keep theirs."""

    def new_type(type: TensorType) -> TensorType:
        return type._replace(dtype=dtypes.get(type.dtype, type.dtype))

    def mapped(x: Node) -> Node:
        return ops.convert(x, new_type(x.type).dtype)

    def region(old: Graph) -> Graph:
        inputs = [ops.parameter(new_type(x.type)) for x in old.inputs]
        return Graph(inputs, rebuild(old, inputs, build))

    def build(node: Node, operands: list[Node]) -> Node | list[Node]:
        if node in kept or node.op in _KEEP_THEIR_TYPES:
            before = [ops.convert(new, old.dtype) for new, old in zip(operands, node.operands, strict=True)]
            return list(map(mapped, node.clone(before).results()))
        types = tuple(map(new_type, node.result_types))
        if node.op == "convert":
            return ops.convert(operands[0], types[0].dtype)
        return node.clone(operands, types if node.is_tuple else types[0], tuple(map(region, node.regions)))

    return Graph(graph.inputs, rebuild(graph, list(map(mapped, graph.inputs)), build))


def _before_cast(x: Node, format: Format) -> Node:
    if x.op == "reduce_precision" and format.storage == "f32":
        return x.operands[0]
    if x.op != "convert" or (x.operands[0].dtype, x.dtype) != ("f32", format.storage):
        return x
    wide = x.operands[0]
    return wide.operands[2] if format.overflows_to_nan and wide.op == "select" else wide


def without_casts(graph: Graph, options: Options) -> Graph:
    """Undo `--auto-cast` in a compiled graph. The program's own narrow types stay."""
    if options.auto_cast == "none":
        return graph
    format = CAST_FORMATS[options.auto_cast_type]
    everywhere = options.auto_cast_type if options.auto_cast == "all" else options.relayout_type

    def rule(node: Node) -> Node | None:
        if node.op in ops.MATRIX and node.dtype == "f32":
            return node.clone([ops.convert(_before_cast(x, format), "f32") for x in node.operands])
        if everywhere and node.op in ("convert", "reduce_precision") and node.dtype == "f32":
            narrow = node.operands[0] if node.op == "convert" else node
            wide = _before_cast(narrow, CAST_FORMATS[everywhere])
            return None if wide is narrow else wide
        return None

    return rewrite(graph, rule)


def _own_share(node: Node, x: Node, like: Node) -> Node:
    """Approximate the collective's result, as if every rank had contributed `x`."""
    flat = ops.reshape(x, (-1,))
    if like.size > x.size:
        flat = ops.concatenate([flat] * (like.size // x.size), 0)
    elif like.size < x.size:
        flat = ops.reduce("add", ops.reshape(flat, (-1, like.size)), [0])
    elif node.attrs.get("combiner") == "add" and (groups := node.attrs.get("replica_groups")):
        flat *= len(groups[0])
    return ops.reshape(flat, like.shape)


def _replayed(node: Node, x: Node, recorded: Node) -> Node:
    """Use a collective's recorded result, except where it overflowed or underflowed on the device."""
    if not is_float(x.dtype) or not x.size:
        return recorded
    trusted = [ops.unary("is_finite", recorded)]
    trusted += [ops.ne(recorded, 0)] if node.op == "all_reduce" else []
    return ops.select(functools.reduce(Node.__and__, trusted), recorded, _own_share(node, x, recorded))


def with_recorded_collectives(graph: Graph) -> tuple[Graph, list[Node]]:
    """Replace each collective's result with a new parameter. Return the graph and those parameters."""
    recorded: list[Node] = []

    def build(node: Node, operands: list[Node]) -> Node | list[Node]:
        if node.op not in ops.COLLECTIVES:
            return node.clone(operands)
        own = list(map(ops.parameter, node.result_types))
        recorded.extend(own)
        return [_replayed(node, x, result) for x, result in zip(operands, own, strict=True)]

    # With parameters of its own, it keeps none of the user's tensors alive.
    inputs = [ops.parameter(node.type) for node in graph.inputs]
    outputs = rebuild(graph, inputs, build)
    return Graph([*inputs, *recorded], outputs), recorded
