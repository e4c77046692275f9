"""Where a device tensor's value is kept: in a cell of its own, or in a view of another tensor's cell."""

import math
import weakref
from typing import Any, NamedTuple

from torch import Tensor

from localneuron.frontends.torch.dtypes import type_of
from localneuron.frontends.torch.lazy import live, tally, views
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import is_complex, itemsize


class Leaf(Node):
    """A parameter whose value is known: a CPU tensor, or a meta tensor where only sizes matter."""

    __slots__ = ("__weakref__", "data")

    def __init__(self, data: Tensor) -> None:
        super().__init__("parameter", (), type_of(data))
        self.data = data


class Step(NamedTuple):
    """One strided view of a row-major value, whose elements are read as `dtype`."""

    view: views.View
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.view.sizes) * itemsize(self.dtype)


class Cell:
    """The elements of one storage, in row-major order."""

    __slots__ = ("__weakref__", "copies", "counters", "previous", "value", "version")

    steps: tuple[Step, ...] = ()
    lineage: tuple[Any, ...] = ()

    def __init__(self, value: Node) -> None:
        self.value, self.version = value, 0
        self.previous: weakref.ref[Any] | None = None  # The device data that it last held.
        self.copies: Any = None  # An `AliasedCopies`, once a view stands where the CPU has a copy.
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

    def along(self, steps: tuple[Step, ...]) -> Node:
        value = self.value
        for view, dtype in steps:
            value = views.read(reinterpreted(value, dtype), view)
        return value

    def overwrite(self, value: Node) -> None:
        if live.state.is_watching:
            if isinstance(self.value, Leaf):
                self.previous = weakref.ref(self.value)
            live.touch(self)
        self.value = value
        self.version += 1


class ViewCell:
    """The storage of a view. It reads and writes through its base, and is computed apart from that."""

    __slots__ = ("__weakref__", "_computed", "base", "lineage", "steps", "version")

    previous = None

    def __init__(self, base: Cell, steps: tuple[Step, ...], lineage: tuple[Any, ...]) -> None:
        self.base, self.steps = base, steps
        self.lineage = lineage  # The `AliasedCopy` of each view on the way that the CPU would have copied.
        self._renew()

    def _renew(self) -> None:
        self.version = self.base.version
        self._computed: Node | None = None
        if live.state.is_watching:
            live.touch(self)

    @property
    def is_stale(self) -> bool:
        """Its base has been written since. A step then leaves it alone."""
        return self.version != self.base.version

    @property
    def is_reshape(self) -> bool:
        view, value = self.steps[0].view, self.base.value
        return len(self.steps) == 1 and self.steps[0].dtype == value.dtype and view.covers(value.size)

    @property
    def value(self) -> Node:
        if self._computed is not None and not self.is_stale:
            return self._computed
        self._computed = None
        return self.base.along(self.steps)

    @value.setter
    def value(self, computed: Node) -> None:
        self.version, self._computed = self.base.version, computed

    def overwrite(self, value: Node) -> None:
        for count in reversed(range(len(self.steps))):
            view, dtype = self.steps[count]
            whole = reinterpreted(self.base.along(self.steps[:count]), dtype)
            value = views.write(whole, view, ops.reshape(reinterpreted(value, dtype), view.sizes))
        self.base.overwrite(value)
        self._renew()


def reinterpreted(value: Node, dtype: str) -> Node:
    """The same bytes as elements of another type, as `Tensor.view(dtype)` sees them."""
    if value.dtype == dtype:
        return value
    if is_complex(value.dtype) or is_complex(dtype):
        type = value.type._replace(shape=(value.type.nbytes // itemsize(dtype),), dtype=dtype)
        return ops.custom_call("aten::view_as_complex", [value], [type])[0]
    if value.dtype == "i1":
        return reinterpreted(ops.convert(value, "ui8"), dtype)
    if dtype == "i1":
        return ops.convert(reinterpreted(value, "ui8"), "i1")
    ratio = itemsize(dtype) // itemsize(value.dtype)
    if ratio > 1:
        flat = ops.reshape(value, (-1,))
        value = ops.reshape(ops.slice_dim(flat, 0, 0, flat.size // ratio * ratio), (-1, ratio))
    return ops.bitcast(value, dtype)
