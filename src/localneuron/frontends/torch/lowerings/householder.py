"""The QR factorisation by Householder reflections, with LAPACK's signs and storage."""

import torch
from torch import Tensor

from localneuron.frontends.torch.lazy.tensor import read, wrap
from localneuron.frontends.torch.lowerings.float_bits import copysign
from localneuron.frontends.torch.lowerings.matrices import (
    Types,
    as_results,
    column,
    column_numbers,
    corner,
    down_columns,
    identity,
    loop,
    row,
    row_numbers,
    scale_of,
    transposed,
    upper_triangle,
)
from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType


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
