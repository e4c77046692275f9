"""Tensors on the `xla` device. They are plain tensors without data, whose value hangs on their storage.

Views therefore alias, and in-place writes show through them, exactly as PyTorch's own do.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch import private
from localneuron.frontends.torch.dtypes import TORCH_DTYPES, element_type, to_numpy, type_of
from localneuron.frontends.torch.lazy import live, tally, views
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import is_complex, itemsize

_LARGEST_LITERAL = 64  # Elements. A tensor this small is written into the graph itself.


class Leaf(Node):
    """A parameter whose value is known: a CPU tensor, or a meta tensor where only sizes matter."""

    __slots__ = ("__weakref__", "data")

    def __init__(self, data: Tensor) -> None:
        super().__init__("parameter", (), type_of(data))
        self.data = data


class Cell:
    """The elements of one storage, in row-major order."""

    __slots__ = ("__weakref__", "counters", "previous", "value")

    def __init__(self, value: Node) -> None:
        self.value = value
        self.previous: weakref.ref[Any] | None = None  # The device data that it last held.
        self.counters = None
        if live.state.is_watching:
            live.touch(self)
            self.counters = tally.counters
            self.counters["CreateXlaTensor"] += 1

    def __del__(self) -> None:
        if self.counters is not None:
            self.counters["DestroyXlaTensor"] += 1

    @property
    def base(self) -> "Cell":
        return self

    def overwrite(self, value: Node) -> None:
        if live.state.is_watching:
            if isinstance(self.value, Leaf):
                self.previous = weakref.ref(self.value)
            live.touch(self)
        self.value = value


class _ReshapedCell:
    """The storage of a `view` that strides cannot express. It reads and writes through the viewed tensor.

    Results here are always row-major, where the CPU's follow their operands' strides. So a `view` can work
    there and not here.
    """

    __slots__ = ("viewed",)

    def __init__(self, viewed: Tensor) -> None:
        self.viewed = viewed

    @property
    def value(self) -> Node:
        return read(self.viewed)

    @property
    def base(self) -> Cell:
        return cell(self.viewed).base

    def overwrite(self, value: Node) -> None:
        write(self.viewed, ops.reshape(value, self.viewed.shape))


def is_lazy(value: Any) -> bool:
    return getattr(value, "is_xla", False)


def cell(tensor: Tensor) -> Cell:
    storage: Any = tensor.untyped_storage()
    return storage.cell


def _with_cell(tensor: Tensor, content: Cell | _ReshapedCell) -> Tensor:
    storage: Any = tensor.untyped_storage()
    storage.cell = content
    return tensor


def wrap(value: Node) -> Tensor:
    return _with_cell(private.data_less_tensor(value.shape, TORCH_DTYPES[value.dtype]), Cell(value))


def zeros_strided(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Tensor:
    tensor = private.data_less_tensor(sizes, TORCH_DTYPES[dtype], strides)
    return _with_cell(
        tensor, Cell(ops.full((tensor.untyped_storage().nbytes() // itemsize(dtype),), 0, dtype))
    )


def row_major_alias(tensor: Tensor) -> Tensor:
    return _with_cell(
        private.data_less_tensor(tuple(tensor.shape), tensor.dtype), _ReshapedCell(tensor.detach())
    )


def snapshot(data: Tensor) -> Node:
    """A CPU tensor's present value, which later writes to it do not change."""
    if data.numel() <= _LARGEST_LITERAL and not data.is_meta:
        return ops.literal(to_numpy(data))
    return Leaf(data.detach().clone())


def _reinterpreted(value: Node, dtype: str) -> Node:
    """The same bytes as elements of another type, as `Tensor.view(dtype)` sees them."""
    if value.dtype == dtype:
        return value
    if is_complex(value.dtype) or is_complex(dtype):
        type = value.type._replace(shape=(value.type.nbytes // itemsize(dtype),), dtype=dtype)
        return ops.custom_call("aten::view_as_complex", [value], [type])[0]
    if value.dtype == "i1":
        return _reinterpreted(ops.convert(value, "ui8"), dtype)
    if dtype == "i1":
        return ops.convert(_reinterpreted(value, "ui8"), "i1")
    ratio = itemsize(dtype) // itemsize(value.dtype)
    if ratio > 1:
        flat = ops.reshape(value, (-1,))
        value = ops.reshape(ops.slice_dim(flat, 0, 0, flat.size // ratio * ratio), (-1, ratio))
    return ops.bitcast(value, dtype)


def _view_of(tensor: Tensor, base: Node) -> views.View | None:
    """None if the tensor is all of `base`, in order."""
    if tensor.is_contiguous() and tensor.numel() == base.size:
        return None
    return views.View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _with_flags_applied(tensor: Tensor, value: Node) -> Node:
    """`conj` and `_neg_view` only set a flag on a view. Each is its own inverse."""
    if tensor.is_conj():
        value = ops.custom_call("aten::conj", [value], [value.type])[0]
    return ops.unary("negate", value) if tensor.is_neg() else value


def read(tensor: Tensor) -> Node:
    value = _stored(tensor)
    return _with_flags_applied(tensor, value) if tensor.is_conj() or tensor.is_neg() else value


def _stored(tensor: Tensor) -> Node:
    stored, dtype = cell(tensor).value, element_type(tensor.dtype)
    if stored.type == (tensor.shape, dtype) and stored.op != "reshape" and tensor.is_contiguous():
        return stored
    base = _reinterpreted(stored, dtype)
    view = _view_of(tensor, base)
    return ops.reshape(base, tensor.shape) if view is None else views.read(base, view)


def write(tensor: Tensor, value: Node) -> None:
    """`value` must have the tensor's shape and type."""
    target, value = cell(tensor), _with_flags_applied(tensor, value)
    if target.value.type == value.type and tensor.is_contiguous():
        return target.overwrite(value)
    base = _reinterpreted(target.value, value.dtype)
    view = _view_of(tensor, base)
    if view is not None and view.is_expanded and not views.reaches_base_of_expanded(value):
        tensor.data = wrap(value)
    else:
        target.overwrite(value if view is None else views.write(base, view, value))


def resize(tensor: Tensor, sizes: tuple[int, ...]) -> None:
    """Give the tensor these sizes, in row-major order. It goes on sharing its storage with its views."""
    storage: Any = cell(tensor)
    dtype, count = element_type(tensor.dtype), math.prod(sizes)
    if not tensor.is_contiguous():
        # torch-xla has no strides, so it keeps the elements in the order in which the tensor shows them.
        tensor.data = row_major_alias(tensor)
        storage = cell(tensor)
    start = int(tensor.storage_offset())
    stored = _reinterpreted(storage.value, dtype)
    if (missing := start + count - stored.size) > 0:
        grown = ops.pad(ops.reshape(stored, (-1,)), 0, [0], [missing])
        if isinstance(storage, Cell):
            storage.overwrite(grown if start else ops.reshape(grown, sizes))
        else:
            storage = Cell(grown)
    whole = _with_cell(private.data_less_tensor((max(start + count, stored.size),), tensor.dtype), storage)
    resized = whole[start : start + count].view(sizes)
    tensor.data = private.with_flags_of(tensor, resized)


def on_host(tensor: Tensor, data_of: Callable[[Any], Tensor]) -> Tensor:
    """The same view of a CPU tensor, given that the storage's value is a leaf."""
    storage: Any = cell(tensor)
    whole = data_of(storage.value) if isinstance(storage, Cell) else on_host(storage.viewed, data_of)
    flat = whole.contiguous().view(-1)
    if flat.dtype != tensor.dtype:
        raw = flat.view(torch.uint8)
        flat = raw[: len(raw) // tensor.itemsize * tensor.itemsize].view(tensor.dtype)
    if not tensor.numel():
        return flat.new_empty(tensor.shape)
    viewed = flat.as_strided(tensor.shape, tensor.stride(), flat.storage_offset() + tensor.storage_offset())
    return private.with_flags_of(tensor, viewed)
