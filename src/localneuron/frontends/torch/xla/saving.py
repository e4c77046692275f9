"""`xm.save` and `xser`: save checkpoints atomically, so an interrupted save keeps the previous one."""

import os
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from localneuron import differences, overlay
from localneuron.files import (
    atomic_update,
    atomic_write,
    make_folder,
    named,
    read_consistently,
    require_local,
)
from localneuron.frontends.torch.xla import devices, nested, steps, transfers, world

FilePath = str | os.PathLike[str]

differences.Harmless(
    "`xm.save` and `xser.save` replace a checkpoint only once the new one is whole. torch-xla writes in "
    "place, so a save that is killed there loses the old one.",
    "real library",
)


def _is_writer(master_only: bool, global_master: bool) -> bool:
    return not master_only or world.is_master_ordinal(local=not global_master)


def _write(data: Any, path: FilePath) -> None:
    overlay.note_zeros()  # A dry run may not even have initialised the weights.
    with atomic_write(path) as file:
        torch.save(data, file)


def save(
    data: Any, file_or_path: FilePath | IO[bytes], master_only: bool = True, global_master: bool = False
) -> None:
    """Save CPU copies with `torch.save`. Every worker computes its tensors, and only a master writes."""
    is_writer = _is_writer(master_only, global_master)
    data = transfers.to_cpu(data, convert=is_writer)
    if not is_writer:
        return
    if isinstance(file_or_path, str | os.PathLike):
        _write(data, file_or_path)
    else:
        torch.save(data, file_or_path)


class TensorReference:
    """A placeholder for the tensor in the file `<path>.tensors/tensor_<tid>.pt`."""

    __module__ = "torch_xla.utils.serialization"  # Checkpoints name the class, and are shared with the SDK.

    def __init__(self, tid: int) -> None:
        self.tid = tid


def tensors_folder(path: FilePath) -> str:
    return f"{os.fspath(path)}.tensors"


def tensor_file(folder: FilePath, tid: int) -> str:
    return os.path.join(folder, f"tensor_{tid:d}.pt")


def save_in_parts(data: Any, path: FilePath, master_only: bool = True, global_master: bool = False) -> None:
    """Save each device tensor to a file of its own, so that the host holds only one at a time."""
    require_local(path)
    if not _is_writer(master_only, global_master):
        transfers.to_cpu(data, convert=False)
        return
    path = Path(path)
    with atomic_update(path.parent, lambda: named(tensors_folder(path), r"tensor_\d+\.pt")) as new:
        folder = tensors_folder(new / path.name)

        def store(tensors: list[Tensor]) -> list[TensorReference]:
            steps.unlazy(tensors)
            for tid, tensor in enumerate(tensors):
                _write(transfers.moved(tensor, "cpu"), tensor_file(make_folder(folder), tid))
            return list(map(TensorReference, range(len(tensors))))

        _write(nested.replace(data, devices.is_xla_tensor, store), new / path.name)
    make_folder(tensors_folder(path))  # torch-xla leaves it even when it is empty.


def load_from_parts(path: FilePath) -> Any:
    """Load what `save_in_parts` saved, with CPU tensors."""

    def fetch(references: list[TensorReference]) -> list[Tensor]:
        return [torch.load(tensor_file(tensors_folder(path), each.tid)) for each in references]

    def read() -> Any:
        return nested.replace(torch.load(path), lambda value: isinstance(value, TensorReference), fetch)

    return read_consistently(lambda: [Path(path)], read)
