"""Make, read and write lazy tensors. Each is a plain `Tensor` with no data, whose storage has a `Cell`."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch import private
from localneuron.frontends.torch.dtypes import TORCH_DTYPES, element_type, to_numpy
from localneuron.frontends.torch.lazy import views
from localneuron.frontends.torch.lazy.cells import Cell, Leaf, ViewCell, ViewStep, reinterpreted
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import itemsize

_MAX_LITERAL = 64  # Elements. A tensor this small is written into the graph itself.


def is_lazy(value: Any) -> bool:
    """Whether `value` is a tensor on the device."""
    return getattr(value, "is_xla", False)


def cell(tensor: Tensor) -> Cell | ViewCell:
    """Return the cell that holds a device tensor's value."""
    storage: Any = tensor.untyped_storage()
    return storage.cell


def with_cell(tensor: Tensor, content: Cell | ViewCell) -> Tensor:
    storage: Any = tensor.untyped_storage()
    storage.cell = content
    return tensor


def wrap(value: Node) -> Tensor:
    """Make a device tensor whose value is this graph node."""
    shape, dtype = value.type
    return with_cell(private.data_less_tensor(shape, TORCH_DTYPES[dtype]), Cell(value))


def zeros_strided(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Tensor:
    tensor = private.data_less_tensor(sizes, TORCH_DTYPES[dtype], strides)
    return with_cell(
        tensor, Cell(ops.full((tensor.untyped_storage().nbytes() // itemsize(dtype),), 0, dtype))
    )


def snapshot(data: Tensor) -> Node:
    """Copy a CPU tensor into the graph, so that later writes to the tensor do not change it."""
    if data.numel() <= _MAX_LITERAL and not data.is_meta:
        return ops.literal(to_numpy(data))
    return Leaf(data.detach().clone())


def view_of(tensor: Tensor) -> views.View:
    return views.View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _within(tensor: Tensor, whole: Node) -> views.View:
    """Locate a tensor in its cell. Only inside a decomposition can it be a part, or in another order."""
    if tensor.is_contiguous() and tensor.numel() == whole.size:
        return views.row_major(tuple(tensor.shape))
    return view_of(tensor)


def _with_flags_applied(tensor: Tensor, value: Node) -> Node:
    """Apply the flags that `conj` and `_neg_view` set on a view. Each is its own inverse."""
    if tensor.is_conj():
        value = ops.custom_call("aten::conj", [value], [value.type])[0]
    return ops.unary("negate", value) if tensor.is_neg() else value


def read(tensor: Tensor) -> Node:
    """Return the graph node of a device tensor's current value."""
    source = tensor.untyped_storage().cell  # type: ignore[attr-defined]
    is_view = type(source) is ViewCell
    if copies := (source.base if is_view else source).copies:
        copies.check_read(source)
    value = source.value
    shape, dtype = value.type
    is_whole = shape == tensor.shape and TORCH_DTYPES[dtype] is tensor.dtype and tensor.is_contiguous()
    if not is_whole or (value.op == "reshape" and not is_view):  # Each use of a reshape gets its own line.
        whole = reinterpreted(value, element_type(tensor.dtype))
        value = views.read(whole, _within(tensor, whole))
    return _with_flags_applied(tensor, value) if tensor.is_conj() or tensor.is_neg() else value


def write(tensor: Tensor, value: Node) -> None:
    """Overwrite a device tensor in place. `value` must have the tensor's shape and dtype."""
    target, value = cell(tensor), _with_flags_applied(tensor, value)
    is_plain = tensor.is_contiguous() and not target.steps
    view = None if is_plain else target.steps[-1].view if tensor.is_contiguous() else view_of(tensor)
    if view and view.is_expanded and not views.reaches_base_of_expanded(value):
        tensor.data = wrap(value)
        return
    if copies := target.base.copies:
        copies.note_write(target)
    stored = target.value
    if stored.type != value.type or not tensor.is_contiguous():
        whole = reinterpreted(stored, value.dtype)
        value = views.write(whole, _within(tensor, whole), value)
    target.overwrite(value)


@lru_cache(maxsize=4096)
def _shown(view: views.View) -> views.View:
    return views.row_major(view.sizes, view.offset if view.is_dense else 0)


def with_steps(tensor: Tensor, content: ViewCell) -> Tensor:
    """Make the tensor of a view. It looks contiguous, and shows its true offset only if it really is."""
    sizes, strides, offset = _shown(content.steps[-1].view)
    result = private.data_less_tensor(sizes, tensor.dtype, strides, offset)
    return private.with_flags_of(tensor, with_cell(result, content))


def resize(tensor: Tensor, sizes: tuple[int, ...]) -> None:
    """Resize a tensor in row-major order. It goes on sharing its storage with its views."""
    source, dtype, count = cell(tensor), element_type(tensor.dtype), math.prod(sizes)
    base, steps, start = source.base, source.steps, int(tensor.storage_offset())
    if not tensor.is_contiguous():
        steps, start = (*steps, ViewStep(view_of(tensor), dtype)), 0
    elif steps and steps[-1].view.is_dense:
        steps = steps[:-1]
    stored = reinterpreted(base.along(steps), dtype)
    if (missing := start + count - stored.size) > 0:
        grown = ops.pad(ops.reshape(stored, (-1,)), 0, [0], [missing])
        grown = grown if start else ops.reshape(grown, sizes)
        if steps:
            base, steps = Cell(grown), ()
        else:
            base.overwrite(grown)
    if steps or start or missing < 0:
        last = ViewStep(views.row_major(sizes, start), dtype)
        tensor.data = with_steps(tensor, ViewCell(base, (*steps, last), source.lineage))
    else:
        whole = with_cell(private.data_less_tensor(sizes, tensor.dtype), base)
        tensor.data = private.with_flags_of(tensor, whole)


def on_host(tensor: Tensor, data: Tensor) -> Tensor:
    """Give `data`, which is a CPU copy of the tensor's cell, the tensor's shape and dtype."""
    flat = data.contiguous().view(-1)
    if not tensor.numel():
        return flat.new_empty(tensor.shape, dtype=tensor.dtype)
    if flat.dtype != tensor.dtype:
        flat = flat.view(torch.uint8)[: tensor.nbytes].view(tensor.dtype)
    return private.with_flags_of(tensor, flat[: tensor.numel()].view(tensor.shape))
