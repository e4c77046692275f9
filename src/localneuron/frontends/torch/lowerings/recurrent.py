"""LSTM, GRU and plain recurrent layers, as loops: the graph is no larger for a longer sequence.

Single cells and packed sequences are left to PyTorch, which spells them out step by step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localneuron.frontends.torch.lazy.tensor import read, wrap
from localneuron.frontends.torch.lowerings.registry import aten, decomposes, opmath, widened
from localneuron.graph import ops
from localneuron.graph.attributes import DotDims
from localneuron.graph.ir import Node

# Takes the gates from the input, those from the hidden state, and the states. Gives the next states.
Cell = Callable[..., list[Node]]


class _Weights(NamedTuple):
    """Of one layer in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Tensor | None

    @classmethod
    def of(cls, tensors: Sequence[Tensor], has_biases: bool) -> "_Weights":
        biases: tuple[Tensor | None, Tensor | None] = (tensors[2], tensors[3]) if has_biases else (None, None)
        return cls(tensors[0], tensors[1], *biases, tensors[-1] if len(tensors) % 2 else None)


def _split(gates: Node, count: int) -> list[Node]:
    width = gates.shape[1] // count
    return [ops.slice_dim(gates, 1, i * width, (i + 1) * width) for i in range(count)]


def _sigmoid(x: Node) -> Node:
    return ops.unary("logistic", x)


def _tanh(x: Node) -> Node:
    return ops.unary("tanh", x)


def _lstm_cell(from_input: Node, from_hidden: Node, hidden: Node, memory: Node) -> list[Node]:
    admit, keep, candidate, emit = _split(from_input + from_hidden, 4)
    memory = _sigmoid(keep) * memory + _sigmoid(admit) * _tanh(candidate)
    return [_sigmoid(emit) * _tanh(memory), memory]


def _gru_cell(from_input: Node, from_hidden: Node, hidden: Node) -> list[Node]:
    fresh, old = _split(from_input, 3), _split(from_hidden, 3)
    reset, keep = _sigmoid(fresh[0] + old[0]), _sigmoid(fresh[1] + old[1])
    candidate = _tanh(fresh[2] + reset * old[2])
    return [(hidden - candidate) * keep + candidate]


def _tanh_cell(from_input: Node, from_hidden: Node, hidden: Node) -> list[Node]:
    return [_tanh(from_input + from_hidden)]


def _relu_cell(from_input: Node, from_hidden: Node, hidden: Node) -> list[Node]:
    return [ops.maximum(from_input + from_hidden, 0)]


def _linear(x: Node, weight: Node) -> Node:
    return ops.dot_general(
        ops.convert(x, weight.dtype), weight, DotDims((), (), (1,), (1,)), opmath(weight.dtype)
    )


def _sweep(
    cell: Cell, x: Tensor, states: Sequence[Tensor], weights: _Weights, backwards: bool
) -> tuple[Tensor, list[Tensor]]:
    """The hidden state after each step, and the last states. What needs no state is computed up front."""
    gates = read(torch.nn.functional.linear(x, weights.input, weights.input_bias))
    bias = weights.hidden.new_zeros(gates.shape[2]) if weights.hidden_bias is None else weights.hidden_bias
    fixed = [gates, *(read(t) for t in (bias, weights.hidden, weights.projection) if t is not None)]
    steps = gates.shape[0]

    def step(index: Node, outputs: Node, *carried: Node) -> list[Node]:
        old, (gates, bias, recurrent, *projection) = carried[: len(states)], carried[len(states) :]
        at: list[Node | int] = [steps - 1 - index if backwards else index, 0, 0]
        from_input = ops.reshape(ops.dynamic_slice(gates, at, (1, *gates.shape[1:])), gates.shape[1:])
        new = cell(widened(from_input), _linear(old[0], recurrent) + widened(bias), *map(widened, old))
        if projection:
            new[0] = _linear(new[0], projection[0])
        new = [ops.convert(state, outputs.dtype) for state in new]
        return [ops.update_slice(outputs, ops.unsqueeze(new[0], 0), at), *new, *carried[len(states) :]]

    blank = ops.full((steps, *states[0].shape), 0, gates.dtype)
    outputs, *carried = ops.repeat(steps, step, [blank, *map(read, states), *fixed])
    return wrap(outputs), [wrap(state) for state in carried[: len(states)]]


def _layers(
    cell: Cell,
    x: Tensor,
    start: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    states = [start] if isinstance(start, Tensor) else start
    x = x.transpose(0, 1) if batch_first else x
    if not x.shape[0]:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    if mismatched := [t.dtype for t in (*states, *parameters) if t.dtype != x.dtype]:
        raise RuntimeError(f"Expected the states and weights to be {x.dtype}, but got {mismatched[0]}")
    directions = (False, True) if bidirectional else (False,)
    count = len(parameters) // (layers * len(directions))
    last: list[list[Tensor]] = []
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, train) if layer else x, []
        for backwards in directions:
            slot = len(last)
            weights = _Weights.of(parameters[slot * count : (slot + 1) * count], has_biases)
            output, final = _sweep(cell, x, [state[slot] for state in states], weights, backwards)
            outputs.append(output)
            last.append(final)
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


_CELLS: dict[Any, Cell] = {
    aten.lstm: _lstm_cell,
    aten.gru: _gru_cell,
    aten.rnn_tanh: _tanh_cell,
    aten.rnn_relu: _relu_cell,
}
for _op, _cell in _CELLS.items():
    decomposes(_op.input)(functools.partial(_layers, _cell))
