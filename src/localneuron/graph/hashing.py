"""A counter hash: random bits that depend on a seed and a position, and never on threads."""

from localneuron.graph import ops
from localneuron.graph.ir import Node

GOLDEN_RATIO = 0x9E3779B9


def mix(x: Node) -> Node:
    """A hash of ui32 values in which each bit of the input reaches each bit of the output."""
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = (x ^ ops.binary("shift_right_logical", x, shift)) * multiplier
    return x ^ ops.binary("shift_right_logical", x, 16)
