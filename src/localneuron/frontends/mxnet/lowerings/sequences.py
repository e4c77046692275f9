"""Recurrent layers, and the fused products of GluonNLP's attention."""

import math

from localneuron.frontends.mxnet.lowerings.arithmetic import contract
from localneuron.frontends.mxnet.lowerings.registry import (
    Attributes,
    Unbuilt,
    lowers,
    require,
    require_floats,
    require_shape,
)
from localneuron.graph import ops, recurrence
from localneuron.graph.ir import Node

_MAX_LAYERS = 1024
# Each cell's gates, in PyTorch's order too, and its states.
_CELLS = {
    "lstm": (recurrence.lstm_cell, 4, 2),
    "gru": (recurrence.gru_cell, 3, 1),
    "rnn_tanh": (recurrence.tanh_cell, 1, 1),
    "rnn_relu": (recurrence.relu_cell, 1, 1),
}


@lowers("SequenceMask")
def _sequence_mask(attrs: Attributes, x: Node, lengths: Node | None = None) -> Node:
    if lengths is None:
        return x
    require(x.rank > 1, "it takes steps and samples")
    dim = attrs.axis("axis", 2, 0)
    require_shape(lengths, [x.shape[1 - dim]], "sequence_length")
    limits = ops.broadcast_in_dim(ops.convert(lengths, "i32"), x.shape, [1 - dim])
    return ops.select(ops.iota(x.shape, dim) < limits, x, attrs.number("value", 0))


@lowers("RNN")
def _rnn(attrs: Attributes, x: Node, flat: Node, *states: Node) -> list[Node]:
    """`flat` holds the two weights of each layer and direction, and then their two biases."""
    if unbuilt := [name for name in ("projection_size", "lstm_state_clip_max") if name in attrs]:
        raise Unbuilt(unbuilt[0])
    if attrs.flag("use_sequence_length"):
        raise Unbuilt("use_sequence_length")
    cell, gates, state_count = attrs.choice("mode", _CELLS)
    width, layers = attrs.count("state_size"), attrs.count("num_layers")
    directions = 1 + attrs.flag("bidirectional")
    require_floats(x, flat, *states)
    require(x.rank == 3 and len(states) == state_count, f"it takes 3 dimensions, and {state_count} states")
    require(layers <= _MAX_LAYERS, f"it has over {_MAX_LAYERS} layers")
    state_shape = layers * directions, x.shape[1], width
    states = tuple(
        s if (v := ops.splat_value(s)) is None else ops.full(state_shape, v, x.dtype) for s in states
    )
    for state in states:
        require_shape(state, state_shape, "state")
    slots, rows = range(layers * directions), gates * width
    columns = [n for slot in slots for n in (x.shape[2] if slot < directions else directions * width, width)]
    shapes = [(rows, n) for n in columns] + [(rows,)] * len(columns)
    require_shape(flat, [sum(map(math.prod, shapes))], "parameters")
    parts, at = [], 0
    for shape in shapes:
        parts.append(ops.reshape(ops.slice_dim(flat, 0, at, at := at + math.prod(shape)), shape))
    weights, biases = parts[: len(columns)], parts[len(columns) :]

    last = []
    for layer in range(layers):
        outputs = []
        for slot in slots[layer * directions : (layer + 1) * directions]:
            from_input = contract(x, weights[2 * slot], 2, 1) + biases[2 * slot]
            start = [ops.reshape(ops.slice_dim(s, 0, slot, slot + 1), s.shape[1:]) for s in states]
            own = biases[2 * slot + 1], weights[2 * slot + 1]
            output, final = recurrence.run_layer(
                cell, from_input, start, own, backwards=bool(slot % directions)
            )
            outputs.append(output)
            last.append(final)
        x = ops.concatenate(outputs, 2)
    finals = [ops.stack(each, 0) for each in zip(*last, strict=True)]
    return [x, *finals] if attrs.flag("state_outputs") else [x]


def _projections(attrs: Attributes, x: Node, count: int) -> list[Node]:
    """From (steps, samples, heads * count * width) to `count` of (samples * heads, steps, width)."""
    require(x.rank == 3, "it takes 3 dimensions")
    split = ops.reshape(x, (x.shape[0], x.shape[1] * attrs.count("heads"), count, -1))
    shape = (*split.shape[:2], -1)
    return [ops.move_dim(ops.reshape(ops.slice_dim(split, 2, i, i + 1), shape), 0, 1) for i in range(count)]


def _scores(queries: Node, keys: Node) -> Node:
    return contract(queries / math.sqrt(queries.shape[2]), keys, 2, 2, batch=1)


def _mixed(attention: Node, values: Node, samples: int) -> Node:
    require(attention.rank == 3, "its attention must have 3 dimensions")
    mixed = ops.move_dim(contract(attention, values, 2, 1, batch=1), 1, 0)
    return ops.reshape(mixed, (attention.shape[1], samples, -1))


@lowers("_contrib_interleaved_matmul_selfatt_qk")
def _self_scores(attrs: Attributes, x: Node) -> Node:
    return _scores(*_projections(attrs, x, 3)[:2])


@lowers("_contrib_interleaved_matmul_selfatt_valatt")
def _self_values(attrs: Attributes, x: Node, attention: Node) -> Node:
    return _mixed(attention, _projections(attrs, x, 3)[2], x.shape[1])


@lowers("_contrib_interleaved_matmul_encdec_qk")
def _cross_scores(attrs: Attributes, queries: Node, x: Node) -> Node:
    return _scores(_projections(attrs, queries, 1)[0], _projections(attrs, x, 2)[0])


@lowers("_contrib_interleaved_matmul_encdec_valatt")
def _cross_values(attrs: Attributes, x: Node, attention: Node) -> Node:
    return _mixed(attention, _projections(attrs, x, 2)[1], x.shape[1])
