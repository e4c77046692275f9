"""The operators that change which elements of a storage a tensor shows: `resize_`, `set_` and `slice`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from localneuron import differences, settings
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import callers
from localneuron.frontends.torch.lazy.tensor import is_lazy, resize

aten = torch.ops.aten

_FUNCTIONALIZED_VIEW = differences.Refusal(
    "Under `XLA_DISABLE_FUNCTIONALIZATION=0`, a view cannot grow, and `out=` cannot change a slice's rank.",
    "real library",
    fix="Give the view the shape that it needs when you make it.",
)
_RESIZED_VIEW = differences.DeviceFault(
    "When `out=` or `resize_` changes how many elements a view has, torch-xla loses the write or zeroes "
    "elements of the viewed tensor. Here the view is resized as in PyTorch.",
    "real library",
    fix="Give the view the shape that it needs when you make it.",
    is_certain=True,
)
_FOREIGN_STORAGE = differences.Refusal(
    "`set_` takes a whole tensor on the device, and no storage, offset or CPU tensor.",
    "real library",
    fix="Use x.set_(y) or x.data = y, where y is on the device.",
)
_SLICE_BEFORE_START = differences.Refusal(
    "A slice cannot count back past the start of a dimension, as in `x[-9:]` on five elements. Where "
    "transformers' sliding-window cache does so, a plain run warns and goes on.",
    "real library",
    fix="Limit the bound, as in x[-min(n, len(x)):].",
)

_native_slice = private.metadata_kernel(aten.slice.Tensor)


def resize_(self: Tensor, size: Sequence[int], **_: Any) -> Tensor:
    sizes = tuple(torch.empty(size, device="meta").shape)  # Checks the sizes.
    if self.shape == sizes:
        return self
    if private.viewed_tensor(self) is not None and math.prod(sizes) != self.numel():
        cause = f"a view of shape {list(self.shape)} is resized to {list(sizes)}"
        if settings.DISABLE_FUNCTIONALIZATION.get():
            _RESIZED_VIEW.report("On the device, the viewed tensor gets wrong values here", cause=cause)
        elif math.prod(sizes) > self.numel():
            _FUNCTIONALIZED_VIEW.refuse("Attempted to resize a view tensor to a larger size", cause=cause)
    resize(self, sizes)
    return self


def resize_output(out: Tensor, sizes: tuple[int, ...]) -> None:
    """Give an `out=` argument the shape of its result."""
    viewed = private.viewed_tensor(out) if is_lazy(out) else None
    is_slice = viewed is not None and viewed.dim() == out.dim() and viewed.shape != out.shape
    if is_slice and out.dim() != len(sizes) and not settings.DISABLE_FUNCTIONALIZATION.get():
        text = "Error while lowering: xla::unselect: The rank of the operand and the update must match"
        cause = f"out= is a slice of shape {list(out.shape)}, and the result has shape {list(sizes)}"
        _FUNCTIONALIZED_VIEW.refuse(text, cause=cause)
    out.resize_(sizes)


def set_(self: Tensor, source: Tensor | None = None) -> Tensor:
    if source is not None and not (is_lazy(self) and is_lazy(source)):
        cause = "set_ got one tensor on the device, and one on the CPU"
        raise _FOREIGN_STORAGE.error("Check failed: xtensor", cause=cause)
    self.data = self.new_empty(0) if source is None else source
    return self


def _set_storage(*_: Any) -> Tensor:
    text = 'Attempted to set the storage of a tensor on device "cpu" to a storage on different device "xla:0"'
    raise _FOREIGN_STORAGE.error(text, cause="a device tensor has no storage that set_ can use")


def slice_(
    self: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    sliced = _native_slice(self, dim, start, end, step)
    bound = min(start or 0, end or 0)
    if bound < 0 and 0 < (size := self.shape[dim]) < -bound and (file := callers.program_file()):
        text = f"Value out of range (expected to be in range of [{-size}, {size - 1}], but got {bound})"
        cause = f"a slice counts back {-bound} elements in a dimension of {size}, which only PyTorch allows"
        if file.endswith("transformers/cache_utils.py"):
            # The versions of transformers that the manual's examples use have no such slice.
            fix = "The sequence is shorter than the sliding window. Pass use_cache=False, or a static cache."
            _SLICE_BEFORE_START.tolerate(text, cause=cause, fix=fix)
        else:
            _SLICE_BEFORE_START.refuse(text, cause=cause)
    return sliced


KERNELS: dict[private.Op, Callable[..., Any]] = {
    aten.resize_.default: resize_,
    aten.set_.default: set_,
    aten.set_.source_Tensor: set_,
    aten.set_.source_Storage_storage_offset: _set_storage,
    aten.slice.Tensor: slice_,
}
