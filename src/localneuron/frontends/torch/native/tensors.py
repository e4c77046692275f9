"""The kernels that allocate, view, resize or move tensors, and so launch nothing of their own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from localneuron.frontends.torch import private
from localneuron.frontends.torch.native import backend, eager, runtime
from localneuron.frontends.torch.private import aten

_VIEWS = "_reshape_alias as_strided is_set_to unfold view view_as_complex view_as_real".split()
_on_metadata = {name: private.metadata_kernel(private.find_op(f"aten::{name}")) for name in _VIEWS}
_resize = private.metadata_kernel(aten.resize_.default)
_set = private.metadata_kernel(aten.set_.source_Storage_storage_offset)
_copy_by_parts: Any = private.composite_kernel(aten._to_copy.default)
_cast = eager.kernel_of(aten._to_copy.default)


def _allocating(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(*args: Any, device: Any = None, pin_memory: bool | None = None, **options: Any) -> Tensor:
        if pin_memory:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        index = runtime.process.index(device and device.index)
        return backend.allocate_like(make(*args, device="meta", **options), index)

    return kernel


def _grow(storage: UntypedStorage, model: Tensor) -> None:
    if (needed := model.untyped_storage().nbytes()) > storage.nbytes():
        backend.resize(storage, needed)


def _needing(self: Tensor, offset: int, size: Sequence[int], stride: Sequence[int] = ()) -> Tensor:
    """Return a meta tensor whose storage is just large enough for this layout."""
    blank = torch.empty(0, dtype=self.dtype, device="meta")
    dense = torch.empty(size, device="meta")
    reach = sum((n - 1) * step for n, step in zip(size, stride or dense.stride(), strict=True))
    return blank.new_empty(offset + reach + 1) if dense.numel() else blank


def resize_(self: Tensor, size: Sequence[int], **options: Any) -> Tensor:
    if self.shape != tuple(size):
        _grow(self.untyped_storage(), _needing(self, int(self.storage_offset()), size))
    _resize(self, size, **options)
    return self


def set_storage(
    self: Tensor, storage: UntypedStorage, offset: int, size: Sequence[int], stride: Sequence[int] = ()
) -> Tensor:
    if storage.device == self.device:
        _grow(storage, _needing(self, offset, size, stride))
    _set(self, storage, offset, size, stride)
    return self


def _set_tensor(self: Tensor, source: Tensor) -> Tensor:
    return set_storage(
        self, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride()
    )


def _to_copy(self: Any, *, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    """A cast is one operator. A move is a new tensor and a transfer, which has finished when it returns."""
    if torch.nn.parameter.is_lazy(self):  # Of a module such as `nn.LazyLinear`, which has no shape yet.
        return torch.empty(0, dtype=options.get("dtype") or self.dtype, device=device or self.device)
    if (
        backend.is_on_device(self)
        and device in (None, self.device)
        and options.get("layout") in (None, torch.strided)
    ):
        return _cast(self, **{name: options[name] for name in ("dtype", "memory_format") if name in options})
    source = (
        self if isinstance(self, Tensor) else torch.tensor(self, dtype=options.get("dtype"), device="cpu")
    )
    return _copy_by_parts(source, device=device, **options)


KERNELS: dict[str, Callable[..., Any]] = {
    **_on_metadata,
    "empty.memory_format": _allocating(torch.empty),
    "empty_strided": _allocating(torch.empty_strided),
    "_efficientzerotensor": torch.zeros,
    "_to_copy": _to_copy,
    "resize_": resize_,
    "set_": lambda self: _set_tensor(self, self.new_empty(0)),
    "set_.source_Tensor": _set_tensor,
    "set_.source_Storage": lambda self, x: set_storage(self, x, 0, [x.nbytes() // self.itemsize]),
    "set_.source_Storage_storage_offset": set_storage,
    "record_stream": lambda self, stream: None,
}


def can_assign_data(self: Tensor, data: Tensor) -> bool:
    """Let `x.data = y` move a dense tensor. `Module.to` then keeps each parameter, so tied ones stay tied."""
    with private.plain_dispatch():
        if {x.device.type for x in (self, data)} == {"cpu", backend.NAME}:
            return all(
                x.layout == torch.strided and not (x.is_quantized or x.is_nested) for x in (self, data)
            )
        return private.decompose(aten._has_compatible_shallow_copy_type.default, self, data)
