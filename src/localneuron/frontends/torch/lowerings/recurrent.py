"""LSTM, GRU and RNN layers as loops, so that a longer sequence does not make the graph larger.

Single cells and packed sequences are left to PyTorch, which unrolls them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localneuron.frontends.torch.lazy.tensor import read, wrap
from localneuron.frontends.torch.lowerings.registry import aten, decomposes
from localneuron.graph import recurrence
from localneuron.graph.recurrence import Cell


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


def _sweep(
    cell: Cell,
    x: Tensor,
    states: Sequence[Tensor],
    weights: _Weights,
    backwards: bool,
    lengths: Tensor | None,
) -> tuple[Tensor, list[Tensor]]:
    """The hidden state after each step, and the last states. What needs no state is computed up front."""
    gates = read(torch.nn.functional.linear(x, weights.input, weights.input_bias))
    bias = weights.hidden.new_zeros(gates.shape[2]) if weights.hidden_bias is None else weights.hidden_bias
    fixed = [read(t) for t in (bias, weights.hidden, weights.projection) if t is not None]
    limits = None if lengths is None else read(lengths)
    outputs, last = recurrence.run_layer(cell, gates, list(map(read, states)), fixed, backwards, limits)
    return wrap(outputs), [wrap(state) for state in last]


def recurrent_layers(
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
    lengths: Tensor | None = None,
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
            output, final = _sweep(cell, x, [state[slot] for state in states], weights, backwards, lengths)
            outputs.append(output)
            last.append(final)
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


_CELLS: dict[Any, Cell] = {
    aten.lstm: recurrence.lstm_cell,
    aten.gru: recurrence.gru_cell,
    aten.rnn_tanh: recurrence.tanh_cell,
    aten.rnn_relu: recurrence.relu_cell,
}
for _op, _cell in _CELLS.items():
    decomposes(_op.input)(functools.partial(recurrent_layers, _cell))
