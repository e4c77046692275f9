"""Rewrite a graph to compute in other number formats."""

from collections.abc import Container, Mapping

from localneuron.compiler.flags import Options
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild, rewrite
from localneuron.graph.types import TensorType
from localneuron.targets.formats import CAST_FORMATS, Format

_KEEP_THEIR_TYPES = frozenset({"bitcast_convert", "constant", "custom_call", "rng_bit_generator"})


def retyped(graph: Graph, dtypes: Mapping[str, str], kept: Container[Node] = ()) -> Graph:
    """The same computation with other element types. Its parameters, and the nodes in `kept`, keep theirs."""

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
    """A compiled graph as it was before `--auto-cast`. The program's own narrow types stay."""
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
