"""PyTorch's fused optimizers and loss scaling, as the operators that they fuse.

They are recorded one by one, so that the learning rate becomes an input like any other number.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch.private import Op

aten = torch.ops.aten

Tensors = Sequence[Tensor]


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _store(target: Tensor, value: Tensor, found_inf: Tensor | None) -> None:
    target.copy_(value if found_inf is None else torch.where(found_inf.reshape(()) != 0, target, value))


def _gradient(grad: Tensor, maximize: bool, grad_scale: Tensor | None, found_inf: Tensor | None) -> Tensor:
    if grad_scale is not None:
        _store(grad, grad / grad_scale.reshape(()), found_inf)
    return -_wide(grad) if maximize else _wide(grad)


def _adam(is_decoupled: bool) -> Callable[..., None]:
    def kernel(
        parameters: Tensors,
        grads: Tensors,
        means: Tensors,
        squares: Tensors,
        largest_squares: Tensors,
        steps: Tensors,
        *,
        lr: float | Tensor,
        beta1: float,
        beta2: float,
        weight_decay: float,
        eps: float,
        amsgrad: bool,
        maximize: bool,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> None:
        for i, parameter in enumerate(parameters):
            value, grad = _wide(parameter), _gradient(grads[i], maximize, grad_scale, found_inf)
            if weight_decay and is_decoupled:
                value = value * (1 - lr * weight_decay)
            elif weight_decay:
                grad = grad.add(value, alpha=weight_decay)
            mean = _wide(means[i]).lerp(grad, 1 - beta1)
            square = (_wide(squares[i]) * beta2).addcmul(grad, grad, value=1 - beta2)
            _store(means[i], mean, found_inf)
            _store(squares[i], square, found_inf)
            if amsgrad:
                square = square.maximum(largest_squares[i])
                _store(largest_squares[i], square, found_inf)
            # In fp32, 1 - beta ** step would lose most of its digits.
            first, second = (-torch.expm1(steps[i] * _log(beta)) for beta in (beta1, beta2))
            denominator = square.sqrt() * second.rsqrt() + eps
            _store(parameter, value.addcdiv(mean * (lr / first), denominator, value=-1), found_inf)

    return kernel


def _log(beta: float) -> float:
    return math.log(max(beta, sys.float_info.min))


def _sgd(
    parameters: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for i, parameter in enumerate(parameters):
        value, grad = _wide(parameter), _gradient(grads[i], maximize, grad_scale, found_inf)
        grad = grad.add(value, alpha=weight_decay) if weight_decay else grad
        if velocities:
            velocity = grad if is_first_step else _wide(velocities[i]) * momentum + grad * (1 - dampening)
            _store(velocities[i], velocity, found_inf)
            grad = grad.add(velocity, alpha=momentum) if nesterov else velocity
        _store(parameter, value - grad * lr, found_inf)


def _adagrad(
    parameters: Tensors,
    grads: Tensors,
    sums: Tensors,
    steps: Tensors,
    *,
    lr: float | Tensor,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for i, parameter in enumerate(parameters):
        value, grad = _wide(parameter), _gradient(grads[i], maximize, grad_scale, found_inf)
        grad = grad.add(value, alpha=weight_decay) if weight_decay else grad
        total = _wide(sums[i]).addcmul(grad, grad)
        rate = lr / ((steps[i] - 1) * lr_decay + 1)
        _store(sums[i], total, found_inf)
        _store(parameter, value - grad * rate / (total.sqrt() + eps), found_inf)


def _check_and_unscale(grads: Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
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


_OPTIMIZERS: dict[Any, Callable[..., Any]] = {
    aten._fused_adam_: _adam(is_decoupled=False),
    aten._fused_adamw_: _adam(is_decoupled=True),
    aten._fused_sgd_: _sgd,
    aten._fused_adagrad_: _adagrad,
}

KERNELS: dict[Op, Callable[..., Any]] = {
    **{op: kernel for packet, kernel in _OPTIMIZERS.items() for op in (packet.default, packet.tensor_lr)},
    aten._amp_foreach_non_finite_check_and_unscale_.default: _check_and_unscale,
    aten._amp_update_scale_.default: _update_scale,
}
