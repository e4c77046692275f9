"""XLA's CPU back end crashes on `and` and `or` of two integers that were both just narrowed."""

from localneuron.graph import ops, rewrite
from localneuron.graph.ir import Graph, Node

_DUALS = {"and": "or", "or": "and"}


def without_narrowed_operands(graph: Graph) -> Graph:
    """De Morgan's laws put another operator in between, which LLVM then removes."""

    def dual(node: Node) -> Node | None:
        if node.op not in _DUALS or node.dtype not in ("i8", "i16", "i32"):
            return None
        return ops.unary("not", ops.binary(_DUALS[node.op], *(ops.unary("not", x) for x in node.operands)))

    is_affected = any(node.op in _DUALS and node.dtype != "i1" for node in graph.walk())
    return rewrite.rewrite(graph, dual) if is_affected else graph
