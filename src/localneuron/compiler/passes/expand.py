"""Expand the vendor's custom calls into plain operators. HLO from the real torch-neuronx has them."""

import math
import re
from collections.abc import Callable, Sequence

from localneuron.compiler.flags import Options
from localneuron.compiler.passes import mx
from localneuron.compiler.program import Program
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.rewrite import rewrite
from localneuron.graph.types import is_complex


def _dimension(call: Node) -> int:
    """The dimension that the call's configuration names, else the last."""
    named = re.search(r"-?\d+", str(call.attrs.get("backend_config", "")))
    return (int(named[0]) if named else -1) % call.operands[0].rank


def _softmax(call: Node, x: Node) -> Node:
    dims = [_dimension(call)]
    powers = ops.exp(x - ops.reduce("maximum", x, dims, keepdim=True))
    return powers / ops.reduce("add", powers, dims, keepdim=True)


def _top_k(call: Node, x: Node) -> list[Node]:
    return ops.top_k(x, call.result_types[0].shape[-1])


def _rms_norm(call: Node, x: Node, weight: Node, epsilon: Node) -> Node:
    dim = _dimension(call)
    mean = ops.reduce("add", x * x, [dim], keepdim=True) / x.shape[dim]
    gains = ops.broadcast_in_dim(weight, x.shape, [dim]) if weight.rank == 1 else weight
    return x * ops.rsqrt(mean + epsilon) * gains


def _position(combiner: str, call: Node, x: Node) -> Node:
    """The first position of the largest or smallest value. A NaN beats every number."""
    dim = _dimension(call)
    is_best = ops.eq(x, ops.reduce(combiner, x, [dim], keepdim=True)) | ops.ne(x, x)
    first = ops.reduce("minimum", ops.select(is_best, ops.iota(x.shape, dim), x.shape[dim]), [dim])
    return ops.reshape(first, call.shape)


def _gelu_tanh(_: Node, x: Node) -> Node:
    return x * 0.5 * (ops.unary("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


# Each gets the call and its operands, in fp32.
EXPANSIONS: dict[str, Callable[..., Node | Sequence[Node]]] = {
    "AwsNeuronArgMax": lambda call, x: _position("maximum", call, x),
    "AwsNeuronArgMin": lambda call, x: _position("minimum", call, x),
    "AwsNeuronErf": lambda _, x: ops.unary("erf", x),
    "AwsNeuronGelu": lambda _, x: x * 0.5 * (ops.unary("erf", x * math.sqrt(0.5)) + 1),
    "AwsNeuronGeluApprxTanh": _gelu_tanh,
    "AwsNeuronRmsNorm": _rms_norm,
    "AwsNeuronSilu": lambda _, x: x * ops.unary("logistic", x),
    "AwsNeuronSoftmax": _softmax,
    "AwsNeuronTopK": _top_k,
    "TopK": _top_k,
}
# Hints to the real compiler, which give their operands back.
_MARKERS = (
    "AwsNeuronLNCShardingConstraint",
    "AwsNeuronModuleMarker",
    "AwsNeuronTransferWithStaticRing",
    "NeuronBoundaryMarker",
)


def expanded(call: Node) -> list[Node] | None:
    """The results of a custom call as plain operators, or None if it is not one that we know."""
    target = call.attrs.get("call_target_name", "")
    if target.startswith(_MARKERS):
        return list(call.operands) if call.result_types == tuple(x.type for x in call.operands) else None
    expansion = EXPANSIONS.get(target)
    if expansion is None or len(call.operands) != expansion.__code__.co_argcount - 1:
        return None
    built = expansion(call, *(ops.convert(x, "f32") for x in call.operands))
    results = [built] if isinstance(built, Node) else built
    return [ops.convert(x, type.dtype) for x, type in zip(results, call.result_types, strict=True)]


def is_expanded(target: str) -> bool:
    return target in EXPANSIONS or target in mx.EXPANSIONS or target.startswith(_MARKERS)


def expand(program: Program, options: Options) -> Program:
    def rule(node: Node) -> list[Node] | None:
        of_mx = mx.EXPANSIONS.get(node.attrs.get("call_target_name", ""))
        return (
            of_mx(node, options)
            if of_mx and options.target and options.release.has_error_codes
            else expanded(node)
        )

    return program.with_graph(rewrite(program.graph, rule, of={"custom_call"}))


def _complex_view(call: Node) -> Node | None:
    if call.attrs.get("call_target_name") not in ops.COMPLEX_VIEWS:
        return None
    (x,) = call.operands
    if not is_complex(x.dtype):
        pairs = ops.reshape(ops.bitcast(x, "f32") if x.dtype != "f32" else x, (-1, 2))
        return ops.reshape(ops.complex_of(*(ops.slice_dim(pairs, 1, i, i + 1) for i in (0, 1))), call.shape)
    real, imaginary = (ops.real_valued(part, x) for part in ("real", "imag"))
    if is_complex(call.dtype):
        return ops.complex_of(real, -imaginary)
    pairs = ops.stack([real, imaginary], x.rank)
    return ops.reshape(ops.bitcast(pairs, call.dtype), call.shape)


def expand_complex_views(program: Program, options: Options) -> Program:
    """Expand PyTorch's `conj`, `view_as_real` and `view_as_complex`, once they are known to be legal."""
    if not options.release.compiles_complex64:
        return program
    return program.with_graph(rewrite(program.graph, _complex_view, of={"custom_call"}))
