"""Graph rewriting: the traversals that passes are built on, generic simplifications, and loop analysis."""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any

from localneuron.errors import Source
from localneuron.graph import ops
from localneuron.graph.attributes import DotDims
from localneuron.graph.ir import Graph, Node
from localneuron.graph.types import TensorType, is_narrow_float

# Gets a node, already attached to its rewritten operands. Returns what replaces it: a node, a node for each
# of its results, or None to keep it.
Rule = Callable[[Node], Node | Sequence[Node] | None]

_MATMUL = DotDims((), (), (1,), (0,))
_PEEPHOLES = frozenset({"broadcast_in_dim", "convert", "divide", "multiply", "reshape", "transpose"})
_SINGULAR = ops.COLLECTIVES | {"custom_call", "optimization_barrier", "parameter", "rng"}  # Never merged.


def attribute_to(source: Source | None, nodes: Iterable[Node]) -> None:
    """Give `source` to the nodes behind `nodes` that have none yet."""
    pending = list(nodes) if source else []
    while pending:
        node = pending.pop()
        if node.source is None and node.op != "parameter":
            node.source = source
            pending.extend(node.operands)


def rebuild(
    graph: Graph,
    arguments: Sequence[Node],
    build: Callable[[Node, list[Node]], Node | Sequence[Node]],
    only: Container[Node] | None = None,
) -> list[Node]:
    """The outputs of `graph` on `arguments`, where `build(node, new_operands)` makes each node anew.

    New nodes take the source of the node that they replace. With `only`, the other nodes are copied.
    """
    new: dict[Node, Any] = dict(zip(graph.inputs, arguments, strict=True))
    new_of = new.__getitem__
    for node in graph.nodes:
        if node.op == "result":
            new[node] = new[node.operands[0]][node.attrs["index"]]
            continue
        if only is not None and node not in only:
            operands = tuple(map(new_of, node.operands))
            copy = Node(node.op, operands, node.type, node.attrs, node.regions, node.source)
            new[node] = copy.results() if type(node.type) is tuple else copy
            continue
        built = build(node, list(map(new_of, node.operands)))
        if isinstance(built, Node) and type(built.type) is type(node.type) is TensorType:
            new[node] = built
            if built.source is None:
                attribute_to(node.source, (built,))
            continue
        results = built.results() if isinstance(built, Node) else built
        attribute_to(node.source, results)
        new[node] = results if node.is_tuple else results[0]
    return [new[output] for output in graph.outputs]


def rewrite(graph: Graph, rule: Rule, *, deep: bool = True, of: Container[str] | None = None) -> Graph:
    """Apply `rule` to each node in program order, and inside loops unless `deep` is off.

    If the rule changes only the operators named in `of`, saying so is faster.
    """

    def build(node: Node, operands: list[Node]) -> Node | Sequence[Node]:
        regions = node.regions
        if regions and deep and node.op == "while":
            regions = tuple(rewrite(region, rule, of=of) for region in regions)
        copy = Node(node.op, operands, node.type, node.attrs, regions, node.source)
        replacement = rule(copy)
        return copy if replacement is None else replacement

    only = None if of is None else {node for node in graph.nodes if node.op in of or node.regions}
    return graph if only == set() else Graph(graph.inputs, rebuild(graph, graph.inputs, build, only))


def substitute(graph: Graph, inputs: Sequence[Node], replacements: Mapping[Node, Node]) -> Graph:
    """Copy `graph` over `inputs`, with each key of `replacements` replaced by its value."""
    new = {parameter: replacements.get(parameter, parameter) for parameter in graph.inputs}
    for node in graph.nodes:
        new[node] = (
            replacements[node] if node in replacements else node.clone([new[x] for x in node.operands])
        )
        attribute_to(node.source, [new[node]])
    return Graph(inputs, [new[output] for output in graph.outputs])


def apply(graph: Graph, arguments: Sequence[Node], source: Source | None = None) -> list[Node]:
    """Copy the body of `graph` onto `arguments`, with calls inlined. `source` overrides the nodes' own."""
    new: dict[Node, Any] = dict(zip(graph.inputs, arguments, strict=True))
    new_of = new.__getitem__
    for node in graph.nodes:
        op, operands, at = node.op, tuple(map(new_of, node.operands)), source or node.source
        if op == "result":
            new[node] = operands[0][node.attrs["index"]]
        elif op == "call":
            results = apply(node.regions[0], operands, at)
            attribute_to(node.source, results)
            new[node] = results if type(node.type) is tuple else results[0]
        else:
            copy = Node(op, operands, node.type, node.attrs, node.regions, at)
            new[node] = copy.results() if type(node.type) is tuple else copy
    return list(map(new_of, graph.outputs))


def inline(graph: Graph) -> Graph:
    return Graph(graph.inputs, apply(graph, graph.inputs))


def _peephole(node: Node) -> Node:
    """Build `node` again through `ops`, which merges it with its operand where it can."""
    x = node.operands[0] if node.operands else node
    match node.op:
        case "broadcast_in_dim" if x.op != "broadcast_in_dim" and not x.type.shape and node.size != 1:
            return node
        case "reshape":
            return ops.reshape(x, node.shape)
        case "transpose":
            return ops.transpose(x, node.attrs["permutation"])
        case "broadcast_in_dim":
            return ops.broadcast_in_dim(x, node.shape, node.attrs["broadcast_dimensions"])
        case "convert" if x.dtype == node.dtype:
            return x
        case "convert" if x.op == "convert" and x.dtype == "f32" and x.operands[0].type == node.type:
            return x.operands[0] if is_narrow_float(node.dtype) else node
        case "multiply" | "divide" if ops.splat_value(node.operands[1]) == 1:
            return x
    return node


def simplify(graph: Graph) -> Graph:
    """Merge equal nodes and chains of reshapes, transposes and broadcasts. No value changes."""
    known: dict[Hashable, Node] = {}

    def rule(node: Node) -> Node:
        if node.op in _PEEPHOLES:
            node = _peephole(node)
        if node.op in _SINGULAR and (node.op != "custom_call" or ops.is_kernel(node)):
            return node
        return known.setdefault((node.op, node.operands, node.type, *node.attrs.items(), node.regions), node)

    return rewrite(graph, rule, deep=False)


def _transposed_product(node: Node, graph: Graph, outputs: set[Node], new: dict[Node, Node]) -> Node | None:
    # A recursive closure would be a reference cycle, which keeps the graph's tensors on the device.
    if node.op not in ("convert", "dot_general") or len(graph.users[node]) != 1 or node in outputs:
        return None
    if node.op == "convert":
        inner = _transposed_product(node.operands[0], graph, outputs, new)
        return None if inner is None else ops.convert(inner, node.dtype)
    if node.attrs["dot_dimension_numbers"] != _MATMUL or node.rank != 2:
        return None
    right, left = (ops.transpose(new[x], (1, 0)) for x in node.operands)
    attribute_to(node.source, [product := ops.matmul(left, right, node.dtype)])
    return product


def fold_transposed_products(graph: Graph) -> Graph:
    """Turn the transpose of a matmul into a matmul of transposes, as for a linear layer's weight gradient."""
    outputs, new = set(graph.outputs), {x: x for x in graph.inputs}
    new_of = new.__getitem__
    for node in graph.nodes:
        is_transpose = node.op == "transpose" and node.rank == 2
        folded = _transposed_product(node.operands[0], graph, outputs, new) if is_transpose else None
        if folded is None:
            operands = tuple(map(new_of, node.operands))
            new[node] = Node(node.op, operands, node.type, node.attrs, node.regions, node.source)
        else:
            attribute_to(node.source, [folded])
            new[node] = folded
    return Graph(graph.inputs, [new[x] for x in graph.outputs])


def trip_count(loop: Node) -> int | None:
    """The iterations of a `while` that counts between constants in constant steps, or else None."""
    condition, body = loop.regions
    (test,) = condition.outputs
    if test.op != "compare" or test.operands[0] not in condition.inputs:
        return None
    slot = condition.inputs.index(test.operands[0])
    if slot >= len(body.outputs):
        return None
    counter, following = body.inputs[slot], body.outputs[slot]
    if following.op not in ("add", "subtract") or following.operands[0] is not counter:
        return None

    def constant(node: Node, region: Graph) -> object:
        """A constant's value, also where it enters through a slot that the body leaves alone."""
        if node in region.inputs:
            position = region.inputs.index(node)
            if position < len(body.outputs) and body.outputs[position] is not body.inputs[position]:
                return None
            node = loop.operands[position]
        return ops.splat_value(node)

    start = ops.splat_value(loop.operands[slot])
    limit, step = constant(test.operands[1], condition), constant(following.operands[1], body)
    if not (isinstance(start, int) and isinstance(limit, int) and isinstance(step, int)):
        return None
    step = step if following.op == "add" else -step
    direction = test.attrs["comparison_direction"]
    if direction not in (("LT", "LE") if step > 0 else ("GT", "GE") if step < 0 else ()):
        return None
    return len(range(start, limit + {"LE": 1, "GE": -1}.get(direction, 0), step))
