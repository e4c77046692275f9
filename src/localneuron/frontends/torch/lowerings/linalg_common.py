"""Helpers for the linear algebra lowerings. A matrix is the last two dimensions of a tensor.

The lowerings are loops of elementwise steps and sums, because `--auto-cast` would round a `dot_general`.
"""

from collections.abc import Callable, Sequence

import numpy as np

from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import Shape, TensorType

Types = tuple[TensorType, ...]


def loop(count: int, body: Callable[..., Sequence[Node]], *state: Node) -> list[Node]:
    """Repeat `body`. It is not built for zero steps, since it could not take a row of an empty matrix."""
    return ops.repeat(count, body, state) if count else list(state)


def transposed(x: Node) -> Node:
    return ops.move_dim(x, x.rank - 1, x.rank - 2)


def row_numbers(x: Node) -> Node:
    return ops.iota((x.shape[-2], 1), 0)


def column_numbers(x: Node) -> Node:
    return ops.iota((1, x.shape[-1]), 1)


def identity(shape: Shape, dtype: str) -> Node:
    rank = len(shape)
    return ops.convert(ops.eq(ops.iota(shape, rank - 2), ops.iota(shape, rank - 1)), dtype)


def lower_triangle(x: Node) -> Node:
    return ops.select(row_numbers(x) >= column_numbers(x), x, 0)


def upper_triangle(x: Node) -> Node:
    return ops.select(row_numbers(x) <= column_numbers(x), x, 0)


def corner(x: Node, rows: int, columns: int) -> Node:
    return ops.slice_(x, [0] * x.rank, (*x.shape[:-2], rows, columns))


def _line(x: Node, dim: int, k: Node) -> Node:
    starts = [k if d == dim else 0 for d in range(x.rank)]
    return ops.dynamic_slice(x, starts, [1 if d == dim else size for d, size in enumerate(x.shape)])


def row(x: Node, k: Node) -> Node:
    return _line(x, x.rank - 2, k)


def column(x: Node, k: Node) -> Node:
    return _line(x, x.rank - 1, k)


def down_columns(combiner: str, x: Node) -> Node:
    """Reduce each matrix to one row."""
    return ops.reduce(combiner, x, [x.rank - 2], keepdim=True)


def along_rows(combiner: str, x: Node) -> Node:
    """Reduce each matrix to one column."""
    return ops.reduce(combiner, x, [x.rank - 1], keepdim=True)


def diagonal(x: Node) -> Node:
    """Return the diagonal as a row."""
    size = min(x.shape[-2:])
    x = corner(x, size, size)
    return down_columns("add", ops.select(ops.eq(row_numbers(x), column_numbers(x)), x, 0))


def scale_of(x: Node) -> Node:
    """What to divide each matrix by, so that sums of its squares neither overflow nor vanish."""
    largest = ops.reduce("maximum", ops.absolute(x), [x.rank - 2, x.rank - 1], keepdim=True)
    # The reciprocal of a larger number would be subnormal.
    return ops.select(largest > 0, ops.minimum(largest, 2.0**120), 1)


def product(x: Node, y: Node) -> Node:
    """A matrix product in full precision, as a sum of outer products."""
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    start = ops.full((*batch, x.shape[-2], y.shape[-1]), 0, y.dtype)
    return loop(x.shape[-1], lambda k, total: [total + column(x, k) * row(y, k)], start)[0]


def as_results(out: Types, *values: Node) -> list[Node]:
    """Give each value its result's shape. PyTorch makes the results that were not asked for empty."""
    return [
        ops.reshape(value, type.shape) if type.size else ops.full(type.shape, 0, type.dtype)
        for type, value in zip(out, values, strict=True)
    ]
