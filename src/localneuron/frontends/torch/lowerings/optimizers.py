"""The arithmetic of optimizers, whose factors change from step to step."""

from localneuron.frontends.torch.lowerings.pointwise import pointwise, scaled
from localneuron.frontends.torch.lowerings.registry import aten
from localneuron.graph import ops
from localneuron.graph.ir import Node, Operand


@pointwise(aten.addcmul, operands=3)
def addcmul(x: Node, left: Node, right: Node, *, value: Operand = 1) -> Node:
    return x + scaled(left, value) * right


@pointwise(aten.addcdiv, operands=3)
def addcdiv(x: Node, numerator: Node, denominator: Node, *, value: Operand = 1) -> Node:
    return x + scaled(numerator, value) / denominator


@pointwise(aten.lerp, operands=3)
def lerp(start: Node, end: Node, weight: Node) -> Node:
    """Measured from the nearer end, so that a weight of one gives `end` exactly."""
    is_near_start = ops.absolute(weight) < 0.5
    return ops.select(is_near_start, start, end) + (end - start) * ops.select(
        is_near_start, weight, weight - 1
    )
