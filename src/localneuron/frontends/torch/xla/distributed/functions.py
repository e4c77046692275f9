"""`core.functions`: collectives that gradients flow through, and layers that are made of them."""

from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences
from localneuron.frontends.torch.xla import world
from localneuron.frontends.torch.xla.distributed import collectives, xm_api
from localneuron.frontends.torch.xla.distributed.collectives import REDUCE_MUL, REDUCE_SUM
from localneuron.frontends.torch.xla.world import Groups

differences.Matched(
    "The gradients of `core.functions.all_reduce` and `all_gather` are each rank's own, and are not summed "
    "over the ranks.",
    "real library",
)


class AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, reduce_type: str, scale: float, groups: Groups) -> Tensor:
        reduced = collectives.all_reduce(reduce_type, input, scale, groups)
        ctx.reduce_type, ctx.scale = reduce_type, scale
        ctx.save_for_backward(input, reduced)
        return reduced

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (value, reduced), grad = ctx.saved_tensors, grad_output * ctx.scale
        if ctx.reduce_type == REDUCE_MUL:
            grad = torch.where(value != 0, grad * reduced / value, 0)
        elif ctx.reduce_type != REDUCE_SUM:
            grad = torch.where(value == reduced, grad, 0)
        return grad, None, None, None


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int) -> Tensor:
        ctx.dim = dim
        return xm_api.all_gather(input, dim)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return _own(grad_output, ctx.dim), None


class AllReduceSumLayer(torch.autograd.Function):
    """An all-reduce sum whose gradient is all-reduced too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return collectives.all_reduce(REDUCE_SUM, x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return collectives.all_reduce(REDUCE_SUM, grad_output)


def _own(tensor: Tensor, dim: int) -> Tensor:
    part = collectives.own_part(tensor.movedim(dim, 0), world.global_ordinal(), world.world_size())
    return part.movedim(0, dim)


def all_reduce(reduce_type: str, value: Tensor, scale: float = 1.0, groups: Groups = None) -> Tensor:
    return AllReduce.apply(value, reduce_type, scale, groups)


def all_gather(value: Tensor, dim: int = 0) -> Tensor:
    return AllGather.apply(value, dim)


def distributed_mm(w: Tensor, x: Tensor, split: int = 1) -> Tensor:
    """Compute `W @ x`, where each rank holds its own `x` and some columns `w` of `W`.

    `split` processes the columns of `x` in that many chunks, to save memory.
    """
    if x.size(0) != w.size(1) * world.world_size() or x.size(1) % split:
        raise AssertionError(
            f"x needs {w.size(1) * world.world_size()} rows and a multiple of {split} columns, "
            f"and has the shape {list(x.shape)}"
        )
    products = (all_reduce(REDUCE_SUM, w @ _own(all_gather(part, 1), 0)) for part in x.chunk(split, 1))
    return torch.cat([_own(product, 1) for product in products], 1)


class SyncBatchNorm(nn.Module):
    """Batch norm over all ranks' batches. Unlike PyTorch's, its running variance is biased."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, num_features: int, eps: float = 1e-05, momentum: float = 0.1) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight, self.bias = (
            nn.Parameter(torch.ones(num_features)),
            nn.Parameter(torch.zeros(num_features)),
        )
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))

    def forward(self, batch: Tensor) -> Tensor:
        if not 2 <= batch.dim() <= 5 or batch.shape[1] != self.num_features:
            raise AssertionError(
                f"Expected 2 to 5 dimensions and {self.num_features} channels, got {list(batch.shape)}"
            )
        x, mean, variance = batch.movedim(1, -1), self.running_mean, self.running_var
        if self.training:
            rows = x.flatten(end_dim=-2)
            mean, square = (
                AllReduceSumLayer.apply(y.mean(0)) / world.world_size() for y in (rows, rows * rows)
            )
            variance = square - mean * mean
            for running, latest in ((self.running_mean, mean), (self.running_var, variance)):
                running.lerp_(latest.detach().to(running.dtype), self.momentum)
        return ((x - mean) / (variance + self.eps).sqrt() * self.weight + self.bias).movedim(-1, 1)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"
