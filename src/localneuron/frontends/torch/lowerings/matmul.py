"""Matrix products. They accumulate in fp32, as the tensor engine does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, opmath
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType


def _product(x: Node, y: Node) -> Node:
    if x.dtype != y.dtype:
        raise RuntimeError(f"expected both matrices to have the same dtype, but got {x.dtype} and {y.dtype}")
    return ops.matmul(x, y, opmath(x.dtype))


@lowers(aten.mm, aten.bmm)
def mm(out: TensorType, x: Node, y: Node, out_dtype: object = None) -> Node:
    return _product(x, y)


@lowers(aten._int_mm.default)
def int_mm(out: TensorType, x: Node, y: Node) -> Node:
    return _product(ops.convert(x, out.dtype), ops.convert(y, out.dtype))


@decomposes(aten._weight_int8pack_mm.default)
def weight_int8_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return (x @ weight.to(x.dtype).T) * scales


@lowers(aten.mv, aten.dot, aten.vdot)
def mv(out: TensorType, x: Node, y: Node) -> Node:
    return ops.reshape(_product(ops.unsqueeze(x, 0) if x.rank == 1 else x, ops.unsqueeze(y, 1)), out.shape)


def _biased(product: Node, bias: Node, beta: float, alpha: float) -> Node:
    product = product if alpha == 1 else product * alpha
    bias = ops.convert(bias, product.dtype)
    # With a beta of zero, not even a NaN in the bias counts.
    return product + (bias if beta == 1 else bias * beta) if beta else product


@lowers(aten.addmm.default, aten.baddbmm.default)
def addmm(out: TensorType, bias: Node, x: Node, y: Node, *, beta: float = 1, alpha: float = 1) -> Node:
    return _biased(_product(x, y), bias, beta, alpha)


@lowers(aten.addmv.default)
def addmv(out: TensorType, bias: Node, x: Node, y: Node, *, beta: float = 1, alpha: float = 1) -> Node:
    return _biased(mv(out, x, y), bias, beta, alpha)


@lowers(aten.addbmm.default)
def addbmm(out: TensorType, bias: Node, x: Node, y: Node, *, beta: float = 1, alpha: float = 1) -> Node:
    """One product, which contracts the batch too."""
    depth = y.shape[0] * y.shape[1]
    rows = ops.reshape(ops.move_dim(x, 0, 1), (x.shape[1], depth))
    return _biased(_product(rows, ops.reshape(y, (depth, y.shape[2]))), bias, beta, alpha)


@decomposes(aten._trilinear.default)
def trilinear(
    x: Tensor,
    y: Tensor,
    z: Tensor,
    x_lacks: Sequence[int],
    y_lacks: Sequence[int],
    z_lacks: Sequence[int],
    summed: Sequence[int],
    unroll_dim: int = 1,
) -> Tensor:
    """`bilinear` and its gradients: a product of three tensors, each of which lacks some dimensions."""
    rank = x.dim() + len(x_lacks)

    def others(dims: Sequence[int]) -> list[int]:
        return [d for d in range(rank) if d not in dims and d - rank not in dims]

    return torch.einsum(x, others(x_lacks), y, others(y_lacks), z, others(z_lacks), others(summed))
