"""Expand the vendor's custom calls into plain operators. HLO from the real torch-neuronx has them."""

import math
import re
from collections.abc import Callable, Sequence

from localneuron.compiler.flags import Options
from localneuron.compiler.program import Program
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.rewrite import rewrite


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


# Each gets the call and its one operand, in fp32.
EXPANSIONS: dict[str, Callable[[Node, Node], Node | Sequence[Node]]] = {
    "AwsNeuronErf": lambda _, x: ops.unary("erf", x),
    "AwsNeuronGelu": lambda _, x: x * 0.5 * (ops.unary("erf", x * math.sqrt(0.5)) + 1),
    "AwsNeuronSilu": lambda _, x: x * ops.unary("logistic", x),
    "AwsNeuronSoftmax": _softmax,
    "AwsNeuronTopK": _top_k,
    "TopK": _top_k,
}


def expand(program: Program, options: Options) -> Program:
    def rule(node: Node) -> list[Node] | None:
        expansion = EXPANSIONS.get(node.attrs.get("call_target_name", ""))
        if expansion is None or len(node.operands) != 1:
            return None
        built = expansion(node, ops.convert(node.operands[0], "f32"))
        results = [built] if isinstance(built, Node) else built
        return [ops.convert(x, type.dtype) for x, type in zip(results, node.result_types, strict=True)]

    return program.with_graph(rewrite(program.graph, rule))
