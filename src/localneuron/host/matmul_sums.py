"""Merge a sum of shallow matmuls into one deep matmul, as for the weight gradient of a recurrent layer.

Each step of such a layer would read and write the whole gradient, to add only a few products to each element.
"""

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild

_FEWEST_MATMULS = 3


def _is_shallow_matmul(node: Node) -> bool:
    """Whether `node` is a matmul whose operands are cheaper to keep and to copy than its result."""
    if node.op != "dot_general" or len(node.attrs["dot_dimension_numbers"].contracting(0)) != 1:
        return False
    return sum(x.size for x in node.operands) < node.size


def _kind(dot: Node) -> object:
    return dot.attrs["dot_dimension_numbers"], *(x.dtype for x in dot.operands)


def merge_summed_matmuls(graph: Graph) -> Graph:
    sums: dict[Node, list[Node]] = {}  # The matmuls that each value is the sum of.
    for node in graph.nodes:
        if not node.is_tuple and node.dtype == "f32":
            if _is_shallow_matmul(node):
                sums[node] = [node]
            elif node.op == "add" and all(
                x in sums and len(graph.users[x]) == 1 and x not in graph.output_set for x in node.operands
            ):
                left, right = node.operands
                if _kind(sums[left][0]) == _kind(sums[right][0]):
                    sums[node] = sums.pop(left) + sums.pop(right)
    sums = {node: dots for node, dots in sums.items() if len(dots) >= _FEWEST_MATMULS}
    new: dict[Node, Node] = {}

    def build(node: Node, operands: list[Node]) -> Node:
        new[node] = node.clone(operands)
        if node not in sums:
            return new[node]
        dots = [new[dot] for dot in sums[node]]
        dims = dots[0].attrs["dot_dimension_numbers"]
        sides = [ops.concatenate([x.operands[n] for x in dots], dims.contracting(n)[0]) for n in range(2)]
        return dots[0].clone(sides)

    return Graph(graph.inputs, rebuild(graph, graph.inputs, build)) if sums else graph
