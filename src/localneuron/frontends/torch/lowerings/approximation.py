"""Polynomials for the special functions, fitted in double precision when they are first needed."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev

from localneuron.graph import ops
from localneuron.graph.ir import Node, Operand


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """The constant term comes first."""
    total = ops.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@cache
def _coefficients(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    def sampled(points: np.ndarray) -> np.ndarray:
        return np.array([function(low + (point + 1) * (high - low) / 2) for point in points])

    series: np.ndarray = chebyshev.chebinterpolate(sampled, degree)
    return list(chebyshev.cheb2poly(series))


def fitted(function: Callable[[float], float], x: Node, low: float, high: float, degree: int) -> Node:
    """`function(x)` between `low` and `high`, interpolated at Chebyshev's points, which omit the ends."""
    centred = (x - (low + high) / 2) * (2 / (high - low))
    return polynomial(centred, _coefficients(function, low, high, degree))


def piecewise(*cases: tuple[Node, Operand], otherwise: Node) -> Node:
    """The value of the first case whose condition holds."""
    for condition, value in reversed(cases):
        otherwise = ops.select(condition, value, otherwise)
    return otherwise
