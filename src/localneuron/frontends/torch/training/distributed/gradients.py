"""Data parallelism: average the gradients, and collectives that gradients flow through."""

from typing import Any

import torch
from torch import Tensor

from localneuron import settings
from localneuron.frontends.torch.training import steps, world
from localneuron.frontends.torch.training.distributed import collectives
from localneuron.frontends.torch.training.distributed.collectives import REDUCE_MUL, REDUCE_SUM
from localneuron.frontends.torch.training.world import Groups


def fetch_gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [parameter.grad.data for parameter in parameters if parameter.grad is not None]


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Sum the gradients over the group, and divide by the size of the whole world."""
    gradients, chosen = fetch_gradients(optimizer)[::-1], settings.GRADIENT_BUCKET_MB.get()
    for bucket in collectives.buckets(gradients, settings.BUCKET_CAP_MB.get() if chosen is None else chosen):
        collectives.all_reduce(REDUCE_SUM, [gradients[i] for i in bucket], 1 / world.world_size(), groups)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: dict[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    reduce_gradients(optimizer, groups)
    loss = optimizer.step(**optimizer_args or {})
    if barrier:
        steps.mark_step()
    return loss


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, reduce_type: str, scale: float, groups: Groups) -> Tensor:
        if reduce_type in (collectives.REDUCE_AND, collectives.REDUCE_OR):
            raise ValueError(f"The reduction {reduce_type!r} has no gradient")
        reduced = collectives.all_reduce(reduce_type, value, groups=groups)
        ctx.reduce_type, ctx.scale = reduce_type, scale
        ctx.save_for_backward(value, reduced)
        return reduced * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        value, reduced = ctx.saved_tensors
        if ctx.reduce_type == REDUCE_MUL:
            grad = torch.where(value != 0, grad * reduced / value, 0)
        elif ctx.reduce_type != REDUCE_SUM:
            grad = torch.where(value == reduced, grad, 0)
        return grad * ctx.scale, None, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, dim: int) -> Tensor:
        ctx.dim = dim
        return collectives.all_gather(value, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return collectives.reduce_scatter(REDUCE_SUM, grad, 1.0, ctx.dim, world.world_size()), None


def all_reduce(reduce_type: str, value: Tensor, scale: float = 1.0, groups: Groups = None) -> Tensor:
    """The gradient is this rank's own: it is not summed over the ranks."""
    return _AllReduce.apply(value, reduce_type, scale, groups)


def all_gather(value: Tensor, dim: int = 0) -> Tensor:
    """The gradient is this rank's part of the sum of all ranks' gradients."""
    return _AllGather.apply(value, dim)
