"""`torch.linalg`: triangular solves, Cholesky, LU, inverses and determinants, and the shared helpers.

A matrix is the last two dimensions of a tensor. The lowerings are loops of elementwise steps and sums,
because `--auto-cast` would round a `dot_general`. A graph cannot raise an error, so a singular matrix shows
in `info`, and as infinities or NaNs in the result.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, upcast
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


@decomposes(aten._linalg_check_errors)
def check_errors(info: Tensor, api_name: str, *, is_matrix: bool) -> None:
    """Reading `info` would fix its value in the graph, so nothing is recorded."""


def _first_where(failed: Node) -> Node:
    """LAPACK's `info` from a row of flags: the first position that is set, counted from 1, or else 0."""
    none = failed.shape[-1] + 1
    first = along_rows("minimum", ops.select(failed, column_numbers(failed) + 1, none))
    return ops.select(first < none, first, 0)


# Triangular systems


def _substitute(a: Node, b: Node, *, upper: bool, unit: bool = False) -> Node:
    """Solve `a @ x = b`, reading one triangle of `a`. `b` has the result's batch."""
    size = a.shape[-1]

    def step(i: Node, x: Node) -> list[Node]:
        k, rows = size - 1 - i if upper else i, row_numbers(x)
        factors = column(a, k)
        solved = row(x, k) if unit else row(x, k) / row(factors, k)
        rest = ops.select(rows < k if upper else rows > k, x - factors * solved, x)
        return [ops.select(ops.eq(rows, k), solved, rest)]

    return loop(size, step, b)[0]


@lowers(aten.linalg_solve_triangular)
def solve_triangular(
    out: TensorType, a: Node, b: Node, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Node:
    a, b = upcast(a), ops.broadcast_to(upcast(b), out.shape)
    if left:
        return _substitute(a, b, upper=upper, unit=unitriangular)
    return transposed(_substitute(transposed(a), transposed(b), upper=not upper, unit=unitriangular))


@lowers(aten.triangular_solve)
def triangular_solve(
    out: Types, b: Node, a: Node, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Node, Node]:
    matrix = transposed(a) if transpose else a
    solution = solve_triangular(out[0], matrix, b, upper=upper != transpose, unitriangular=unitriangular)
    return solution, ops.broadcast_to(a, out[1].shape)


# Cholesky


def _cholesky(a: Node, upper: bool) -> Node:
    def step(k: Node, a: Node) -> list[Node]:
        factors = column(a, k) / ops.sqrt(row(column(a, k), k))
        rest = ops.select(column_numbers(a) > k, a - factors * transposed(factors), a)
        return [ops.select(ops.eq(column_numbers(a), k), factors, rest)]

    factor = lower_triangle(loop(a.shape[-1], step, transposed(a) if upper else a)[0])
    return transposed(factor) if upper else factor


@lowers(aten.cholesky)
def cholesky(out: TensorType, a: Node, upper: bool = False) -> Node:
    return _cholesky(a, upper)


@lowers(aten.linalg_cholesky_ex)
def cholesky_ex(out: Types, a: Node, *, upper: bool = False, check_errors: bool = False) -> list[Node]:
    factor = _cholesky(a, upper)
    return as_results(out, factor, _first_where(~(diagonal(factor) > 0)))


@lowers(aten.cholesky_solve)
def cholesky_solve(out: TensorType, b: Node, factor: Node, upper: bool = False) -> Node:
    lower = transposed(factor) if upper else factor
    halfway = _substitute(lower, ops.broadcast_to(b, out.shape), upper=False)
    return _substitute(transposed(lower), halfway, upper=True)


@lowers(aten.cholesky_inverse)
def cholesky_inverse(out: TensorType, factor: Node, upper: bool = False) -> Node:
    return cholesky_solve(out, identity(out.shape, out.dtype), factor, upper)


# LU. Pivots are LAPACK's, held as a row: step k swaps row k with row `pivots[k] - 1`.


def _swap_rows(x: Node, k: Node, other: Node) -> Node:
    """`other` is a row number for each matrix."""
    is_other = ops.eq(row_numbers(x), other)
    other_row = down_columns("add", ops.select(is_other, x, 0))
    return ops.select(ops.eq(row_numbers(x), k), other_row, ops.select(is_other, row(x, k), x))


def _permute(x: Node, pivots: Node, *, undo: bool) -> Node:
    count = pivots.shape[-1]

    def step(i: Node, x: Node) -> list[Node]:
        k = count - 1 - i if undo else i
        return [_swap_rows(x, k, column(pivots, k) - 1)]

    return loop(count, step, x)[0]


def _pivot_row(a: Node, k: Node) -> Node:
    rows, sizes = row_numbers(a), ops.absolute(column(a, k))
    sizes = ops.select(rows >= k, sizes, -1)
    # Beside a NaN nothing is smaller, so row k stays.
    is_largest = (rows >= k) & ~(sizes < down_columns("maximum", sizes))
    return down_columns("minimum", ops.select(is_largest, rows, a.shape[-2]))


def _lu(a: Node, pivot: bool = True) -> list[Node]:
    """Both factors in one matrix, and the pivots."""

    def step(k: Node, a: Node, pivots: Node) -> list[Node]:
        chosen = _pivot_row(a, k) if pivot else k
        a = _swap_rows(a, k, chosen)
        head = row(column(a, k), k)
        factors = column(a, k) / ops.select(ops.eq(head, 0), 1, head)
        eliminated = ops.select(ops.eq(column_numbers(a), k), factors, a - factors * row(a, k))
        a = ops.select((row_numbers(a) > k) & (column_numbers(a) >= k), eliminated, a)
        return [a, ops.select(ops.eq(column_numbers(pivots), k), chosen + 1, pivots)]

    count = min(a.shape[-2:])
    return loop(count, step, upcast(a), ops.full((*a.shape[:-2], 1, count), 0, "i32"))


def _lu_info(lu: Node) -> Node:
    return _first_where(ops.eq(diagonal(lu), 0))


def _lu_solve(lu: Node, pivots: Node, b: Node, *, left: bool = True, adjoint: bool = False) -> Node:
    if not left:
        return transposed(_lu_solve(lu, pivots, transposed(b), adjoint=not adjoint))
    if adjoint:
        halfway = _substitute(transposed(lu), b, upper=False)
        return _permute(_substitute(transposed(lu), halfway, upper=True, unit=True), pivots, undo=True)
    halfway = _substitute(lu, _permute(b, pivots, undo=False), upper=False, unit=True)
    return _substitute(lu, halfway, upper=True)


def _unpacked(out: Types, lu: Node, pivots: Node) -> list[Node]:
    *batch, rows, columns = lu.shape
    count = min(rows, columns)
    lower = corner(lu, rows, count)
    lower = ops.select(row_numbers(lower) > column_numbers(lower), lower, identity(lower.shape, lu.dtype))
    permutation = identity((*batch, rows, rows), lu.dtype)
    if out[0].size:
        permutation = _permute(permutation, pivots, undo=True)
    return as_results(out, permutation, lower, upper_triangle(corner(lu, count, columns)))


def _as_row(pivots: Node) -> Node:
    return ops.unsqueeze(ops.convert(pivots, "i32"), pivots.rank - 1)


@lowers(aten.linalg_lu_factor_ex)
def lu_factor_ex(out: Types, a: Node, *, pivot: bool = True, check_errors: bool = False) -> list[Node]:
    lu, pivots = _lu(a, pivot)
    return as_results(out, lu, pivots, _lu_info(lu))


@lowers(aten.linalg_lu)
def linalg_lu(out: Types, a: Node, *, pivot: bool = True) -> list[Node]:
    return _unpacked(out, *_lu(a, pivot))


@lowers(aten.lu_unpack)
def lu_unpack(
    out: Types, lu: Node, pivots: Node, unpack_data: bool = True, unpack_pivots: bool = True
) -> list[Node]:
    return _unpacked(out, lu, _as_row(pivots))


@lowers(aten.linalg_lu_solve)
def lu_solve(
    out: TensorType, lu: Node, pivots: Node, b: Node, *, left: bool = True, adjoint: bool = False
) -> Node:
    return _lu_solve(lu, _as_row(pivots), ops.broadcast_to(b, out.shape), left=left, adjoint=adjoint)


@lowers(aten._linalg_solve_ex)
def solve_ex(out: Types, a: Node, b: Node, *, left: bool = True, check_errors: bool = False) -> list[Node]:
    lu, pivots = _lu(a)
    is_vector = b.rank == 1 or b.shape == a.shape[:-1]
    b = ops.broadcast_to(upcast(b), out[0].shape)
    solution = _lu_solve(lu, pivots, ops.unsqueeze(b, b.rank) if is_vector else b, left=left)
    return as_results(out, solution, lu, pivots, _lu_info(lu))


@lowers(aten.linalg_inv_ex)
def inv_ex(out: Types, a: Node, *, check_errors: bool = False) -> list[Node]:
    lu, pivots = _lu(a)
    return as_results(out, _lu_solve(lu, pivots, identity(lu.shape, lu.dtype)), _lu_info(lu))


def _signed_diagonal(lu: Node, pivots: Node) -> Node:
    """The determinant's factors: each swap changes a sign."""
    return ops.select(ops.eq(pivots, column_numbers(pivots) + 1), diagonal(lu), -diagonal(lu))


@lowers(aten._linalg_det)
def det(out: Types, a: Node) -> list[Node]:
    lu, pivots = _lu(a)
    return as_results(out, along_rows("multiply", _signed_diagonal(lu, pivots)), lu, pivots)


@lowers(aten._linalg_slogdet)
def slogdet(out: Types, a: Node) -> list[Node]:
    lu, pivots = _lu(a)
    factors = _signed_diagonal(lu, pivots)
    sign = along_rows("multiply", ops.unary("sign", factors))
    return as_results(out, sign, along_rows("add", ops.log(ops.absolute(factors))), lu, pivots)
