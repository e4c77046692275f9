"""Tensors, which are plain bytes, and named sets of them."""

import weakref
from enum import IntEnum
from typing import Any

import numpy as np

from localneuron import differences, system
from localneuron.device import ledger
from localneuron.errors import HostError
from localneuron.frontends.nrt.session import owned_core, owned_cores
from localneuron.simulations import current_simulation
from localneuron.status import NrtError, Status
from localneuron.targets.chips import GiB, MiB

differences.Matched(
    "Before 2.28, `nrt_tensor_allocate` refuses 4 GiB or more, where the real one's size overflows.", "manual"
)


class TensorPlacement(IntEnum):
    DEVICE = 0
    HOST = 1
    VIRTUAL = 2


def _size_limit(placement: TensorPlacement) -> int:
    if placement is TensorPlacement.HOST:
        return 4 * MiB
    return 2**63 if current_simulation().release.loads_tensors_over_4_gib else 4 * GiB


def invalid(cause: str, fix: str = "") -> NrtError:
    return NrtError(Status.INVALID, "NRT_INVALID", cause=cause, fix=fix)


class Tensor:
    def __init__(self, name: str, data: np.ndarray | None) -> None:
        self.name = name
        self._data = data

    @property
    def is_freed(self) -> bool:
        return self._data is None

    @property
    def data(self) -> np.ndarray:
        if self._data is None:
            raise invalid(f"the tensor {self.name!r} has been freed, or has no buffer attached")
        return self._data

    def part(self, offset: int, size: int) -> np.ndarray:
        if offset < 0 or size < 0 or offset + size > len(self.data):
            raise invalid(
                f"{size} bytes at offset {offset} lie outside the {len(self.data)} of {self.name!r}"
            )
        return self.data[offset : offset + size]


TensorSet = dict[str, Tensor]


def _bytes_of(buffer: Any) -> np.ndarray:
    if isinstance(buffer, np.ndarray) and buffer.flags.c_contiguous:
        return buffer.reshape(-1).view(np.uint8)
    try:
        return np.frombuffer(buffer, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise invalid(f"the buffer is no contiguous run of bytes ({error})") from None


def nrt_tensor_allocate(tensor_placement: int, logical_nc_id: int, size: int, name: str) -> Tensor:
    """Allocate a tensor of `size` bytes. Only the pages that are written take host memory."""
    core, release = owned_core(logical_nc_id), current_simulation().release
    if tensor_placement not in list(TensorPlacement):
        raise invalid(f"{tensor_placement!r} is no TensorPlacement")
    placement = TensorPlacement(tensor_placement)
    if placement is TensorPlacement.VIRTUAL and not release.has_virtual_tensors:
        raise invalid(f"Neuron {release.name} no longer has VIRTUAL tensors", "Allocate a DEVICE tensor.")
    if not 0 <= size < (limit := _size_limit(placement)):
        raise invalid(f"a {placement.name} tensor must be under {limit} bytes, not {size}")
    on_device = {ledger.Category.TENSORS: size} if placement is TensorPlacement.DEVICE else {}
    booking = ledger.book(core, name, on_device)
    try:
        pages = system.zero_pages(max(size, 1))
    except OSError as error:
        booking.release()
        raise HostError(f"Cannot reserve {size} bytes of addresses", cause=str(error.strerror)) from None
    weakref.finalize(pages, booking.release).atexit = False  # Slices keep the pages, and so the booking.
    return Tensor(name, np.frombuffer(pages, np.uint8, size))


def nrt_tensor_allocate_empty(name: str) -> Tensor:
    owned_cores()
    return Tensor(name, None)


def nrt_tensor_allocate_slice(tensor_source: Tensor, offset: int, size: int, name: str) -> Tensor:
    owned_cores()
    return Tensor(name, tensor_source.part(offset, size))


def nrt_tensor_attach_buffer(tensor: Tensor, buffer: Any, size: int | None = None) -> None:
    data = _bytes_of(buffer)
    if not data.flags.writeable:
        raise invalid("the buffer is read-only", "Attach a bytearray or a NumPy array.")
    tensor._data = Tensor(tensor.name, data).part(0, len(data) if size is None else size)


def nrt_tensor_free(tensor: Tensor) -> None:
    tensor._data = None


def nrt_tensor_get_size(tensor: Tensor) -> int:
    return 0 if tensor._data is None else len(tensor._data)


def nrt_tensor_get_va(tensor: Tensor) -> int:
    return tensor.data.ctypes.data


def nrt_tensor_read(tensor: Tensor, offset: int = 0, size: int | None = None) -> bytes:
    owned_cores()
    return tensor.part(offset, len(tensor.data) - offset if size is None else size).tobytes()


def nrt_tensor_write(tensor: Tensor, buf: Any, offset: int = 0, size: int | None = None) -> None:
    owned_cores()
    data = _bytes_of(np.ascontiguousarray(buf) if isinstance(buf, np.ndarray) else buf)
    size = len(data) if size is None else size
    tensor.part(offset, size)[:] = Tensor("the buffer", data).part(0, size)


def nrt_tensor_copy(src: Tensor, src_offset: int, dst: Tensor, dst_offset: int, size: int) -> None:
    owned_cores()
    dst.part(dst_offset, size)[:] = src.part(src_offset, size)


def nrt_tensor_memset(tensor: Tensor, offset: int, value: int, size: int) -> None:
    owned_cores()
    tensor.part(offset, size)[:] = value & 0xFF


def nrt_allocate_tensor_set() -> TensorSet:
    return {}


def nrt_destroy_tensor_set(tensor_set: TensorSet) -> None:
    tensor_set.clear()


def nrt_add_tensor_to_tensor_set(tensor_set: TensorSet, tensor_name: str, tensor: Tensor) -> None:
    tensor_set[tensor_name] = tensor


def nrt_get_tensor_from_tensor_set(tensor_set: TensorSet, tensor_name: str) -> Tensor:
    if tensor_name not in tensor_set:
        raise NrtError(Status.FAILURE, "NRT_FAILURE", cause=f"the set has no tensor called {tensor_name!r}")
    return tensor_set[tensor_name]
