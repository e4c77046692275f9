"""Prepare a model for FSDP: auto-wrap policies, and the patched `nn.Linear`."""

from collections.abc import Callable, Collection
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

Policy = Callable[..., bool]


def always_wrap_policy(*args: Any, **kwargs: Any) -> bool:
    return True


def lambda_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, lambda_fn: Callable[[nn.Module], bool]
) -> bool:
    return recurse or lambda_fn(module)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, transformer_layer_cls: Collection[type]
) -> bool:
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    min_num_params: int = 10**8,
    force_leaf_modules: Collection[type] | None = None,
    exclude_wrap_modules: Collection[type] | None = None,
) -> bool:
    leaves = (nn.MultiheadAttention,) if force_leaf_modules is None else force_leaf_modules
    containers = (nn.ModuleList, nn.ModuleDict) if exclude_wrap_modules is None else exclude_wrap_modules
    return unwrapped_params >= min_num_params and not isinstance(
        module, tuple(leaves if recurse else containers)
    )


def wrap_children(module: nn.Module, policy: Policy, wrap: Callable[[nn.Module], nn.Module]) -> int:
    """Wrap submodules, innermost first, and return the number of parameter elements that were wrapped.

    The policy is asked twice for each: whether to descend into it, and whether to wrap it.
    """
    wrapped = 0
    for name, child in list(module.named_children()):
        size = sum(parameter.numel() for parameter in child.parameters())
        if not policy(module=child, recurse=True, unwrapped_params=size):
            continue
        inside = wrap_children(child, policy, wrap)
        is_callable = type(child).forward is not nn.Module.forward
        if is_callable and policy(module=child, recurse=False, unwrapped_params=size - inside):
            setattr(module, name, wrap(child))
            inside = size
        wrapped += inside
    return wrapped


class XLAPatchedLinear(torch.autograd.Function):
    """A linear layer that saves the weight itself for the backward pass, and not a transposed copy."""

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
