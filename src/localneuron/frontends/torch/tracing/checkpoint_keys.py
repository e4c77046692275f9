"""The keys under which a checkpoint may hold each tensor of a module."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

# The attribute of a module with separated weights: JSON, from each one's name there to its `Keys`.
WEIGHT_KEYS = "neuron_weight_keys"


class Keys(NamedTuple):
    names: list[str]  # Several for tied weights, of which safetensors keeps any one.
    saved: bool  # A `state_dict` leaves out buffers that are not persistent.


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def checkpoint_keys(func: Callable[..., Any]) -> dict[str, Keys]:
    """By each of the tensor's names."""
    owner = getattr(func, "__self__", func)
    if not isinstance(owner, nn.Module):
        return {}
    saved = owner.state_dict(keep_vars=True)
    tied: dict[int, list[str]] = {}
    for name, tensor in {**named_tensors(owner), **saved}.items():
        tied.setdefault(id(tensor), []).append(name)
    return {name: Keys(names, any(n in saved for n in names)) for names in tied.values() for name in names}
