"""A linear layer that saves its weight itself for the backward pass, and not a transposed copy."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


class XLAPatchedLinear(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="xla")
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return nn.functional.linear(input, weight, bias)

    @staticmethod
    @torch.amp.custom_bwd(device_type="xla")
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), rows = ctx.saved_tensors, grad_output.reshape(-1, grad_output.shape[-1])
        gradients = (
            lambda: (rows @ weight).reshape(input.shape),
            lambda: rows.T @ input.reshape(len(rows), -1),
            lambda: rows.sum(0),
        )
        wanted = zip(gradients, ctx.needs_input_grad, strict=False)
        return tuple(gradient() if is_wanted else None for gradient, is_wanted in wanted)


def xla_patched_nn_linear_forward(m: nn.Linear, input: Tensor) -> Tensor:
    return XLAPatchedLinear.apply(input, m.weight, m.bias)


def apply_xla_patch_to_nn_linear(
    module: nn.Module, patched_function: Callable[..., Tensor] = xla_patched_nn_linear_forward
) -> nn.Module:
    """Give `patched_function` to each `nn.Linear` inside `module` that still has PyTorch's `forward`."""
    for layer in module.modules():
        if getattr(layer.forward, "__func__", None) is nn.Linear.forward:
            layer.forward = MethodType(patched_function, layer)
    return module
