"""Dense and recurrent layers, activations, normalisations, softmax, and GluonNLP's fused attention."""

import math

from localneuron.frontends.mxnet.lowerings.arithmetic import UNARY, contract, mean, sigmoid
from localneuron.frontends.mxnet.lowerings.convolution import along
from localneuron.frontends.mxnet.lowerings.registry import (
    Attributes,
    Unbuilt,
    lowers,
    require,
    require_floats,
    require_shape,
)
from localneuron.frontends.mxnet.lowerings.shapes import flatten
from localneuron.graph import ops, recurrence
from localneuron.graph.ir import Node

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

# Their second input is a label, which inference does not read.
LOSSES = frozenset(
    "Softmax SoftmaxOutput LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput".split()
)


@lowers("FullyConnected")
def _fully_connected(attrs: Attributes, x: Node, weight: Node, bias: Node | None = None) -> Node:
    x = flatten(attrs, x) if attrs.flag("flatten", True) else x
    require_shape(weight, [attrs.count("num_hidden"), x.shape[-1]], "weight")
    y = contract(x, weight, x.rank - 1, 1)
    return y if bias is None else y + along(bias, y, y.rank - 1, "bias")


@lowers("Activation")
def _activation(attrs: Attributes, x: Node) -> Node:
    require_floats(x)
    return UNARY[attrs.one_of("act_type", "relu sigmoid softrelu softsign tanh")](x)


@lowers("LeakyReLU")
def _leaky_relu(attrs: Attributes, x: Node, gamma: Node | None = None) -> Node:
    require_floats(x)
    slope = attrs.number("slope", 0.25)
    match attrs.one_of("act_type", "leaky elu gelu prelu rrelu selu"):
        case "gelu":
            return x * 0.5 * (1 + ops.unary("erf", x / math.sqrt(2)))
        case "selu":
            return _SELU_SCALE * ops.select(x > 0, x, _SELU_ALPHA * UNARY["expm1"](x))
        case "elu":
            below = slope * UNARY["expm1"](x)
        case "rrelu":
            below = x * ((attrs.number("lower_bound", 0.125) + attrs.number("upper_bound", 0.334)) / 2)
        case "prelu":
            if gamma is None:
                raise ValueError("it has no gamma")
            below = x * (along(gamma, x, 1, "gamma") if gamma.size == gamma.shape[0] > 1 < x.rank else gamma)
        case _:
            below = x * slope
    return ops.select(x > 0, x, below)


@lowers("Dropout")
def _dropout(attrs: Attributes, x: Node) -> Node:
    require(attrs.one_of("mode", "training always") == "training", "it is random at inference too")
    return x


@lowers("BatchNorm BatchNorm_v1 _contrib_SyncBatchNorm")
def _batch_norm(attrs: Attributes, x: Node, gamma: Node, beta: Node, average: Node, variance: Node) -> Node:
    require_floats(gamma, beta, average, variance)
    require(gamma.shape == beta.shape == average.shape == variance.shape, "its parameters' shapes differ")
    dim, scale = attrs.axis("axis", x.rank, 1), ops.rsqrt(variance + attrs.number("eps", 1e-3))
    scale = scale if attrs.flag("fix_gamma", True) else scale * gamma
    return x * along(scale, x, dim, "gamma") + along(beta - average * scale, x, dim, "beta")


def _standardised(x: Node, dims: list[int], epsilon: float) -> Node:
    require_floats(x)
    centred = x - mean(x, dims)
    return centred * ops.rsqrt(mean(centred * centred, dims) + epsilon)


@lowers("LayerNorm")
def _layer_norm(attrs: Attributes, x: Node, gamma: Node, beta: Node) -> Node:
    dim = attrs.axis("axis", x.rank, -1)
    y = _standardised(x, [dim], attrs.number("eps", 1e-5))
    return y * along(gamma, x, dim, "gamma") + along(beta, x, dim, "beta")


@lowers("InstanceNorm")
def _instance_norm(attrs: Attributes, x: Node, gamma: Node, beta: Node) -> Node:
    y = _standardised(x, list(range(2, x.rank)), attrs.number("eps", 1e-3))
    return y * along(gamma, x, 1, "gamma") + along(beta, x, 1, "beta")


@lowers("L2Normalization")
def _l2_normalization(attrs: Attributes, x: Node) -> Node:
    require_floats(x)
    modes = {"instance": range(1, x.rank), "channel": range(1, x.rank)[:1], "spatial": range(2, x.rank)}
    squares = ops.reduce("add", x * x, attrs.choice("mode", modes, "instance"), keepdim=True)
    return x * ops.rsqrt(squares + attrs.number("eps", 1e-10))


def _shifted(x: Node, dims: list[int]) -> Node:
    require_floats(x)
    return x - ops.reduce("maximum", x, dims, keepdim=True)


def _normalised(x: Node, dims: list[int]) -> Node:
    powers = ops.exp(_shifted(x, dims))
    return powers / ops.reduce("add", powers, dims, keepdim=True)


def _logits(attrs: Attributes, x: Node) -> Node:
    x = ops.convert(x, attrs.dtype(default=x.dtype))
    return x / attrs.number("temperature") if "temperature" in attrs else x


@lowers("softmax")
def _softmax(attrs: Attributes, x: Node, length: Node | None = None) -> Node:
    dim, x = attrs.axis("axis", x.rank, -1), _logits(attrs, x)
    if length is None:
        return _normalised(x, [dim])
    require_shape(length, (*x.shape[:dim], *x.shape[dim + 1 :]), "length")
    is_inside = ops.iota(x.shape, dim) < ops.unsqueeze(ops.convert(length, "i32"), dim)
    return ops.select(is_inside, _normalised(ops.select(is_inside, x, -math.inf), [dim]), 0)


@lowers("log_softmax")
def _log_softmax(attrs: Attributes, x: Node) -> Node:
    dims = [attrs.axis("axis", x.rank, -1)]
    shifted = _shifted(_logits(attrs, x), dims)
    return shifted - ops.log(ops.reduce("add", ops.exp(shifted), dims, keepdim=True))


@lowers("Softmax SoftmaxOutput SoftmaxActivation")
def _softmax_output(attrs: Attributes, x: Node) -> Node:
    dims = list(range(1, x.rank))
    if attrs.flag("multi_output") or attrs.one_of("mode", "instance channel") == "channel":
        return _normalised(x, dims[:1])
    return _normalised(x, dims[-1:] if attrs.flag("preserve_shape") else dims)


@lowers("LinearRegressionOutput MAERegressionOutput")
def _regression_output(attrs: Attributes, x: Node) -> Node:
    return x


@lowers("LogisticRegressionOutput")
def _logistic_output(attrs: Attributes, x: Node) -> Node:
    require_floats(x)
    return sigmoid(x)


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
