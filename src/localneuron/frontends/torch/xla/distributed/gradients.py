"""Data parallelism: average the gradients over the ranks."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from localneuron import settings
from localneuron.frontends.torch.xla import steps, world
from localneuron.frontends.torch.xla.distributed import collectives
from localneuron.frontends.torch.xla.distributed.collectives import REDUCE_SUM
from localneuron.frontends.torch.xla.world import Groups


def fetch_gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [parameter.grad.data for parameter in parameters if parameter.grad is not None]


def all_reduce_bucketized_gradients(
    gradients: Iterable[Tensor], scale: float, groups: Groups, pin_layout: bool, bucket_cap_mb: float = 0
) -> None:
    """Sum in place, with one all-reduce for each bucket. With a cap of 0, each gradient goes alone."""
    listed = list(gradients)
    alone = ([position] for position in range(len(listed)))
    for bucket in collectives.buckets(listed, bucket_cap_mb) if bucket_cap_mb else alone:
        collectives.all_reduce(REDUCE_SUM, [listed[i] for i in bucket], scale, groups)


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Sum the gradients over the group, and divide by the size of the whole world."""
    gradients, chosen = fetch_gradients(optimizer)[::-1], settings.GRADIENT_BUCKET_MB.get()
    cap = settings.BUCKET_CAP_MB.get() if chosen is None else chosen
    all_reduce_bucketized_gradients(gradients, 1 / world.world_size(), groups, pin_layout, cap or math.inf)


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
