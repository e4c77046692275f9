"""Replace refused operators with runnable stand-ins, so that one run of `check` finds every refusal."""

from collections.abc import Callable, Iterable, Iterator

from localneuron.compiler.flags import current_release
from localneuron.compiler.refusals import Refusal, refusal_of
from localneuron.graph import forms, ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import apply, rewrite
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


def _real_values(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield these nodes, but for a complex one the real values that it was made from."""
    pending, seen = list(nodes), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if node.is_tuple or is_complex(node.dtype):
                pending += node.operands
            elif node.size:
                yield node


def depending_on(value: Node, operands: Iterable[Node]) -> Node:
    """Return `value` with a false dependency on `operands`, so that the graph still computes those."""
    for x in _real_values(operands):
        never = ops.reduce("or", ops.compare("LT", x, x), range(x.rank))
        value = ops.select(never, ops.full_like(value, 0), value)
    return value


def _every_branch(node: Node) -> list[Node]:
    choice, *captured = node.operands
    *branches, results = (apply(with_stand_ins(each, lambda *_: None), captured) for each in node.regions)
    for number, branch in enumerate(branches):
        is_taken = choice if node.op == "if" else ops.eq(choice, number)
        results = [ops.select(is_taken, own, other) for own, other in zip(branch, results, strict=True)]
    return results


def _results(node: Node) -> list[Node]:
    if node.attrs.get("call_target_name") == "aten::sort" and SORT_ORDER in node.attrs:
        return _sorted(node)
    if node.op in ("case", "if"):
        return _every_branch(node)
    if node.op == "while":
        return apply(node.regions[1], node.operands)
    zeros = [ops.full(type.shape, 0, type.dtype) for type in node.result_types]
    return [depending_on(value, node.operands) for value in zeros]


def with_stand_ins(graph: Graph, report: Callable[[Node, Refusal], None]) -> Graph:
    """Report each refused operator, and replace it.

    A sort and a branch keep their values, and a loop runs once. Any other refused operator gives zeros.
    """
    refused = {node: refusal for node in forms.matching(graph, refusal_of) if (refusal := refusal_of(node))}
    if not refused:
        return graph
    for node, refusal in refused.items():
        # Do not report again an operator that only passes complex numbers on.
        if not any(is_complex(type.dtype) and x in refused for x in node.operands for type in x.result_types):
            report(node, refusal)

    # A complex result that the compiler cannot hold goes away with the operator that makes it real again.
    absent = {"complex<f64>"} if current_release().compiles_complex64 else {"complex<f32>", "complex<f64>"}

    def rule(node: Node) -> list[Node] | None:
        if not refusal_of(node) or any(type.dtype in absent for type in node.result_types):
            return None
        return _results(node)

    return rewrite(graph, rule)
