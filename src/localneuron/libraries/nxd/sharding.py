"""Shard a whole model's state dict among its tensor-parallel ranks, and merge it again."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from localneuron.errors import DeviceError
from localneuron.libraries.nxd.layers import ParallelLayer
from localneuron.libraries.nxd.splits import Split, split_of


def splits_of(module: nn.Module, degree: int) -> dict[str, Split]:
    """Return the split of each key. Layers keep theirs even after `.to(device)` drops the attributes."""
    found = {}
    for path, owner in module.named_modules(remove_duplicate=False):
        declared = owner.splits if isinstance(owner, ParallelLayer) else {}
        tensors = *owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)
        for name, tensor in tensors:
            if split := split_of(tensor, degree) or declared.get(name):
                found[f"{path}.{name}".lstrip(".")] = split
    return found


def run_preshard_hooks(module: nn.Module, state: dict[str, Any], prefix: str = "") -> None:
    """Let each `preshard_hook` rewrite the state. As in NxD, its module's children are not visited."""
    if hook := getattr(module, "preshard_hook", None):
        hook(state, f"{prefix}weight")
        return
    for name, child in module.named_children():
        run_preshard_hooks(child, state, f"{prefix}{name}.")


def cut(key: str, whole: Tensor, split: Split, rank: int) -> Tensor:
    if whole.dim() <= split.dim or whole.shape[split.dim] != split.whole_size:
        raise DeviceError(
            f"size mismatch for {key}",
            cause=f"the checkpoint has shape {list(whole.shape)}, and the whole model has "
            f"{split.whole_size} in dimension {split.dim}",
            fix="Pass the unsharded checkpoint of a model with this configuration.",
        )
    return split.cut(whole, rank)


def shard_state_dict(module: nn.Module, state: Mapping[str, Any], rank: int, degree: int) -> dict[str, Any]:
    """Return one rank's shard of a whole model's `state`, as views where possible.

    `module` may be any rank's, and on the meta device. Entries that it does not split pass through.
    """
    whole, splits = dict(state), splits_of(module, degree)
    run_preshard_hooks(module, whole)
    return {key: cut(key, x, splits[key], rank) if key in splits else x for key, x in whole.items()}


def merge_state_dicts(module: nn.Module, shards: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Undo `shard_state_dict`, except for any `preshard_hook`. `shards` are in rank order."""
    splits = splits_of(module, len(shards))
    return {
        key: splits[key].join([shard[key] for shard in shards]) if key in splits else value
        for key, value in shards[0].items()
    }
