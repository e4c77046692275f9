"""Checkpoints. A save that is interrupted leaves the one before it whole."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from localneuron.files import atomic_write, make_folder
from localneuron.frontends.torch.training import devices, nested, steps, transfers, world

FilePath = str | os.PathLike[str]


def _is_writer(master_only: bool, global_master: bool) -> bool:
    return not master_only or world.is_master_ordinal(local=not global_master)


def _write(data: Any, path: FilePath) -> None:
    with atomic_write(path) as file:
        torch.save(data, file)


def save(
    data: Any, file_or_path: FilePath | IO[bytes], master_only: bool = True, global_master: bool = False
) -> None:
    """`torch.save` of CPU copies. Every worker computes its tensors, and only a master writes."""
    is_writer = _is_writer(master_only, global_master)
    data = transfers.to_cpu(data, convert=is_writer)
    if not is_writer:
        return
    if isinstance(file_or_path, str | os.PathLike):
        _write(data, file_or_path)
    else:
        torch.save(data, file_or_path)


class TensorReference:
    """Stands for the tensor in the file `<path>.tensors/tensor_<tid>.pt`."""

    __module__ = "torch_xla.utils.serialization"  # Checkpoints name the class, and are shared with the SDK.

    def __init__(self, tid: int) -> None:
        self.tid = tid


def tensors_folder(path: FilePath) -> str:
    return f"{os.fspath(path)}.tensors"


def tensor_file(folder: FilePath, tid: int) -> str:
    return os.path.join(folder, f"tensor_{tid:d}.pt")


def _stored_ids(folder: Path) -> set[int]:
    matches = (re.fullmatch(r"tensor_(\d+)\.pt", name) for name in os.listdir(folder))
    return {int(match[1]) for match in matches if match}


def save_in_parts(data: Any, path: FilePath, master_only: bool = True, global_master: bool = False) -> None:
    """A file for each device tensor, so that the host holds only one of them at a time.

    The tensors take numbers that the last checkpoint does not use, and its files go only at the end.
    """
    if not _is_writer(master_only, global_master):
        transfers.to_cpu(data, convert=False)
        return
    folder = make_folder(tensors_folder(path))
    old = _stored_ids(folder)

    def store(tensors: list[Tensor]) -> list[TensorReference]:
        steps.unlazy(tensors)
        first = 0 if old.isdisjoint(range(len(tensors))) else max(old) + 1
        for tid, tensor in enumerate(tensors, first):
            _write(transfers.moved(tensor, "cpu"), tensor_file(folder, tid))
        return [TensorReference(first + offset) for offset in range(len(tensors))]

    _write(nested.replace(data, devices.is_xla_tensor, store), path)
    for tid in old:
        with suppress(FileNotFoundError):
            os.unlink(tensor_file(folder, tid))


def load_from_parts(path: FilePath) -> Any:
    """The value that `save_in_parts` stored, with CPU tensors."""

    def fetch(references: list[TensorReference]) -> list[Tensor]:
        return [torch.load(tensor_file(tensors_folder(path), each.tid)) for each in references]

    return nested.replace(torch.load(path), lambda value: isinstance(value, TensorReference), fetch)
