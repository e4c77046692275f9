"""Values in device memory, and the transfers between the host and the device."""

import time
import weakref
from typing import Any

import torch
from torch import Tensor

from localneuron import events
from localneuron.device.buffers import DeviceBuffer
from localneuron.frontends.torch.dtypes import TORCH_DTYPES, from_buffer, to_numpy, type_of
from localneuron.frontends.torch.lazy.cells import Cell, Leaf, ViewCell
from localneuron.frontends.torch.lazy.narrowing import held_types
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType
from localneuron.simulations import current_events, current_simulation


class DeviceData(Leaf):
    """A graph input that is already in device memory."""

    __slots__ = ("buffer", "holders", "is_pinned")

    def __init__(self, type: TensorType, buffer: DeviceBuffer) -> None:
        """The buffer's element type may be narrower than `type`'s."""
        Node.__init__(self, "parameter", (), type)
        self.buffer = buffer
        self.holders: list[weakref.ref[Cell | ViewCell]] = []  # The cells that had this value at some step.
        self.is_pinned = False  # A failed graph still needs it.

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        """The value as a CPU tensor. Do not write to it, or keep it: that prevents in-place updates."""
        dtype = TORCH_DTYPES[self.dtype]
        if not self.size:
            return torch.empty(self.shape, dtype=dtype, device="cpu")
        return from_buffer(self.buffer.filled()).to(dtype)

    def hold(self, cell: Cell | ViewCell) -> None:
        self.holders = [held for held in self.holders if self._is_in(held) and held() is not cell]
        self.holders.append(weakref.ref(cell))

    def _is_in(self, held: "weakref.ref[Cell | ViewCell]") -> bool:
        return (cell := held()) is not None and cell.value is self

    @property
    def is_wanted(self) -> bool:
        """Whether a tensor or a failed graph still needs this buffer, so that no step may reuse it."""
        return self.is_pinned or any(map(self._is_in, self.holders))


def upload(tensor: Tensor) -> Leaf:
    if tensor.is_meta:
        return Leaf(tensor.detach())
    type = type_of(tensor)
    return DeviceData(
        type,
        DeviceBuffer.upload(
            current_simulation().worker_core(), to_numpy(tensor), held_types().get(type.dtype)
        ),
    )


def download(leaf: Any) -> Tensor:
    started = time.perf_counter()
    data = leaf.data
    current_events().emit(events.Transfer(False, leaf.type.nbytes, time.perf_counter() - started))
    return data
