"""`torch.linalg`: QR, `eigh`, SVD, `pinv`, `lstsq` and `matrix_exp`."""

import math

import torch
from torch import Tensor

from localneuron.frontends.torch.lazy.recording import NeedsValuesError
from localneuron.frontends.torch.lazy.tensor import read, wrap
from localneuron.frontends.torch.lowerings.elementary import copysign, split_exponent, times_power_of_two
from localneuron.frontends.torch.lowerings.linalg_solve import (
    Types,
    along_rows,
    as_results,
    column,
    column_numbers,
    corner,
    diagonal,
    down_columns,
    identity,
    loop,
    product,
    row,
    row_numbers,
    scale_of,
    transposed,
    upper_triangle,
)
from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, upcast
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType

# The QR factorisation by Householder reflections, with LAPACK's signs and storage.


def _reflect(x: Node, stored: Node, tau: Node, k: Node) -> Node:
    """Reflection k's vector has a 1 in row k, and below that the column `stored`."""
    rows = row_numbers(x)
    vector = ops.select(rows > k, stored, ops.convert(ops.eq(rows, k), x.dtype))
    return x - vector * (tau * down_columns("add", vector * x))


def reflections(a: Node) -> list[Node]:
    """LAPACK's `geqrf`: R with the reflections' vectors below its diagonal, and a row of their weights."""

    def step(k: Node, a: Node, taus: Node) -> list[Node]:
        rows, x = row_numbers(a), column(a, k)
        head, rest = row(x, k), ops.select(rows >= k, x, 0)
        scale = scale_of(rest)
        length = ops.sqrt(down_columns("add", (rest / scale) * (rest / scale))) * scale
        is_done = down_columns("and", (rows <= k) | ops.eq(x, 0))
        image = ops.select(is_done, head, -copysign(length, head))
        tau = ops.select(is_done, 0, (image - head) / image)
        vector = ops.select(is_done, 0, x / (head - image))
        stored = ops.select(rows > k, vector, ops.select(rows < k, x, image))
        a = ops.select(column_numbers(a) > k, _reflect(a, vector, tau, k), a)
        return [
            ops.select(ops.eq(column_numbers(a), k), stored, a),
            ops.select(ops.eq(column_numbers(taus), k), tau, taus),
        ]

    count = min(a.shape[-2:])
    return loop(count, step, a, ops.full((*a.shape[:-2], 1, count), 0, a.dtype))


def _times_q(packed: Node, taus: Node, x: Node, *, transpose: bool = False) -> Node:
    count = taus.shape[-1]

    def step(i: Node, x: Node) -> list[Node]:
        k = i if transpose else count - 1 - i
        return [_reflect(x, column(packed, k), column(taus, k), k)]

    return loop(count, step, x)[0]


def columns_of_q(packed: Node, taus: Node, count: int) -> Node:
    return _times_q(packed, taus, identity((*packed.shape[:-1], count), packed.dtype))


@decomposes(aten.geqrf)
def geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    """Not a lowering, because PyTorch has no meta kernel to check the argument and give the types."""
    if a.dim() < 2:
        raise RuntimeError("torch.geqrf: input must have at least 2 dimensions.")
    if a.dtype not in (torch.float32, torch.float64):
        raise RuntimeError(f"torch.geqrf: expected a float or double tensor, but got {a.dtype}")
    packed, taus = reflections(read(a))
    return wrap(packed), wrap(taus).squeeze(-2)


@lowers(aten.linalg_qr)
def qr(out: Types, a: Node, mode: str = "reduced") -> list[Node]:
    packed, taus = reflections(a)
    inner = out[1].shape[-2]
    return as_results(
        out, columns_of_q(packed, taus, inner), upper_triangle(corner(packed, inner, a.shape[-1]))
    )


@lowers(aten.linalg_householder_product)
def householder_product(out: TensorType, packed: Node, taus: Node) -> Node:
    return columns_of_q(packed, ops.unsqueeze(taus, taus.rank - 1), packed.shape[-1])


@lowers(aten.ormqr)
def ormqr(
    out: TensorType, packed: Node, taus: Node, x: Node, left: bool = True, transpose: bool = False
) -> Node:
    taus = ops.unsqueeze(taus, taus.rank - 1)
    if left:
        return _times_q(packed, taus, x, transpose=transpose)
    return transposed(_times_q(packed, taus, transposed(x), transpose=not transpose))


# Symmetric eigenvalues and singular values by Jacobi's rotations.
# Each round rotates every row of the top half against its partner in the bottom half, and then changes
# partners as a round-robin tournament does. The vectors' signs are arbitrary, and need not be LAPACK's.


# The rotation of each pair of rows: its sine, and the tangent of half its angle.
Rotation = tuple[Node, Node]


def _rounds(size: int) -> int:
    """Whole sweeps, after each of which the rows are back in order. The count is fixed, so it is ample."""
    return (size - 1) * (size.bit_length() + 5) if size else 0


def _rows(x: Node, start: int, stop: int) -> Node:
    return ops.slice_dim(x, x.rank - 2, start, stop)


def _halves(x: Node) -> tuple[Node, Node]:
    size = x.shape[-2]
    return _rows(x, 0, size // 2), _rows(x, size // 2, size)


def _with_even_rows(x: Node) -> Node:
    """A row of zeros is never rotated."""
    return ops.pad(x, 0, [0] * x.rank, [*[0] * (x.rank - 2), x.shape[-2] % 2, 0])


def _rotation(top: Node, bottom: Node, between: Node) -> Rotation:
    """The smaller rotation that makes the matrix [[top, between], [between, bottom]] diagonal."""
    cotangent = (bottom - top) / (2 * between)
    tangent = 1 / (ops.absolute(cotangent) + ops.sqrt(cotangent * cotangent + 1))
    tangent = ops.select(ops.eq(between, 0), 0, ops.select(cotangent < 0, -tangent, tangent))
    secant = ops.sqrt(tangent * tangent + 1)
    return tangent / secant, tangent / (secant + 1)


def _play_round(x: Node, rotation: Rotation) -> Node:
    (top, bottom), (sine, half_tangent) = _halves(x), rotation
    # As corrections, because a cosine that rounds to 1 would lengthen the rows a little in every round.
    top, bottom = top - sine * (bottom + half_tangent * top), bottom + sine * (top - half_tangent * bottom)
    half = top.shape[-2]
    if half == 1:
        return ops.concatenate([top, bottom], x.rank - 2)
    parts = (top, 0, 1), (bottom, 0, 1), (top, 1, half - 1), (bottom, 1, half), (top, half - 1, half)
    return ops.concatenate([_rows(*part) for part in parts], x.rank - 2)


def _descending(values: Node, *matrices: Node) -> list[Node]:
    """Order a row of values, and the rows of `matrices` with them."""
    values = ops.reshape(values, (*values.shape[:-2], values.shape[-1]))
    values, order = ops.top_k(values, values.shape[-1])
    indices = [*(ops.iota(order.shape, d) for d in range(order.rank - 1)), order]
    return [values, *(ops.gather(x, range(order.rank), indices) for x in matrices)]


@lowers(aten._linalg_eigh)
def eigh(out: Types, a: Node, uplo: str = "L", compute_v: bool = True) -> list[Node]:
    is_read = ops.compare("GE" if uplo.upper() == "L" else "LE", row_numbers(a), column_numbers(a))
    a = ops.select(is_read, a, transposed(a))
    size, scale = a.shape[-1], scale_of(a)
    a = _with_even_rows(transposed(_with_even_rows(a / scale)))

    def step(_: Node, a: Node, vectors: Node) -> list[Node]:
        top, bottom = _halves(transposed(diagonal(a)))
        rotation = _rotation(top, bottom, transposed(diagonal(_halves(a)[1])))
        return [_play_round(transposed(_play_round(a, rotation)), rotation), _play_round(vectors, rotation)]

    a, vectors = loop(_rounds(a.shape[-1]), step, a, identity((*a.shape[:-1], size * compute_v), a.dtype))
    negated, vectors = _descending(-diagonal(corner(a, size, size)) * scale, _rows(vectors, 0, size))
    return as_results(out, -negated, transposed(vectors))


def _svd_of_wide(a: Node, full_matrices: bool, compute_uv: bool) -> list[Node]:
    """Rotate the rows until they are orthogonal. Their lengths are then the singular values."""
    size, scale = a.shape[-2], scale_of(a)
    a = _with_even_rows(a / scale)

    def step(_: Node, a: Node, vectors: Node) -> list[Node]:
        top, bottom = _halves(a)
        rotation = _rotation(*(along_rows("add", x) for x in (top * top, bottom * bottom, top * bottom)))
        return [_play_round(a, rotation), _play_round(vectors, rotation)]

    start = identity((*a.shape[:-1], size * compute_uv), a.dtype)
    a, vectors = (_rows(x, 0, size) for x in loop(_rounds(a.shape[-2]), step, a, start))
    values, a, vectors = _descending(transposed(ops.sqrt(along_rows("add", a * a)) * scale), a, vectors)
    # QR normalises the rows, and finds directions for those that are zero or missing.
    packed, taus = reflections(transposed(a))
    right = columns_of_q(packed, taus, a.shape[-1] if full_matrices else size)
    left = (
        ops.select(diagonal(packed) < 0, -transposed(vectors), transposed(vectors)) if compute_uv else vectors
    )
    return [left, values, transposed(right)]


@lowers(aten._linalg_svd)
def svd(
    out: Types, a: Node, full_matrices: bool = False, compute_uv: bool = True, *, driver: str | None = None
) -> list[Node]:
    if not a.size:
        return [
            identity(type.shape, type.dtype) if type.size else ops.full(type.shape, 0, type.dtype)
            for type in out
        ]
    if a.shape[-2] <= a.shape[-1]:
        return as_results(out, *_svd_of_wide(a, full_matrices, compute_uv))
    left, values, right = _svd_of_wide(transposed(a), full_matrices, compute_uv)
    return as_results(out, transposed(right), values, transposed(left))


# The pseudo-inverse and least squares, from the singular value decomposition.


def _times(x: Tensor, y: Tensor) -> Tensor:
    return wrap(product(read(x), read(y)))


def _default_tolerance(a: Tensor) -> float:
    return torch.finfo(a.dtype).eps * max(a.shape[-2:])


def _reciprocals(values: Tensor, atol: Tensor | float, rtol: Tensor | float) -> Tensor:
    """Zero for the values that count as zero."""
    if not values.shape[-1]:
        return values
    cutoff = (values.abs().amax(-1) * rtol).clamp_min(atol).unsqueeze(-1)
    return torch.where(values.abs() <= cutoff, 0, 1 / values)


@decomposes(aten.linalg_pinv.atol_rtol_tensor)
def pinv(
    a: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Tensor:
    if hermitian:
        values, left = torch.linalg.eigh(a)
        right = left.mT
    else:
        left, values, right = torch.linalg.svd(a, full_matrices=False)
    atol = a.new_zeros(()) if atol is None else atol
    rtol = torch.where(atol > 0, 0, _default_tolerance(a)) if rtol is None else rtol
    return _times(right.mT * _reciprocals(values, atol, rtol).unsqueeze(-2), left.mT)


@decomposes(aten.linalg_lstsq)
def lstsq(
    a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    """Every driver gets the solution of least norm. They differ in which other results they fill."""
    driver = (driver or "gelsy").lower()
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(
            "torch.linalg.lstsq: parameter `driver` should be one of (gels, gelsy, gelsd, gelss)"
        )
    left, values, right = torch.linalg.svd(a, full_matrices=False)
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    b = b.unsqueeze(-1) if is_vector else b
    if b.dim() != a.dim() or b.shape[-2] != a.shape[-2] or b.dtype != a.dtype:
        raise RuntimeError("torch.linalg.lstsq: input and other must match in dtype, dimensions and size(-2)")
    has_residuals = a.shape[-2] > a.shape[-1] and driver != "gelsy"
    if has_residuals and driver != "gels":
        raise NeedsValuesError  # These give residuals only if every matrix has full rank.
    tolerance = 0 if driver == "gels" else _default_tolerance(a) if rcond is None else rcond
    reciprocals = _reciprocals(values, 0, tolerance)
    solution = _times(right.mT * reciprocals.unsqueeze(-2), _times(left.mT, b))
    return (
        solution.squeeze(-1) if is_vector else solution,
        (_times(a, solution) - b).square().sum(-2) if has_residuals else a.new_empty(0),
        a.new_empty(0, dtype=torch.int64) if driver == "gels" else (reciprocals != 0).sum(-1),
        values if driver in ("gelsd", "gelss") else a.new_empty(0),
    )


# The matrix exponential: halve the matrix until Taylor's series is short, and square the sum as often.


_TERMS = 14  # Enough in fp32 for a norm of 2.
# Each squaring doubles the error, so no digit would be left after more. A larger matrix gives NaN.
_MAX_SQUARINGS = 32


@lowers(aten.linalg_matrix_exp)
def matrix_exp(out: TensorType, a: Node) -> Node:
    a = upcast(a)
    if a.shape[-1] == 1:
        return ops.exp(a)
    norm = along_rows("maximum", down_columns("add", ops.absolute(a)))
    squarings = ops.maximum(split_exponent(norm)[1] - 1, 0)
    small, one = times_power_of_two(a, -squarings), identity(a.shape, a.dtype)

    def add_term(i: Node, total: Node) -> list[Node]:
        return [one + product(small, total) / ops.convert(_TERMS - i, a.dtype)]

    def square(i: Node, power: Node) -> list[Node]:
        return [ops.select(i < squarings, product(power, power), power)]

    (power,) = loop(_MAX_SQUARINGS, square, *loop(_TERMS, add_term, one))
    return ops.select(squarings > _MAX_SQUARINGS, math.nan, power)
