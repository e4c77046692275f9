"""Derive a backward operator from its forward lowering, by reverse-mode differentiation.

The two then agree on every window, table and border. There are rules only for the nodes that such lowerings
use.
"""

from collections.abc import Callable, Sequence

from localneuron.frontends.torch.lowerings.registry import opmath
from localneuron.graph import ops
from localneuron.graph.attributes import ScatterDims
from localneuron.graph.ir import Node, reachable
from localneuron.graph.types import TensorType, is_float

# Takes a node, the gradient of its result and the position of an operand. Gives that operand's gradient.
Rule = Callable[[Node, Node, int], Node]


def pullback(result: Node, grad: Node, parameters: Sequence[Node]) -> list[Node]:
    """Return the gradients of `parameters`, given that of `result`. Narrow floats are summed in fp32."""
    nodes, active = reachable([result]), set(parameters)
    for node in nodes:
        if not active.isdisjoint(node.operands) and is_float(node.dtype) and node.op not in _STEPWISE:
            active.add(node)
    grads = {result: ops.convert(grad, opmath(result.dtype))}
    for node in reversed(nodes):
        for position, operand in enumerate(node.operands):
            if node in grads and node in active and operand in active:
                share = _RULES[node.op](node, grads[node], position)
                grads[operand] = grads[operand] + share if operand in grads else share
    return [grads.get(x, ops.full(x.shape, 0, opmath(x.dtype))) for x in parameters]


def linear_backward(forward: Callable[..., Node], out: TensorType, grad: Node, *options: object) -> Node:
    """Return the gradient of a lowering that is linear in its one tensor, whose type is `out`."""
    if not grad.size:
        return ops.full(out.shape, 0, out.dtype)
    x = ops.parameter(out._replace(dtype=opmath(out.dtype)))
    return pullback(forward(grad.type, x, *options), grad, [x])[0]


def _of_broadcast(node: Node, grad: Node, _: int) -> Node:
    x, dims = node.operands[0], node.attrs["broadcast_dimensions"]
    kept = [d for d, size in zip(dims, x.shape, strict=True) if size == node.shape[d]]
    summed = ops.reduce("add", grad, [d for d in range(node.rank) if d not in kept])
    return ops.reshape(ops.transpose(summed, [sorted(kept).index(d) for d in kept]), x.shape)


def _spread(grad: Node, shape: Sequence[int], starts: Sequence[int], steps: Sequence[int]) -> Node:
    """In zeros of `shape`, with `grad` at the given starts and steps. What falls outside is dropped."""
    spans = [max((count - 1) * step + 1, 0) for count, step in zip(grad.shape, steps, strict=True)]
    after = [size - start - span for size, start, span in zip(shape, starts, spans, strict=True)]
    return ops.pad(grad, 0, starts, after, [step - 1 for step in steps])


def _of_slice(node: Node, grad: Node, _: int) -> Node:
    return _spread(grad, node.operands[0].shape, node.attrs["start_indices"], node.attrs["strides"])


def _of_pad(node: Node, grad: Node, _: int) -> Node:
    low, high = ([-width for width in node.attrs[f"edge_padding_{side}"]] for side in ("low", "high"))
    inner = ops.pad(grad, 0, low, high)
    return ops.slice_(inner, [0] * node.rank, inner.shape, [n + 1 for n in node.attrs["interior_padding"]])


def _of_concatenate(node: Node, grad: Node, position: int) -> Node:
    dim = node.attrs["dimension"]
    start = sum(x.shape[dim] for x in node.operands[:position])
    return ops.slice_dim(grad, dim, start, start + node.operands[position].shape[dim])


def _of_gather(node: Node, grad: Node, _: int) -> Node:
    (x, indices), dims = node.operands, node.attrs["dimension_numbers"]
    numbers = ScatterDims(
        update_window_dims=dims.offset_dims,
        inserted_window_dims=dims.collapsed_slice_dims,
        scatter_dims_to_operand_dims=dims.start_index_map,
        index_vector_dim=dims.index_vector_dim,
    )
    zeros = ops.full(x.shape, 0, grad.dtype)
    attrs = {"scatter_dimension_numbers": numbers, "combiner": "add"}
    return Node("scatter", (zeros, indices, grad), zeros.type, attrs)


def _require_sum(node: Node) -> None:
    if node.attrs["combiner"] != "add":
        raise AssertionError(f"There is no rule for a {node.op} by {node.attrs['combiner']}")


def _of_sum(node: Node, grad: Node, _: int) -> Node:
    _require_sum(node)
    x = node.operands[0]
    return ops.broadcast_in_dim(
        grad, x.shape, [d for d in range(x.rank) if d not in node.attrs["dimensions"]]
    )


def _of_window_sum(node: Node, grad: Node, _: int) -> Node:
    """Each element gets the sum over the windows that hold it."""
    _require_sum(node)
    x, taps, dilations = node.operands[0], node.attrs["window_dimensions"], node.attrs["window_dilations"]
    reach = [(count - 1) * step for count, step in zip(taps, dilations, strict=True)]
    starts = [back - low for back, (low, _) in zip(reach, node.attrs["padding"], strict=True)]
    shape = [size + back for size, back in zip(x.shape, reach, strict=True)]
    spread = _spread(grad, shape, starts, node.attrs["window_strides"])
    return ops.reduce_window("add", spread, taps, [1] * x.rank, [(0, 0)] * x.rank, dilations)


def _of_quotient(node: Node, grad: Node, position: int) -> Node:
    return (-grad * node if position else grad) / node.operands[1]


def _of_remainder(node: Node, grad: Node, position: int) -> Node:
    x, y = node.operands
    return grad * (node - x) / y if position else grad


def _of_choice(is_first: Node, grad: Node, for_first: bool) -> Node:
    return ops.select(is_first, grad, 0) if for_first else ops.select(is_first, 0, grad)


_STEPWISE = frozenset({"floor", "round_nearest_even"})
_RULES: dict[str, Rule] = {
    "abs": lambda node, grad, _: ops.unary("sign", node.operands[0]) * grad,
    "add": lambda node, grad, _: grad,
    "broadcast_in_dim": _of_broadcast,
    "concatenate": _of_concatenate,
    "convert": lambda node, grad, _: ops.convert(grad, opmath(node.operands[0].dtype)),
    "divide": _of_quotient,
    "gather": _of_gather,
    "minimum": lambda node, grad, i: _of_choice(ops.compare("LT", *node.operands), grad, i == 0),
    "multiply": lambda node, grad, i: grad * node.operands[1 - i],
    "pad": _of_pad,
    "reduce": _of_sum,
    "reduce_window": _of_window_sum,
    "remainder": _of_remainder,
    "reshape": lambda node, grad, _: ops.reshape(grad, node.operands[0].shape),
    "reverse": lambda node, grad, _: ops.reverse(grad, node.attrs["dimensions"]),
    "select": lambda node, grad, i: _of_choice(node.operands[0], grad, i == 1),
    "slice": _of_slice,
    "subtract": lambda node, grad, i: -grad if i else grad,
    "transpose": lambda node, grad, _: ops.transpose(
        grad, ops.inverse_permutation(node.attrs["permutation"])
    ),
}
