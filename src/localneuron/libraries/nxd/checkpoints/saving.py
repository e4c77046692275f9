"""Save and load a job's state. Every rank makes the same call."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from localneuron.errors import DeviceValueError, InputError, warn
from localneuron.files import atomic_write, make_folder, parse_object, read_text
from localneuron.libraries.nxd import grid, lora, placement
from localneuron.libraries.nxd.checkpoints import files
from localneuron.libraries.nxd.checkpoints.folder import Folder

_UNTAGGED, _LORA_CONFIG = "untagged", "lora_adapter/adapter_config.json"

FilePath = str | os.PathLike[str]


def _state(value: Any) -> Any:
    return value.state_dict() if hasattr(value, "state_dict") else value


def would_write_zeros(path: FilePath) -> bool:
    if not placement.computes_values():
        warn(
            f"No checkpoint is written under {path}",
            cause="this run computes no values, so it would hold zeros",
        )
    return not placement.computes_values()


def _path(path: FilePath | None, checkpoint_dir_str: FilePath | None) -> FilePath:
    """The manual and the library name the first argument differently."""
    if (chosen := path or checkpoint_dir_str) is None:
        raise TypeError("The checkpoint's folder is missing")
    return chosen


def save_checkpoint(
    path: FilePath | None = None,
    tag: Any = "",
    model: Any = None,
    optimizer: Any = None,
    scheduler: Any = None,
    user_content: Any = None,
    num_workers: int = 8,
    use_xser: bool = False,
    num_kept_ckpts: int | None = None,
    async_save: bool = False,
    zero1_optimizer: bool = False,
    *,
    checkpoint_dir_str: FilePath | None = None,
    nxd_config: Any = None,
) -> None:
    folder, place, tag = Folder(_path(path, checkpoint_dir_str)), grid.current(), str(tag) or _UNTAGGED
    if Path(tag).is_absolute() or ".." in Path(tag).parts or not Path(tag).name:
        raise DeviceValueError(
            f"Invalid tag: {tag!r}", cause="a tag names a folder under the checkpoint's path"
        )
    placement.mark_step()
    if would_write_zeros(folder.path):
        return
    if place.rank == 0:
        folder.begin(tag)
    placement.barrier("checkpoint begun")
    target, is_first_replica = folder.partial(tag), place.replicas.rank() == 0
    if model is not None and is_first_replica:
        files.write(_state(model), target / "model" / files.own_name(), use_xser)
    if optimizer is not None:
        state = _state(optimizer)
        if (is_sharded := zero1_optimizer or "base_state" in state) or is_first_replica:
            files.write(state, target / "optim" / files.own_name(is_sharded), use_xser)
    if place.rank == 0:
        for name, value in (("scheduler.pt", _state(scheduler)), ("user_content.pt", user_content)):
            if value is not None:
                files.write(value, target / name)
        adapter = getattr(model, "lora_config", None)
        if adapter and not adapter.save_lora_config_adapter:
            make_folder((target / _LORA_CONFIG).parent)
            with atomic_write(target / _LORA_CONFIG) as file:
                file.write(json.dumps(asdict(adapter), indent=2, default=str).encode())
    placement.barrier("checkpoint written")
    if place.rank == 0:
        folder.commit(tag, num_kept_ckpts)
    placement.barrier("checkpoint done")


def _own_file(folder: Path) -> Any:
    place, (data, tensor, pipeline) = grid.current(), files.degrees_in(folder)
    if (tensor, pipeline) != (place.tensor.size(), place.pipeline.size()):
        raise InputError(
            f"The checkpoint {folder} does not match this job",
            cause=f"it has tensor and pipeline degrees {tensor} and {pipeline}, and the job has "
            f"{place.tensor.size()} and {place.pipeline.size()}",
            fix="Use its degrees, or python -m neuronx_distributed.scripts.checkpoint_converter.",
        )
    state = files.read(folder / files.own_name(1 < data == place.replicas.size()))
    if "base_state" in state and data != place.replicas.size():
        raise InputError(
            f"The checkpoint {folder} does not match this job",
            cause=f"its ZeRO-1 state has {data} replicas, and the job has {place.replicas.size()}",
            fix="Use that degree, or convert it with nxd_convert_zero_checkpoints.",
        )
    return state


def _restore(target: Any, state: Any, **options: Any) -> None:
    """A dict is filled, for a caller that loads it later."""
    if isinstance(target, dict):
        target.update(state)
    else:
        target.load_state_dict(state, **options)


def load_checkpoint(
    path: FilePath | None = None,
    tag: Any = None,
    model: Any = None,
    optimizer: Any = None,
    scheduler: Any = None,
    num_workers: int = 8,
    strict: bool = True,
    *,
    checkpoint_dir_str: FilePath | None = None,
) -> Any:
    """Returns the user's content, if any was saved. With no tag, the newest whole checkpoint is loaded."""
    source = Folder(_path(path, checkpoint_dir_str)).find(None if tag is None else str(tag))
    if model is not None:
        _restore(model, _own_file(source / "model"), strict=strict)
    if optimizer is not None:
        state = _own_file(source / "optim")
        if not isinstance(optimizer, dict) and ("base_state" in state) != hasattr(
            optimizer, "base_optimizer"
        ):
            saved = "with" if "base_state" in state else "without"
            raise InputError(
                f"The checkpoint {source} does not match this optimizer", cause=f"it was saved {saved} ZeRO-1"
            )
        _restore(optimizer, state)
    if scheduler is not None:
        _restore(scheduler, files.read(source / "scheduler.pt", holds_objects=True))
    content = source / "user_content.pt"
    loaded = files.read(content, holds_objects=True) if content.exists() else None
    placement.barrier("checkpoint loaded")
    return loaded


def has_checkpoint(checkpoint_dir_str: FilePath) -> bool:
    return bool(Folder(checkpoint_dir_str).tags())


def finalize_checkpoint() -> None:
    """A save has ended when its call returns, so there is never anything to wait for."""


def saved_lora_config(config: lora.LoraConfig) -> Mapping[str, Any]:
    source = Folder(_path(config.lora_save_dir, None)).find(config.lora_load_tag)
    if (file := source / _LORA_CONFIG).exists():
        return parse_object(read_text(file, "LoRA config"), f"Invalid LoRA config: {file}")
    return _own_file(source / "model").get(lora.CONFIG_KEY, {})
