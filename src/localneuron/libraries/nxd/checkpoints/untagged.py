"""`parallel_layers.save` and `load`, which keep one checkpoint in a folder, with no tags."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from localneuron import differences
from localneuron.errors import DeviceValueError
from localneuron.files import leaves, named, read_consistently, require_local
from localneuron.files.writing import FilePath
from localneuron.frontends.torch.xla import nested
from localneuron.libraries.nxd import grid, placement, sharding
from localneuron.libraries.nxd.checkpoints import files
from localneuron.libraries.nxd.checkpoints.saving import warn_of_zeros

_OUR_FILES = (
    r"(?:ep_rank_\d+_)?tp_rank_\d+_pp_rank_\d+(_dp_rank_\d+)?(/checkpoint\.pt|\.tensors/tensor_\d+\.pt)?"
)

_LOST_EXPERTS = differences.DeviceFault(
    "With expert parallelism, `parallel_layers.save` keeps only the first replica's experts. We keep all.",
    "real library",
    fix="Use neuronx_distributed.save_checkpoint, or pass master_dp_only=False.",
)
SERIAL_SAVING = differences.IgnoredOption("NxD's `save_serially`", "All ranks save at once.")


def _saved_files(folder: Path, master_dp_only: bool) -> list[Path]:
    """List the files that a save replaces. A model and ZeRO-1 state may share the folder."""
    found = (path for entry in named(folder, "[et]p_rank_.*") for path in leaves(entry))
    matches = ((path, re.fullmatch(_OUR_FILES, path.relative_to(folder).as_posix())) for path in found)
    return [path for path, match in matches if match and bool(match[1]) != master_dp_only]


def _rank_file(folder: FilePath, in_parts: bool, master_dp_only: bool) -> Path:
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
    """Save from all ranks. The earlier checkpoint is replaced only once all of them have finished."""
    require_local(output_dir)
    if not save_serially:
        SERIAL_SAVING.note("save_serially")
    if master_dp_only and (degree := grid.current().expert_degree) > 1:
        cause = f"NxD saves one replica's files, which hold 1 in {degree} of the experts"
        _LOST_EXPERTS.report("On the device, this checkpoint lacks most of the experts", cause=cause)
    checkpoint, folder = cast_all(checkpoint) if down_cast_bf16 else checkpoint, Path(output_dir)
    placement.mark_step()
    warn_of_zeros(output_dir)
    with files.joint_update(folder, lambda: _saved_files(folder, master_dp_only)) as new:
        if grid.current().expert_replicas.rank() == 0 or not master_dp_only:
            files.write(checkpoint, _rank_file(new, save_xser, master_dp_only), save_xser)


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
    """Load this rank's file. With `sharded=False`, the file holds the whole model, which is sharded."""
    target, tensor = model if model is not None else model_or_optimizer, grid.current().tensor
    if not sharded and target is None:
        raise DeviceValueError(
            "A checkpoint that is not sharded needs the model", cause="that says how to cut it"
        )
    whole = Path(chkpt_path, "checkpoint.pt") if os.path.isdir(chkpt_path) else Path(chkpt_path)
    file = _rank_file(chkpt_path, load_xser, master_dp_only) if sharded else whole
    checkpoint = read_consistently(lambda: [file], lambda: files.read(file, holds_objects=not weights_only))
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
