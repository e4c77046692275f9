"""Read and write Hugging Face checkpoints: safetensors or `.bin`, in one file or in several."""

import json
import os
import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from localneuron import files
from localneuron.errors import InputError
from localneuron.files.writing import FilePath
from localneuron.libraries import dry_run, extras

SAFETENSORS = "model.safetensors"
_LAYOUTS = SAFETENSORS, f"{SAFETENSORS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"
_SAFETENSORS_FILES = r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"
_COPY_AGAIN = "Download or save it again."


def _invalid(path: Path, cause: str) -> InputError:
    return InputError(f"Invalid checkpoint: {path}", cause=cause, fix=_COPY_AGAIN)


def read_file(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise extras.MissingFileError(f"Cannot find the checkpoint {path}", cause="no file has this name")
    if path.suffix != ".safetensors":
        try:
            state = torch.load(path, "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
            raise _invalid(path, f"it is damaged, or holds more than tensors ({error!s:.200})") from None
        if not isinstance(state, Mapping):
            raise _invalid(path, f"it holds a {type(state).__name__}, not a state dict")
        return dict(state)
    safetensors = extras.safetensors()

    def copy_of(name: str) -> Tensor:
        # Mapped anew for each tensor, so that the file's pages never add up in memory beside the copies.
        with safetensors.safe_open(path, "pt") as file:
            return file.get_tensor(name).clone()

    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
        return {name: copy_of(name) for name in names}
    except (safetensors.SafetensorError, OSError) as error:
        raise _invalid(path, f"it is damaged or cut short ({error})") from None


def has_weights(folder: FilePath) -> bool:
    return any(Path(folder, layout).exists() for layout in _LAYOUTS)


def safetensors_in(folder: FilePath) -> list[Path]:
    """List the safetensors files and the index that an earlier save left in `folder`."""
    return files.named(folder, _SAFETENSORS_FILES)


def exists(path: FilePath) -> bool:
    return os.path.isfile(path) or has_weights(path)


def _located(name: FilePath) -> Path:
    """Return a checkpoint's path. A model on the Hugging Face hub is downloaded, except in a dry run."""
    text = os.fspath(name)
    if os.path.exists(text) or os.path.isabs(text) or text.startswith(".") or text.count("/") > 1:
        return Path(text)
    for patterns in (["model*.safetensors*"], ["pytorch_model*.bin*"]):
        options = {"allow_patterns": ["config.json", *patterns], "local_files_only": dry_run.is_active()}
        folder = Path(extras.hub().snapshot_download(text, **options))
        if has_weights(folder):
            break
    return folder


def load_state_dict(state_dict_dir: FilePath) -> dict[str, Tensor]:
    """Load weights from a folder, a file or the Hugging Face hub."""
    folder = _located(state_dict_dir)
    keys = [folder] if folder.is_file() else [folder / layout for layout in _LAYOUTS]
    return files.read_consistently(lambda: keys, lambda: _read_layout(folder))


def _read_layout(folder: Path) -> dict[str, Tensor]:
    path = folder if folder.is_file() else next((folder / n for n in _LAYOUTS if (folder / n).exists()), None)
    if path is None:
        raise extras.MissingFileError(
            f"Can not find model.safetensors or pytorch_model.bin in {folder}",
            cause=f"it holds none of {', '.join(_LAYOUTS)}" if folder.is_dir() else "no folder has this name",
            fix="Name the checkpoint's folder. Without weights, use compile(dry_run=True) or check --dry.",
        )
    if path.suffix != ".json":
        return read_file(path)
    index = files.parse_object(files.read_text(path, "checkpoint index"), f"Invalid checkpoint: {path}")
    places = index.get("weight_map")
    if not isinstance(places, dict) or any(str(name) != Path(str(name)).name for name in places.values()):
        raise _invalid(path, "its weight_map must name files in the same folder")
    parts = (read_file(folder / str(name)) for name in sorted(set(map(str, places.values()))))
    return {name: tensor for part in parts for name, tensor in part.items()}


def write_file(state: Mapping[str, Tensor], path: Path, **metadata: str) -> None:
    """Write a safetensors file atomically."""
    # The format takes neither views nor tensors that share memory.
    owned = {name: x.detach().clone(memory_format=torch.contiguous_format) for name, x in state.items()}
    data = extras.safetensors().torch.save(owned, {"format": "pt", **metadata})
    with files.atomic_write(path) as file:
        file.write(data)


def save_state_dict_safetensors(
    state_dict: Mapping[str, Tensor], state_dict_dir: FilePath, max_shard_size: int | str = "10GB"
) -> None:
    split = extras.hub().split_torch_state_dict_into_shards(dict(state_dict), max_shard_size=max_shard_size)
    with files.atomic_update(state_dict_dir, lambda: safetensors_in(state_dict_dir)) as new:
        for name, keys in (split.filename_to_tensors or {SAFETENSORS: []}).items():
            write_file({key: state_dict[key] for key in keys}, new / name)
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            with files.atomic_write(new / _LAYOUTS[1]) as file:
                file.write(json.dumps(index).encode())


def save(state: Mapping[str, Tensor], path: FilePath) -> None:
    """Save into a folder as safetensors, or with `torch.save` if `path` names such a file."""
    if Path(path).suffix not in (".pt", ".pth", ".bin") or os.path.isdir(path):
        return save_state_dict_safetensors(state, path)
    files.make_folder(Path(path).parent)
    with files.atomic_write(path) as file:
        torch.save(state, file)


def prune_state_dict(state_dict: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: value for name, value in state_dict.items() if value is not None}
