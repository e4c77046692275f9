"""The keys under which a checkpoint may hold each tensor of a module."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from localneuron.frontends.torch.tracing.owners import owners_of

# The attribute of a module with separated weights: JSON, from each one's name there to its `Keys`.
WEIGHT_KEYS = "neuron_weight_keys"


class Keys(NamedTuple):
    names: list[str]  # Several for tied weights, of which safetensors keeps any one.
    saved: bool  # A `state_dict` leaves out buffers that are not persistent.


def named_tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    return {
        **dict(module.named_parameters(prefix, remove_duplicate=False)),
        **dict(module.named_buffers(prefix, remove_duplicate=False)),
    }


def checkpoint_keys(func: Callable[..., Any]) -> dict[str, Keys]:
    """By each of the tensor's names."""
    held: dict[str, Tensor] = {}
    saved: dict[str, Tensor] = {}
    for prefix, owner in owners_of(func).items():
        held |= named_tensors(owner, prefix)
        saved |= owner.state_dict(prefix=prefix and f"{prefix}.", keep_vars=True)
    tied: dict[int, list[str]] = {}
    for name, tensor in (held | saved).items():
        tied.setdefault(id(tensor), []).append(name)
    return {name: Keys(names, any(n in saved for n in names)) for names in tied.values() for name in names}
