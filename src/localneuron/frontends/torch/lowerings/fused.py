"""The fused operators that PyTorch gives an accelerator: attention's gradient, and the optimizers' steps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch.lowerings.registry import aten, decomposes

Tensors = Sequence[Tensor]


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the probabilities again, so that the forward pass need not keep them."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    groups, wide = query.shape[1] // key.shape[1], torch.promote_types(query.dtype, torch.float32)
    keys, values = (x.repeat_interleave(groups, 1) if groups > 1 else x for x in (key, value))
    scores = (query @ keys.mT).to(wide) * scale
    if attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        is_seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
        scores = scores.masked_fill(~is_seen, -torch.inf)
    weights = aten._safe_softmax(scores, -1)
    mean = (grad.to(wide) * out).sum(-1, keepdim=True)
    of_scores = (weights * (grad @ values.mT - mean) * scale).to(query.dtype)
    of_key, of_value = (
        x.unflatten(1, (-1, groups)).sum(2) for x in (of_scores.mT @ query, weights.to(grad.dtype).mT @ grad)
    )
    return of_scores @ keys, of_key, of_value


def _step(
    update: Callable[..., Sequence[Tensor]], params: Tensors, grads: Tensors, *states: Tensors, **options: Any
) -> None:
    """Overwrite each parameter and its states with `update(position, parameter, gradient, *states)`."""
    for position, (param, grad, *state) in enumerate(zip(params, grads, *states, strict=True)):
        wide = torch.promote_types(param.dtype, torch.float32)
        grad = grad.to(wide) if options.get("grad_scale") is None else grad.to(wide) / options["grad_scale"]
        grad = -grad if options["maximize"] else grad
        new = update(position, param.to(wide), grad, *(x.to(wide) for x in state))
        for target, value in zip((param, *state), new, strict=True):
            is_skipped = options.get("found_inf")
            target.copy_(value if is_skipped is None else torch.where(is_skipped != 0, target, value))


def _adam(is_decoupled: bool) -> Callable[..., None]:
    def step(
        params: Tensors,
        grads: Tensors,
        means: Tensors,
        squares: Tensors,
        peaks: Tensors,
        steps: Tensors,
        **o: Any,
    ) -> None:
        def update(
            i: int, param: Tensor, grad: Tensor, mean: Tensor, square: Tensor, *peak: Tensor
        ) -> Tensors:
            if is_decoupled:
                param = param * (1 - o["lr"] * o["weight_decay"])
            else:
                grad = grad + o["weight_decay"] * param
            mean = o["beta1"] * mean + (1 - o["beta1"]) * grad
            square = o["beta2"] * square + (1 - o["beta2"]) * grad * grad
            peak = tuple(torch.maximum(x, square) for x in peak)
            spread = (peak[0] if peak else square).sqrt() / (1 - o["beta2"] ** steps[i]).sqrt() + o["eps"]
            return param - o["lr"] / (1 - o["beta1"] ** steps[i]) * mean / spread, mean, square, *peak

        _step(update, params, grads, means, squares, *([peaks] if o["amsgrad"] else []), **o)

    return step


decomposes(aten._fused_adam_.default, aten._fused_adam_.tensor_lr)(_adam(is_decoupled=False))
decomposes(aten._fused_adamw_.default, aten._fused_adamw_.tensor_lr)(_adam(is_decoupled=True))


@decomposes(aten._fused_sgd_.default, aten._fused_sgd_.tensor_lr)
def sgd(params: Tensors, grads: Tensors, velocities: Tensors, **o: Any) -> None:
    def update(_: int, param: Tensor, grad: Tensor, *velocity: Tensor) -> Tensors:
        grad = grad + o["weight_decay"] * param
        if velocity:
            velocity = (
                grad if o["is_first_step"] else o["momentum"] * velocity[0] + (1 - o["dampening"]) * grad,
            )
            grad = grad + o["momentum"] * velocity[0] if o["nesterov"] else velocity[0]
        return param - o["lr"] * grad, *velocity

    _step(update, params, grads, *([velocities] if velocities else []), **o)


@decomposes(aten._fused_adagrad_.default, aten._fused_adagrad_.tensor_lr)
def adagrad(params: Tensors, grads: Tensors, sums: Tensors, steps: Tensors, **o: Any) -> None:
    def update(i: int, param: Tensor, grad: Tensor, total: Tensor) -> Tensors:
        grad = grad + o["weight_decay"] * param
        total = total + grad * grad
        return param - o["lr"] / (1 + (steps[i] - 1) * o["lr_decay"]) * grad / (
            total.sqrt() + o["eps"]
        ), total

    _step(update, params, grads, sums, **o)
