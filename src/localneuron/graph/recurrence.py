"""Recurrent layers (LSTM, GRU, RNN) as loops, so that a longer sequence does not enlarge the graph."""

from collections.abc import Callable, Sequence

from localneuron.graph import ops
from localneuron.graph.attributes import DotDims
from localneuron.graph.ir import Node
from localneuron.graph.types import is_narrow_float

# Takes the gates from the input, those from the hidden state, and the states. Gives the next states.
Cell = Callable[..., list[Node]]


def _split(gates: Node, count: int) -> list[Node]:
    width = gates.shape[1] // count
    return [ops.slice_dim(gates, 1, i * width, (i + 1) * width) for i in range(count)]


def _sigmoid(x: Node) -> Node:
    return ops.unary("logistic", x)


def _tanh(x: Node) -> Node:
    return ops.unary("tanh", x)


def lstm_cell(from_input: Node, from_hidden: Node, hidden: Node, memory: Node) -> list[Node]:
    input_gate, forget_gate, candidate, output_gate = _split(from_input + from_hidden, 4)
    memory = _sigmoid(forget_gate) * memory + _sigmoid(input_gate) * _tanh(candidate)
    return [_sigmoid(output_gate) * _tanh(memory), memory]


def gru_cell(from_input: Node, from_hidden: Node, hidden: Node) -> list[Node]:
    fresh, old = _split(from_input, 3), _split(from_hidden, 3)
    reset, update = _sigmoid(fresh[0] + old[0]), _sigmoid(fresh[1] + old[1])
    candidate = _tanh(fresh[2] + reset * old[2])
    return [(hidden - candidate) * update + candidate]


def tanh_cell(from_input: Node, from_hidden: Node, hidden: Node) -> list[Node]:
    return [_tanh(from_input + from_hidden)]


def relu_cell(from_input: Node, from_hidden: Node, hidden: Node) -> list[Node]:
    return [ops.maximum(from_input + from_hidden, 0)]


def run_layer(
    cell: Cell,
    gates: Node,
    states: Sequence[Node],
    weights: Sequence[Node],
    backwards: bool,
    lengths: Node | None = None,
) -> tuple[Node, list[Node]]:
    """Run one direction of one layer. Return the hidden state after each step, and the final states.

    `gates` holds the input's projections, by step and sample. `weights` are the hidden state's bias, its
    weight, and an optional projection. A sample keeps its states once it is past its entry in `lengths`.
    """
    steps, count = gates.shape[0], len(states)
    wide = "f32" if is_narrow_float(gates.dtype) else gates.dtype

    def linear(x: Node, weight: Node) -> Node:
        return ops.dot_general(ops.convert(x, weight.dtype), weight, DotDims((), (), (1,), (1,)), wide)

    def step(index: Node, outputs: Node, *carried: Node) -> list[Node]:
        old, (gates, bias, recurrent, *projection) = carried[:count], carried[count:]
        position = steps - 1 - index if backwards else index
        at: list[Node | int] = [position, 0, 0]
        from_input = ops.reshape(ops.dynamic_slice(gates, at, (1, *gates.shape[1:])), gates.shape[1:])
        from_hidden = linear(old[0], recurrent) + ops.convert(bias, wide)
        new = cell(ops.convert(from_input, wide), from_hidden, *(ops.convert(x, wide) for x in old))
        if projection:
            new[0] = linear(new[0], projection[0])
        new = [ops.convert(state, outputs.dtype) for state in new]
        if lengths is not None:
            is_live = position < ops.unsqueeze(ops.convert(lengths, "i32"), 1)
            new = [ops.select(is_live, *pair) for pair in zip(new, old, strict=True)]
        return [ops.update_slice(outputs, ops.unsqueeze(new[0], 0), at), *new, *carried[count:]]

    blank = ops.full((steps, *states[0].shape), 0, gates.dtype)
    outputs, *carried = ops.repeat(steps, step, [blank, *states, gates, *weights])
    return outputs, carried[:count]
