"""Put something runnable where the device refuses an operator, so that one run can meet them all."""

from collections.abc import Callable

from localneuron.compiler.operators import Refusal
from localneuron.compiler.passes.legality import refusal_of
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rewrite
from localneuron.graph.types import is_complex, is_float

SORT_ORDER = "backend_config"  # A front end may note a sort's "dimension,descending" in this attribute.


def _sorted(node: Node) -> list[Node]:
    dim, descending = map(int, node.attrs[SORT_ORDER].split(","))
    x = ops.move_dim(node.operands[0], dim, node.operands[0].rank - 1)

    def turned(keys: Node) -> Node:
        return keys if descending else -keys if is_float(keys.dtype) else ~keys

    values, order = ops.top_k(turned(x), x.shape[-1])
    results = zip((turned(values), order), node.result_types, strict=True)
    return [ops.convert(ops.move_dim(result, x.rank - 1, dim), type.dtype) for result, type in results]


def with_stand_ins(graph: Graph, report: Callable[[Node, Refusal], None]) -> Graph:
    """A sort keeps its values. Other refused operators give zeros."""
    refused = {node: refusal for node in graph.walk() if (refusal := refusal_of(node))}
    if not refused:
        return graph
    for node, refusal in refused.items():
        # What merely passes complex numbers on is not news.
        if not any(is_complex(type.dtype) and x in refused for x in node.operands for type in x.result_types):
            report(node, refusal)

    def rule(node: Node) -> list[Node] | None:
        if not refusal_of(node) or any(is_complex(type.dtype) for type in node.result_types):
            return None
        if node.attrs.get("call_target_name") == "aten::sort" and SORT_ORDER in node.attrs:
            return _sorted(node)
        return [ops.full(type.shape, 0, type.dtype) for type in node.result_types]

    return rewrite(graph, rule)
