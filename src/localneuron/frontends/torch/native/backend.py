"""Device tensors and their memory. A device storage points at the bytes of a CPU storage, which it keeps."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from localneuron import system
from localneuron.frontends.torch import private
from localneuron.frontends.torch.native import allocator, runtime

NAME = "neuron"
DISPATCH_KEY = "PrivateUse1"
LARGEST_PICKLE = 2**26  # A dry run keeps this many bytes of a tensor in which ranks may exchange objects.

_C: Any = torch._C
_CPU = -1  # In place of a device's index.
_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_SET = private.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_storage_at = _C._construct_storage_from_data_pointer
_SMALLEST_MAPPING = 2**16
_MOST_KEPT_VIEWS = 8  # Of one storage.


class _Devices(dict[int, torch.device]):
    def __missing__(self, index: int) -> torch.device:
        return self.setdefault(index, torch.device("cpu") if index == _CPU else torch.device(NAME, index))


class _Seed(Tensor):
    """A wrapper subclass, which is the only way to make a tensor on a device that has no allocator."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any) -> Any:
        raise AssertionError(op)


class _Blanks(dict[tuple[int, torch.dtype], Tensor]):
    """An empty tensor for each device and dtype. Its `.data` is the quickest way to another."""

    def __missing__(self, key: tuple[int, torch.dtype]) -> Tensor:
        with _C._DisableTorchDispatch(), _C.DisableTorchFunction(), torch.inference_mode(False):
            if key[0] == _CPU:
                return self.setdefault(key, torch.empty(0, dtype=key[1], device="cpu"))
            seed = Tensor._make_wrapper_subclass(_Seed, (0,), dtype=key[1], device=_devices[key[0]])
            return self.setdefault(key, Tensor._make_subclass(Tensor, seed))


_devices, _blanks = _Devices(), _Blanks()


class Memory:
    """What a device storage holds: its bytes on the host, and its block of the allocator."""

    __slots__ = ("block", "device", "host", "released", "views")

    def __init__(self, device: int, nbytes: int, host: UntypedStorage | None = None) -> None:
        """The block comes first, so that a tensor too large for the device fails with the device's error."""
        self.block = None
        blocks = runtime.process.allocator or _start()
        self.device, self.released = device, blocks.released
        if nbytes:
            self.block = blocks.take(device, nbytes)
        self.host = _host_storage(nbytes) if host is None else host
        self.views: dict[tuple, Tensor] = {}  # CPU tensors on it, by dtype, shape, strides and offset.

    def __del__(self) -> None:
        if self.block:
            self.released.append((self.device, self.block))


def _start() -> allocator.Allocator:
    runtime.current().start()
    runtime.process.allocator = allocator.current()
    return runtime.process.allocator


def _host_storage(nbytes: int) -> UntypedStorage:
    if not runtime.process.shapes_only:
        return _C.StorageBase.__new__(UntypedStorage, nbytes)
    if nbytes < _SMALLEST_MAPPING:
        storage = _C.StorageBase.__new__(UntypedStorage, nbytes)
        ctypes.memset(storage.data_ptr(), 0, nbytes)
        return storage
    return torch.frombuffer(system.zero_pages(nbytes), dtype=torch.uint8).untyped_storage()


def storage_of(memory: Memory) -> UntypedStorage:
    host = memory.host
    storage = _storage_at(host.data_ptr(), _devices[memory.device], host.nbytes())
    storage.memory = memory
    return storage


def rebind(storage: Any, memory: Memory) -> None:
    """Give a storage other memory, in place, so that all its tensors follow."""
    memory.views.clear()  # Its bytes may have moved.
    storage._swap_data_ptr_(_storage_at(0, storage.device, 0))  # A swap needs one side to be empty.
    storage._swap_data_ptr_(storage_of(memory))
    storage.memory = memory


def resize(storage: UntypedStorage, nbytes: int) -> None:
    memory = Memory(storage.device.index, nbytes)
    kept = min(nbytes, storage.nbytes())
    if kept and (kept <= LARGEST_PICKLE or not runtime.process.shapes_only):
        ctypes.memmove(memory.host.data_ptr(), storage.data_ptr(), kept)
    rebind(storage, memory)


def lay_out(tensor: Tensor, storage: UntypedStorage, model: Tensor) -> Tensor:
    """Put a tensor on a storage, with the offset, sizes and strides of `model`."""
    _SET(_CPU_KEYS, tensor, storage, model.storage_offset(), model.shape, model.stride())
    return tensor


def is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu and value.device.type == NAME


def host_view(tensor: Tensor) -> Tensor:
    """Return a CPU tensor on a device tensor's own memory. It is no transfer, and has no gradient."""
    storage, view = tensor.untyped_storage(), _blanks[_CPU, tensor.dtype].data
    memory = getattr(storage, "memory", None)  # A slice of a storage has none, and only points into one.
    host = memory.host if memory else _storage_at(storage.data_ptr(), _devices[_CPU], storage.nbytes())
    if not host.nbytes() and tensor.numel():
        raise RuntimeError(
            "The tensor has a non-zero number of elements, but its data is not allocated: its storage has "
            "been resized to 0"
        )
    _SET(_CPU_KEYS, view, host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return private.with_flags_of(tensor, view) if tensor.is_conj() or tensor.is_neg() else view


def kept_view(tensor: Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Do `host_view` for a kernel that leaves the view's layout alone, so that later calls can share it."""
    memory = getattr(tensor.untyped_storage(), "memory", None)
    if memory is None or tensor.is_conj() or tensor.is_neg():
        return host_view(tensor)
    views, layout = memory.views, (dtype, shape, strides, tensor.storage_offset())
    if (view := views.get(layout)) is None:
        if len(views) >= _MOST_KEPT_VIEWS:
            views.clear()
        view = views[layout] = host_view(tensor)
    return view


def adopt(tensor: Tensor, device: int = -1) -> Tensor:
    """Make a CPU tensor's storage device memory, without a copy. Nothing else may go on using it."""
    host, device = tensor.untyped_storage(), runtime.process.index() if device < 0 else device
    memory = Memory(device, host.nbytes(), host)
    layout = dtype, shape, strides, offset = (
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
    )
    _SET(_CPU_KEYS, made := _blanks[device, dtype].data, storage_of(memory), offset, shape, strides)
    if tensor.is_conj() or tensor.is_neg():
        return private.with_flags_of(tensor, made)
    if not (tensor.is_inference() or tensor.requires_grad):  # Those could not be written to later.
        memory.views[layout] = tensor
    return made


def allocate_like(model: Tensor, device: int) -> Tensor:
    """Make an uninitialized device tensor with the layout of `model`, which is a meta tensor."""
    memory = Memory(device, model.untyped_storage().nbytes())
    if model.dtype is torch.int64 and not runtime.process.shapes_only:
        # Stale bytes would be reported as values beyond 32 bits when the tensor is written in part.
        ctypes.memset(memory.host.data_ptr(), 0, memory.host.nbytes())
    return lay_out(_blanks[device, model.dtype].data, storage_of(memory), model)
