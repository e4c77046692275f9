"""The caching allocator: it takes segments from the ledger for its blocks, or raises the device's error."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from localneuron import differences
from localneuron.device import ledger
from localneuron.device.cores import Core
from localneuron.device.ledger import Booking, Category
from localneuron.device.memory_report import format_bytes
from localneuron.errors import DeviceError
from localneuron.frontends.torch.native import runtime
from localneuron.frontends.torch.native.blocks import Block, Heap, Sizes
from localneuron.locks import fork_safe
from localneuron.settings import native_torch as settings
from localneuron.status import NrtError, Status


class OutOfMemoryError(DeviceError, torch.OutOfMemoryError):
    """The device has no room for a tensor."""


_OUT_OF_MEMORY = differences.Refusal(
    "A tensor for which the `neuron` device has no room raises `torch.OutOfMemoryError`. AWS does not "
    "document the type, and the wording is ours.",
    raises=OutOfMemoryError,
)
_OTHER_KEYS = differences.IgnoredOption(
    "Keys of `TORCH_NEURONX_SEGMENT_ALLOCATOR_CONFIG` other than the sizes of blocks and segments",
    "They change only how the allocator reuses memory.",
)


def _sizes() -> Sizes:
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
    return sizes


class Allocator:
    """One simulation's heaps."""

    def __init__(self, _: object) -> None:
        self._sizes, self._lock = _sizes(), fork_safe(threading.RLock())
        self._heaps: dict[int, Heap] = {}
        self._bookings: dict[Block, Booking] = {}  # By a segment's first block.
        # A finalizer may run in the middle of `take`, so it only leaves its device and block here.
        self.released: deque[tuple[int, Block]] = deque()
        self.history: Callable[[str, int, int, int], None] | None = None  # Action, device, address, size.

    def _settle(self) -> None:
        while self.released:
            device, block = self.released.popleft()
            if self.history:
                self.history("free", device, block.address, block.requested)
            self._heaps[device].give_back(block)

    @contextmanager
    def opened(self, device: int) -> Iterator[Heap]:
        with self._lock:
            self._settle()
            yield self._heaps.get(device) or self._heaps.setdefault(device, Heap(self._sizes))

    def take(self, device: int, requested: int) -> Block:
        with self._lock:
            if self.released:
                self._settle()
            heap = self._heaps.get(device)
            block = (heap and heap.take(requested)) or self._take_from_new_segment(device, requested)
            if self.history:
                self.history("alloc", device, block.address, requested)
            return block

    def _take_from_new_segment(self, device: int, requested: int) -> Block:
        sizes = {Category.TENSORS: self._sizes.segment(requested)}
        booking = self.book(device, runtime.current().core(device), "Device tensors", sizes, requested)
        with self.opened(device) as heap:
            self._bookings[segment := heap.add_segment(requested)] = booking
            if self.history:
                self.history("segment_alloc", device, segment.address, segment.size)
            return heap.take(requested) or self._take_from_new_segment(device, requested)

    def book(
        self, device: int, core: Core, owner: str, sizes: dict[Category, int], requested: int
    ) -> Booking:
        with self.opened(device) as heap:
            if sum(sizes.values()) > ledger.free_bytes(core) and settings.OOM_RECOVERY.get():
                heap.retries += 1
                self.empty_cache()
            try:
                return ledger.book(core, owner, sizes)
            except NrtError as error:
                if error.status != Status.RESOURCE:
                    raise
                heap.failures += 1
                if self.history:
                    self.history("oom", device, 0, requested)
                text = f"Neuron out of memory. Tried to allocate {format_bytes(requested)} on neuron:{device}"
                raise _OUT_OF_MEMORY.error(
                    f"{error.text}\n{text}", cause=error.cause, fix=error.fix
                ) from None

    def empty_cache(self) -> None:
        with self._lock:
            self._settle()
            for device, heap in self._heaps.items():
                for segment in heap.drop_free_segments():
                    self._bookings.pop(segment).release()
                    if self.history:
                        self.history("segment_free", device, segment.address, segment.size)


def current() -> Allocator:
    return runtime.current().simulation.cache(Allocator)


def book(device: int, core: Core, owner: str, sizes: dict[Category, int], requested: int) -> Booking:
    """Book memory beside the tensors, after freeing the unused segments if there is too little."""
    return current().book(device, core, owner, sizes, requested)


def empty_cache() -> None:
    """Free the segments that hold no tensor."""
    current().empty_cache()
