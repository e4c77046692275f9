"""The caching allocator's segments, which are booked in the ledger. `csrc/allocator.h` has the blocks."""

import ctypes
import warnings
from typing import NamedTuple

import torch

from localneuron import differences
from localneuron.device import ledger
from localneuron.device.cores import Core
from localneuron.device.ledger import Booking, Category
from localneuron.device.memory_report import format_bytes
from localneuron.errors import DeviceError
from localneuron.frontends.torch.native import backend, runtime, snapshots
from localneuron.settings import native_torch as settings
from localneuron.status import NrtError, Status

MiB = 2**20


class OutOfMemoryError(DeviceError, torch.OutOfMemoryError):
    """The device has no room for a tensor."""


_OUT_OF_MEMORY = differences.Refusal(
    "A tensor for which the `neuron` device has no room raises `torch.OutOfMemoryError`. AWS does not "
    "document "
    "the type, and the wording is ours.",
    raises=OutOfMemoryError,
)


class Sizes(NamedTuple):
    """In bytes, under the keys of `TORCH_NEURONX_SEGMENT_ALLOCATOR_CONFIG`."""

    kPoolBoundary: int = MiB
    kSmallSegmentSize: int = 2 * MiB
    kMediumSegmentSize: int = 64 * MiB
    kMediumThreshold: int = 16 * MiB
    kSegmentAlignment: int = 2 * MiB
    kMinRoundedSize: int = 256
    kRoundupPower2Divisions: int = 4
    kMaxSplitSizeBytes: int = 2**62


_OTHER_KEYS = differences.IgnoredOption(
    "Keys of `TORCH_NEURONX_SEGMENT_ALLOCATOR_CONFIG` other than the sizes of blocks and segments",
    "They change only how the allocator reuses memory.",
)

_segments: dict[tuple[int, int, int], Booking] = {}  # By device, address and size.


def configure() -> None:
    sizes, name = Sizes(), settings.ALLOCATOR_CONFIG.name
    for entry in filter(None, map(str.strip, settings.ALLOCATOR_CONFIG.get().split(","))):
        key, _, value = map(str.strip, entry.partition("="))
        if not (value.isascii() and value.isdecimal() and len(value) < 19 and int(value)):
            warnings.warn(f"{name}: ignoring {entry!r}, which is not key=bytes", stacklevel=1)
        elif key in Sizes._fields:
            sizes = sizes._replace(**{key: int(value)})
        else:
            warnings.warn(f"{name}: ignoring the key {key!r}", stacklevel=1)
            _OTHER_KEYS.note(f"{key} in {name}")
    backend.call("set_sizes", (ctypes.c_int64 * len(sizes))(*sizes))


def book(device: int, core: Core, owner: str, sizes: dict[Category, int], requested: int) -> Booking:
    """Book memory, after freeing the unused segments if there is too little."""
    if sum(sizes.values()) > ledger.free_bytes(core) and settings.OOM_RECOVERY.get():
        backend.call("count_shortage", device, False)
        empty_cache()
    try:
        return ledger.book(core, owner, sizes)
    except NrtError as error:
        if error.status != Status.RESOURCE:
            raise
        backend.call("count_shortage", device, True)
        snapshots.note("oom", device, 0, requested)
        text = f"Neuron out of memory. Tried to allocate {format_bytes(requested)} on neuron:{device}"
        raise _OUT_OF_MEMORY.error(f"{text}\n{error.text}", cause=error.cause, fix=error.fix) from None


def reserve(device: int, requested: int, size: int) -> None:
    """Add a segment of `size` bytes, for a tensor of `requested` bytes that fits in no other."""
    core = runtime.current().core(device)
    booking = book(device, core, "Device tensors", {Category.TENSORS: size}, requested)
    address = backend.call("add_segment", device, requested, size)
    _segments[device, address, size] = booking
    snapshots.note("segment_alloc", device, address, size)


def empty_cache() -> None:
    """Free the segments that hold no tensor."""
    for segment in list(_segments):
        if backend.call("drop_segment", *segment):
            _segments.pop(segment).release()
            snapshots.note("segment_free", *segment)
