"""Tensors that stay in device memory between executions."""

import time
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from localneuron import events
from localneuron.device import ledger
from localneuron.device.cores import Core
from localneuron.device.ledger import Booking, Category
from localneuron.device.overlap import Background
from localneuron.errors import DeviceError, HostError
from localneuron.graph.types import ELEMENT_TYPES, NUMPY_TYPES, TensorType
from localneuron.host import xla


class DeviceBuffer:
    """A tensor in device memory, which is booked for as long as it lives. Without an array it is zeros."""

    __slots__ = ("__weakref__", "_booking", "array", "awaited_from", "type")

    def __init__(self, type: TensorType, array: xla.Buffer | None = None) -> None:
        self.type, self.array = type, array
        self.awaited_from: Background | None = None  # While an execution there is to give it its array.
        self._booking: Booking | None = None

    def __del__(self) -> None:
        if self._booking is not None:
            self._booking.release()

    @classmethod
    def allocate(cls, core: Core, type: TensorType) -> "DeviceBuffer":
        buffer = cls(type)
        buffer._booking = ledger.book(core, "Device tensors", {Category.TENSORS: type.nbytes})
        return buffer

    @classmethod
    def upload(cls, core: Core, array: np.ndarray, dtype: str | None = None) -> "DeviceBuffer":
        """Copy an array to the device, rounding it to `dtype` if that is given."""
        started = time.perf_counter()
        buffer = cls.allocate(core, TensorType(array.shape, dtype or ELEMENT_TYPES[array.dtype]))
        with np.errstate(all="ignore"):
            buffer.array = xla.owned_copy(array.astype(NUMPY_TYPES[buffer.type.dtype], copy=False))
        core.events.emit(
            events.Transfer(True, buffer.type.nbytes, time.perf_counter() - started, array.shape)
        )
        return buffer

    def inherit(self, donor: "DeviceBuffer") -> None:
        """Take over the memory of an input that an execution overwrote."""
        self._booking, donor._booking = donor._booking, None

    def filled(self) -> xla.Buffer:
        if background := self.awaited_from:
            background.wait()
        if self.awaited_from:
            raise HostError(
                "This tensor has no value",
                cause="the step that was computing it failed, with an error that was raised earlier",
                fix="Load the last checkpoint.",
            )
        if self.array is None:
            return xla.from_numpy(np.zeros(self.type.shape, NUMPY_TYPES[self.type.dtype]))
        if self.array.is_deleted():
            raise DeviceError(
                "Attempting to access XLA data that has been deleted",
                cause="a step that was updating this tensor in place failed, or ran on another thread",
                fix="Load the last checkpoint, or set XLA_ENABLE_PARAM_ALIASING=0 to keep old values.",
            )
        return self.array


def awaited(
    background: Background, buffers: Sequence[DeviceBuffer]
) -> Callable[[Sequence[xla.Buffer]], None]:
    """Mark buffers as pending, and return the function that fills them. It holds them only weakly."""
    for buffer in buffers:
        buffer.awaited_from = background
    references = list(map(weakref.ref, buffers))

    def deliver(arrays: Sequence[xla.Buffer]) -> None:
        for reference, array in zip(references, arrays, strict=False):
            if (buffer := reference()) is not None:
                buffer.array, buffer.awaited_from = array, None

    return deliver
