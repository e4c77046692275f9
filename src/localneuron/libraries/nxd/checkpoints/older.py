"""`parallel_layers.save` and `load`, which keep one checkpoint in a folder, with no tags."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch

from localneuron.errors import DeviceValueError
from localneuron.files import make_folder
from localneuron.frontends.torch.training import nested
from localneuron.libraries.nxd import grid, placement, sharding
from localneuron.libraries.nxd.checkpoints import files
from localneuron.libraries.nxd.checkpoints.saving import FilePath, would_write_zeros

_STAGED, _UNFINISHED = ".staged", ".unfinished"


def _older_file(folder: FilePath, in_parts: bool, master_dp_only: bool) -> Path:
    name = files.own_name().removeprefix("dp_rank_00_").removesuffix(".pt")
    name += "" if master_dp_only else f"_dp_rank_{grid.current().replicas.rank():02d}"
    return Path(folder, name) if in_parts else Path(folder, name, "checkpoint.pt")


def save(
    checkpoint: Any,
    output_dir: FilePath,
    save_serially: bool = True,
    save_xser: bool = False,
    down_cast_bf16: bool = False,
    master_dp_only: bool = True,
) -> None:
    """The ranks write beside the last checkpoint, which is replaced only once all have ended."""
    place, mark = grid.current(), Path(output_dir, _UNFINISHED)
    checkpoint = cast_all(checkpoint) if down_cast_bf16 else checkpoint
    placement.mark_step()
    if would_write_zeros(output_dir):
        return
    if place.rank == 0:
        shutil.rmtree(Path(output_dir, _STAGED), ignore_errors=True)
    placement.barrier("checkpoint begun")
    staged = make_folder(Path(output_dir, _STAGED))
    if place.replicas.rank() == 0 or not master_dp_only:
        files.write(checkpoint, _older_file(staged, save_xser, master_dp_only), save_xser)
    placement.barrier("checkpoint written")
    if place.rank == 0:
        mark.touch()
        for new in list(staged.iterdir()):
            if (old := Path(output_dir, new.name)).is_dir():
                shutil.rmtree(old)
            elif new.is_dir():
                old.unlink(missing_ok=True)
            new.replace(old)
        staged.rmdir()
        mark.unlink()
    placement.barrier("checkpoint done")


def load(
    chkpt_path: FilePath,
    model: Any = None,
    model_or_optimizer: Any = None,
    model_key: str | None = "model",
    load_xser: bool = False,
    sharded: bool = True,
    strict: bool = True,
    master_dp_only: bool = True,
    weights_only: bool = False,
) -> Any:
    """With `sharded=False`, the file holds the whole model and this rank cuts it."""
    target, tensor = model if model is not None else model_or_optimizer, grid.current().tensor
    if not sharded and target is None:
        raise DeviceValueError(
            "A checkpoint that is not sharded needs the model", cause="that says how to cut it"
        )
    if Path(chkpt_path, _UNFINISHED).exists():
        raise files.MissingCheckpointError(
            f"The checkpoint {chkpt_path} is incomplete",
            cause="its save ended while the new files took the place of the old",
            fix=f"Move what is left in its folder {_STAGED} up, and delete {_UNFINISHED}.",
        )
    whole = Path(chkpt_path, "checkpoint.pt") if os.path.isdir(chkpt_path) else Path(chkpt_path)
    file = _older_file(chkpt_path, load_xser, master_dp_only) if sharded else whole
    checkpoint = files.read(file, holds_objects=not weights_only)
    if target is not None:
        state = checkpoint.get(model_key, checkpoint)
        state = state if sharded else sharding.shard_state_dict(target, state, tensor.rank(), tensor.size())
        target.load_state_dict(state, **({"strict": strict} if isinstance(target, torch.nn.Module) else {}))
    return checkpoint


def cast_all(
    state: Any, from_dtype: torch.dtype = torch.float32, to_dtype: torch.dtype = torch.bfloat16
) -> Any:
    def is_chosen(value: Any) -> bool:
        return torch.is_tensor(value) and value.dtype == from_dtype

    return nested.replace(state, is_chosen, lambda tensors: [x.to(to_dtype) for x in tensors])
