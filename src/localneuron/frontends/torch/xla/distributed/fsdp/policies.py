"""Choose the submodules that get a wrapper of their own. A policy is asked twice: to descend, and to wrap."""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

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
    """Innermost first. Gives the number of elements that went into wrappers."""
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
