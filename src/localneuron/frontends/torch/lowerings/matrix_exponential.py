"""The matrix exponential: halve the matrix until Taylor's series is short, and square the sum as often."""

import math

from localneuron.frontends.torch.lowerings.float_bits import split_exponent, times_power_of_two
from localneuron.frontends.torch.lowerings.matrices import along_rows, down_columns, identity, loop, product
from localneuron.frontends.torch.lowerings.registry import aten, lowers, widened
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType

_TERMS = 14  # Enough in fp32 for a norm of 2.
# Each squaring doubles the error, so no digit would be left after more. A larger matrix gives NaN.
_MOST_SQUARINGS = 32


@lowers(aten.linalg_matrix_exp)
def matrix_exp(out: TensorType, a: Node) -> Node:
    a = widened(a)
    if a.shape[-1] == 1:
        return ops.exp(a)
    norm = along_rows("maximum", down_columns("add", ops.absolute(a)))
    squarings = ops.maximum(split_exponent(norm)[1] - 1, 0)
    small, one = times_power_of_two(a, -squarings), identity(a.shape, a.dtype)

    def add_term(i: Node, total: Node) -> list[Node]:
        return [one + product(small, total) / ops.convert(_TERMS - i, a.dtype)]

    def square(i: Node, power: Node) -> list[Node]:
        return [ops.select(i < squarings, product(power, power), power)]

    (power,) = loop(_MOST_SQUARINGS, square, *loop(_TERMS, add_term, one))
    return ops.select(squarings > _MOST_SQUARINGS, math.nan, power)
