"""Symmetric eigenvalues and singular values by Jacobi's rotations.

Each round rotates every row of the top half against its partner in the bottom half, and then changes partners
as a round-robin tournament does. The vectors' signs are arbitrary, and need not be LAPACK's.
"""

from localneuron.frontends.torch.lowerings.householder import columns_of_q, reflections
from localneuron.frontends.torch.lowerings.matrices import (
    Types,
    along_rows,
    as_results,
    column_numbers,
    corner,
    diagonal,
    identity,
    loop,
    row_numbers,
    scale_of,
    transposed,
)
from localneuron.frontends.torch.lowerings.registry import aten, lowers
from localneuron.graph import ops
from localneuron.graph.ir import Node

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
