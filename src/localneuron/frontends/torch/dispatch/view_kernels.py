"""Kernels for the operators that make views, and for `resize_` and `set_`.

As in torch-xla, every tensor looks contiguous, so a view keeps its true strides in its cell. Tensors show
their strides only inside a fragment, because PyTorch's decompositions are written for strided memory.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch import patches, private
from localneuron.frontends.torch.dispatch.rules import Stack
from localneuron.frontends.torch.dtypes import element_type
from localneuron.frontends.torch.lazy import live, recording, step, views
from localneuron.frontends.torch.lazy.cells import Cell, ViewCell, ViewStep, register_aliased_copy
from localneuron.frontends.torch.lazy.data import upload
from localneuron.frontends.torch.lazy.tensor import (
    cell,
    is_lazy,
    read,
    resize,
    view_of,
    with_cell,
    with_steps,
    wrap,
)
from localneuron.frontends.torch.lazy.views import View
from localneuron.frontends.torch.private import aten
from localneuron.graph import ops
from localneuron.graph.types import TensorType

_native = {
    op: private.metadata_kernel(op)
    for op in (
        *(aten.as_strided.default, aten.as_strided_.default, aten.unfold.default),
        *(aten.split_with_sizes.default, aten.view.default, aten.view.dtype),
    )
}


def _steps_to(steps: tuple[ViewStep, ...], dtype: str, view: View) -> tuple[ViewStep, ...]:
    """Extend a tensor's chain of views by `view`, which is relative to its own strides and offset."""
    if steps and steps[-1].view.is_dense:  # Its offset is true, so the view may reach beyond it.
        return *steps[:-1], ViewStep(view, dtype)
    if steps and steps[-1].dtype == dtype and (whole := views.compose(steps[-1].view, view)):
        return *steps[:-1], ViewStep(whole, dtype)
    return *steps, ViewStep(view, dtype)


def _view(
    tensor: Tensor, source: Cell | ViewCell, steps: tuple[ViewStep, ...], is_copy: bool = False
) -> Tensor:
    """Make a view of a tensor, whose cell is `source`. With `is_copy`, the CPU would have made a copy."""
    if torch.is_inference_mode_enabled() and not tensor.is_inference():
        Stack.rules.check_view_in_inference_mode()
        with torch.inference_mode(False):
            return _view(tensor, source, steps, is_copy)
    content = ViewCell(source.base, steps, source.lineage)
    if is_copy:
        register_aliased_copy(content)
    result = with_steps(tensor, content)
    patches.keep_from_autograd(result)
    return result


def as_strided(self: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Tensor:
    if recording.is_lowering():
        return _native[aten.as_strided.default](self, size, stride, offset)
    source, start = cell(self), self.storage_offset() if offset is None else offset
    steps = _strided(source.base.value.type, source.steps, self.dtype, tuple(size), tuple(stride), start)
    return _view(self, source, steps)


@lru_cache(maxsize=4096)
def _strided(
    stored: TensorType, steps: tuple[ViewStep, ...], dtype: torch.dtype, *layout: Any
) -> tuple[ViewStep, ...]:
    view, outer = View(*layout), steps[:-1] if steps and steps[-1].view.is_dense else steps
    _check_bounds(view, (outer[-1] if outer else stored).nbytes // dtype.itemsize)
    return _steps_to(steps, element_type(dtype), view)


def _check_bounds(view: View, total: int) -> None:
    torch.empty(0, device="meta").as_strided(*view)  # Checks the arguments.
    last = view.offset + sum((size - 1) * stride for size, stride in zip(*view[:2], strict=True))
    if last >= total and 0 not in view.sizes:
        raise RuntimeError(
            f"setStorage: sizes {list(view.sizes)}, strides {list(view.strides)} and storage offset "
            f"{view.offset} are out of bounds for storage of {total} elements"
        )


def as_strided_(self: Tensor, size: Sequence[int], stride: Sequence[int], offset: Any = None) -> Tensor:
    view = View(tuple(size), tuple(stride), 0)
    if recording.is_lowering() or (view.covers(self.numel()) and offset in (None, self.storage_offset())):
        return _native[aten.as_strided_.default](self, size, stride, offset)
    self.data = as_strided(self, size, stride, offset)
    return self


def view(self: Tensor, size: Sequence[int]) -> Tensor:
    if recording.is_lowering():
        if self.is_contiguous():
            return _native[aten.view.default](self, size)
        return _strided_reshape(self, size)
    before = (source := cell(self)).steps
    steps = _reshaped(before, self.dtype, tuple(size), self.numel(), self.storage_offset())
    if len(steps) == (len(before) or 1) or before[-1].dtype != steps[-1].dtype:
        return _view(self, source, steps)
    return _unsafe_view(self, size) if before[-1].view.is_expanded else _view(self, source, steps, True)


@lru_cache(maxsize=4096)
def _reshaped(
    steps: tuple[ViewStep, ...], dtype: torch.dtype, size: tuple[int, ...], count: int, offset: int
) -> tuple[ViewStep, ...]:
    return _steps_to(steps, element_type(dtype), views.row_major(_resolved(size, count), offset))


def _strided_reshape(self: Tensor, size: Sequence[int]) -> Tensor:
    """Reshape inside a decomposition, whose `view` may fail only because our results are row-major."""
    try:
        return _native[aten.view.default](self, size)
    except RuntimeError:
        source, dtype = cell(self), element_type(self.dtype)
        content = ViewCell(source.base, (*source.steps, ViewStep(view_of(self), dtype)), ())
        return with_cell(private.data_less_tensor(_resolved(tuple(size), self.numel()), self.dtype), content)


@lru_cache(maxsize=4096)
def _resolved(size: tuple[int, ...], count: int) -> tuple[int, ...]:
    return tuple(torch.empty(count, device="meta").view(size).shape)


def _unsafe_view(self: Tensor, size: Sequence[int]) -> Tensor:
    """Reshape a temporary, whose result needs no base."""
    return wrap(ops.reshape(read(self), _resolved(tuple(size), self.numel())))


def _after_graph_break(op: private.Op, counter: str) -> Callable[..., Tensor]:
    """Make the kernel of a view that torch-xla takes on the CPU."""

    def kernel(self: Tensor, *args: Any) -> Tensor:
        result = _native[op](self, *args)
        Stack.rules.check_view(op, self, *args)
        if live.state.is_tracking:
            Stack.rules.break_graph(counter, [self])
            if isinstance(content := cell(result), ViewCell) and content is not cell(self):
                content.value = upload(op(step.fetch(self), *args))
        return result

    return kernel


def split_with_sizes(self: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    parts = _native[aten.split_with_sizes.default](self, sizes, dim)
    Stack.rules.check_view(aten.split_with_sizes.default, self, sizes, dim)
    return parts


_FOREIGN_STORAGE = differences.Refusal(
    "`set_` takes a whole tensor on the device, and no storage, offset or CPU tensor.",
    "real library",
    fix="Use x.set_(y) or x.data = y, where y is on the device.",
)

_native_slice = private.metadata_kernel(aten.slice.Tensor)


def resize_(self: Tensor, size: Sequence[int], **_: Any) -> Tensor:
    sizes = tuple(torch.empty(size, device="meta").shape)  # Checks the sizes.
    if self.shape == sizes:
        return self
    Stack.rules.check_view(aten.resize_.default, self, sizes)
    resize(self, sizes)
    return self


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
    Stack.rules.check_view(aten.slice.Tensor, self, dim, start, end)
    return sliced


KERNELS: dict[private.Op, Callable[..., Any]] = {
    aten.as_strided.default: as_strided,
    aten.as_strided_.default: as_strided_,
    aten.split_with_sizes.default: split_with_sizes,
    aten.unfold.default: _after_graph_break(aten.unfold.default, "aten::unfold_copy"),
    aten.view.default: view,
    aten.view.dtype: _after_graph_break(aten.view.dtype, "aten::view_copy.dtype"),
    aten._unsafe_view.default: _unsafe_view,
    aten._reshape_alias.default: as_strided,
    aten.resize_.default: resize_,
    aten.set_.default: set_,
    aten.set_.source_Tensor: set_,
    aten.set_.source_Storage_storage_offset: _set_storage,
    aten.slice.Tensor: slice_,
}
