"""Consolidate the ranks' FSDP checkpoints into a state dict of the unwrapped model."""

import argparse
import glob
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from localneuron.files import atomic_write

VERSION = 1
WRAPPED = "_fsdp_wrapped_module"


def plain_name(name: str) -> str:
    return name.replace(f"{WRAPPED}.", "")


def consolidate_sharded_state_dicts(
    state_dict_list: Sequence[Mapping[str, Tensor]], shard_metadata: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Merge the ranks' state dicts, which must be in rank order. Buffers are taken from rank 0."""
    if shard_metadata.get("version") != VERSION:
        found = shard_metadata.get("version")
        raise ValueError(
            f"The shard metadata has version {found}; this localneuron reads its own, version {VERSION}"
        )
    if len(state_dict_list) != shard_metadata["world_size"]:
        raise ValueError(f"Expected {shard_metadata['world_size']} shards, got {len(state_dict_list)}")
    shards, whole = shard_metadata["shards"], {}
    for key, tensor in state_dict_list[0].items():
        if key not in shards:
            whole[plain_name(key)] = tensor
            continue
        flat, start = torch.cat([state[key].flatten() for state in state_dict_list]), 0
        for names, shape in shards[key]:
            whole |= dict.fromkeys(names, flat[start : start + math.prod(shape)].reshape(shape).clone())
            start += math.prod(shape)
    return whole


def consolidate_sharded_model_checkpoints(
    ckpt_prefix: str, ckpt_suffix: str = "*.pth", save_path: str = "", save_model: bool = True
) -> tuple[dict[str, Tensor], str | None]:
    """Merge files with a rank's `model` and `shard_metadata`. Returns the state dict and its path."""
    save_path = save_path or f"{ckpt_prefix}_consolidated.pth"
    paths = sorted(set(glob.glob(glob.escape(ckpt_prefix) + ckpt_suffix)) - {save_path})
    if not paths:
        raise FileNotFoundError(f"No checkpoint matches {ckpt_prefix}{ckpt_suffix}")
    saved = [torch.load(path, map_location="cpu") for path in paths]
    for path, each in zip(paths, saved, strict=True):
        if not isinstance(each, dict) or not {"model", "shard_metadata"} <= set(each):
            raise ValueError(f"{path} lacks the key 'model' or 'shard_metadata'")
    saved.sort(key=lambda each: each["shard_metadata"]["rank"])
    ranks, metadata = [each["shard_metadata"]["rank"] for each in saved], saved[0]["shard_metadata"]
    if ranks != list(range(metadata["world_size"])):
        raise ValueError(
            f"Expected one file for each of {metadata['world_size']} ranks, got the ranks {ranks}"
        )
    state = consolidate_sharded_state_dicts([each["model"] for each in saved], metadata)
    if not save_model:
        return state, None
    with atomic_write(save_path) as file:
        torch.save({"model": state}, file)
    return state, save_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ckpt_prefix", required=True, help="what the ranks' paths start with")
    parser.add_argument(
        "--ckpt_suffix", default="*.pth", help="a pattern for the rest (default: %(default)s)"
    )
    parser.add_argument("--save_path", default="", help="default: the prefix with _consolidated.pth")
    try:
        print("Saved", consolidate_sharded_model_checkpoints(**vars(parser.parse_args()))[1])
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
