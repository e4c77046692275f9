"""The two fused operators of `GradScaler`, recorded as the operators that they fuse."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from localneuron.device.executions import LossScaled
from localneuron.frontends.torch.private import Op
from localneuron.simulations import current_events

aten = torch.ops.aten

Tensors = Sequence[Tensor]


def _check_and_unscale(grads: Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
    current_events().record(LossScaled())
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        grad.mul_(inverse_scale.reshape(()))


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    has_failed, is_due = found_inf.reshape(()) != 0, streak + 1 == interval
    grown = scale * growth
    kept = torch.where(is_due.reshape(()) & grown.isfinite(), grown, scale)
    streak.copy_(torch.where(has_failed | is_due, 0, streak + 1))
    return scale.copy_(torch.where(has_failed, scale * backoff, kept))


KERNELS: dict[Op, Callable[..., Any]] = {
    aten._amp_foreach_non_finite_check_and_unscale_.default: _check_and_unscale,
    aten._amp_update_scale_.default: _update_scale,
}
