"""Tensors that stay in device memory between executions, and the core that a lazy framework uses."""

import time
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from localneuron import events, settings
from localneuron.device import cores, ledger, overlap
from localneuron.device.cores import Core
from localneuron.device.ledger import Booking, Category
from localneuron.errors import DeviceError, HostError
from localneuron.graph.types import ELEMENT_TYPES, NUMPY_TYPES, TensorType
from localneuron.host import xla


def own_core() -> Core:
    """A training process has one core: that of its local rank, or if it is alone the first that is free."""
    if held := cores.acquired():
        return held[0]
    xla.check_process()
    if settings.NUM_DEVICES.get() == 0:
        raise DeviceError(
            "No XLA device is available",
            cause=f"{settings.NUM_DEVICES.name} is 0",
            fix="Unset it, or keep the tensors on the CPU.",
        )
    return cores.acquire(as_worker=True)[0]


class DeviceBuffer:
    """Its bytes are booked for as long as it lives. Until it is given an array, it holds zeros."""

    __slots__ = ("__weakref__", "_booking", "array", "is_awaited", "type")

    def __init__(self, type: TensorType, array: xla.Buffer | None = None) -> None:
        self.type, self.array = type, array
        self.is_awaited = False  # An execution in the background is to give it its array.
        self._booking: Booking | None = None

    def __del__(self) -> None:
        if self._booking is not None:
            self._booking.release()

    @classmethod
    def allocate(cls, type: TensorType) -> "DeviceBuffer":
        buffer = cls(type)
        buffer._booking = ledger.book(own_core(), "Device tensors", {Category.TENSORS: type.nbytes})
        return buffer

    @classmethod
    def upload(cls, array: np.ndarray, dtype: str | None = None) -> "DeviceBuffer":
        """A copy, rounded to `dtype` if that is given."""
        started = time.perf_counter()
        buffer = cls.allocate(TensorType(array.shape, dtype or ELEMENT_TYPES[array.dtype]))
        with np.errstate(all="ignore"):
            buffer.array = xla.owned_copy(array.astype(NUMPY_TYPES[buffer.type.dtype], copy=False))
        events.emit(events.Transfer(True, buffer.type.nbytes, time.perf_counter() - started, array.shape))
        return buffer

    def inherit(self, donor: "DeviceBuffer") -> None:
        """Take the place of the input that an execution overwrote."""
        self._booking, donor._booking = donor._booking, None

    def filled(self) -> xla.Buffer:
        if self.is_awaited:
            overlap.wait()
        if self.is_awaited:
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


def awaited(buffers: Sequence[DeviceBuffer]) -> Callable[[Sequence[xla.Buffer]], None]:
    """A function that gives them their arrays later. It keeps none of them alive."""
    for buffer in buffers:
        buffer.is_awaited = True
    references = list(map(weakref.ref, buffers))

    def deliver(arrays: Sequence[xla.Buffer]) -> None:
        for reference, array in zip(references, arrays, strict=False):
            if (buffer := reference()) is not None:
                buffer.array, buffer.is_awaited = array, False

    return deliver
