"""The storage of lazy tensors.

A lazy tensor has no memory. Its storage carries a `Cell`, which holds the graph node of its current value. An
in-place operator replaces that node. A view has a `ViewCell`, which reads and writes through its base.
"""

import math
import weakref
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.dtypes import type_of
from localneuron.frontends.torch.lazy import live, stats, views
from localneuron.graph import ops
from localneuron.graph.ir import Node, reachable
from localneuron.graph.types import TensorType, is_complex, itemsize


class Leaf(Node):
    """A graph input whose value is known: a CPU tensor, or a meta tensor where only the shape matters."""

    __slots__ = ("__weakref__", "data")

    def __init__(self, data: Tensor) -> None:
        super().__init__("parameter", (), type_of(data))
        self.data = data


class Number(Node):
    """A Python scalar that is an input of the graph, so that a new value needs no recompile.

    `scalars.py` lists the operators whose lowerings can get one.
    """

    __slots__ = ("value",)

    def __init__(self, value: float, dtype: str) -> None:
        super().__init__("parameter", (), TensorType((), dtype))
        self.value = value


class ViewStep(NamedTuple):
    """One link in a chain of views: a strided view of a row-major value, read as `dtype`."""

    view: views.View
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.view.sizes) * itemsize(self.dtype)


def _along(value: Node, steps: tuple[ViewStep, ...]) -> Node:
    for view, dtype in steps:
        value = views.read(reinterpreted(value, dtype), view)
    return value


_MERGED = frozenset({"broadcast_in_dim", "reshape", "transpose"})  # With another of their kind.


@lru_cache(maxsize=4096)
def _chain(
    root: TensorType, reshaped: TensorType, steps: tuple[ViewStep, ...]
) -> list[tuple[str, TensorType, Any]] | None:
    """Return the operators that read views of a reshaped value, if each takes only the one before it."""
    nodes = reachable([_along(ops.reshape(ops.parameter(root), reshaped.shape), steps)])
    is_chain = nodes[0].op == "parameter" and all(len(node.operands) == 1 for node in nodes[1:])
    return [(node.op, node.type, node.attrs) for node in nodes[1:]] if is_chain else None


class Cell:
    """The current value of one storage, with its elements in row-major order."""

    __slots__ = ("__weakref__", "copies", "counts", "previous", "value", "version")

    steps: tuple[ViewStep, ...] = ()
    lineage: tuple[Any, ...] = ()

    def __init__(self, value: Node) -> None:
        self.value, self.version = value, 0
        self.previous: weakref.ref[Any] | None = None  # The device data that it last held.
        self.copies: Any = None  # An `AliasedCopies`, once a view exists that would be a copy on the CPU.
        self.counts = None
        if live.state.is_tracking:
            live.touch(self)
            self.counts = counts = stats.storages
            counts.created += 1

    def __del__(self) -> None:
        if self.counts is not None:
            self.counts.destroyed += 1

    @property
    def base(self) -> "Cell":
        return self

    def along(self, steps: tuple[ViewStep, ...]) -> Node:
        """Return the value as seen through a chain of views."""
        value = self.value
        root = value.operands[0] if value.op == "reshape" else value
        if not steps or root.op in _MERGED or (chain := _chain(root.type, value.type, steps)) is None:
            return _along(value, steps)
        for op, type, attrs in chain:
            root = Node(op, (root,), type, attrs)
        return root

    def overwrite(self, value: Node) -> None:
        if live.state.is_tracking:
            if isinstance(self.value, Leaf):
                self.previous = weakref.ref(self.value)
            live.touch(self)
        self.value = value
        self.version += 1


class ViewCell:
    """The storage of a view. It reads and writes through its base, and caches its own computed value."""

    __slots__ = ("__weakref__", "_computed", "base", "lineage", "steps", "version")

    previous = None

    def __init__(self, base: Cell, steps: tuple[ViewStep, ...], lineage: tuple[Any, ...]) -> None:
        self.base, self.steps = base, steps
        self.lineage = lineage  # The `AliasedCopy` of each view on the way that the CPU would have copied.
        self._renew()

    def _renew(self) -> None:
        self.version = self.base.version
        self._computed: Node | None = None
        if live.state.is_tracking:
            live.touch(self)

    @property
    def is_stale(self) -> bool:
        """Whether the base was written after this view was last updated. A step skips such a view."""
        return self.version != self.base.version

    @property
    def is_reshape(self) -> bool:
        view, value = self.steps[0].view, self.base.value
        return len(self.steps) == 1 and self.steps[0].dtype == value.dtype and view.covers(value.size)

    @property
    def value(self) -> Node:
        if self._computed is not None and self.version == self.base.version:
            return self._computed
        self._computed = None
        return self.base.along(self.steps)

    @value.setter
    def value(self, computed: Node) -> None:
        self.version, self._computed = self.base.version, computed

    def _written(self, value: Node) -> Node:
        """Return the base's value, with this view's elements replaced."""
        stored, steps = self.base.value, self.steps
        # Written back whole, an overlapping view's untouched elements would undo their twins' writes.
        is_plain = value.size and all(dtype == stored.dtype == value.dtype for _, dtype in steps)
        if is_plain and any(view.may_overlap for view, _ in steps[:-1]):
            places = reduce(views.read, (view for view, _ in steps), ops.iota((stored.size,), 0))
            flat, value = ops.reshape(stored, (-1,)), ops.reshape(value, places.shape)
            return ops.reshape(ops.scatter(flat, (0,), (places,), value), stored.shape)
        for count in reversed(range(len(steps))):
            view, dtype = steps[count]
            whole = reinterpreted(self.base.along(steps[:count]), dtype)
            value = views.write(whole, view, ops.reshape(reinterpreted(value, dtype), view.sizes))
        return value

    def overwrite(self, value: Node) -> None:
        self.base.overwrite(self._written(value))
        self._renew()


def reinterpreted(value: Node, dtype: str) -> Node:
    """Reinterpret the bytes of a value as another dtype, as `Tensor.view(dtype)` does."""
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


_SHARES_MEMORY = differences.WrongResult(
    "`contiguous`, `reshape` and `flatten` of a transposed or sliced tensor share its memory, so a write to "
    "either changes both.",
    "real library",
    fix="Call .clone() where the program needs a copy.",
)


@dataclass(eq=False)
class AliasedCopy:
    """A result of `contiguous` or `reshape` that is a copy on the CPU, and a view on the device."""

    steps: tuple[ViewStep, ...]
    is_overwritten: bool = False  # By a write to its source.


class AliasedCopies:
    """The aliased copies of one base. It reports a read that gives other values than on the CPU."""

    def __init__(self) -> None:
        self.copies: weakref.WeakSet[AliasedCopy] = weakref.WeakSet()
        self._leaks: set[tuple[AliasedCopy, tuple[ViewStep, ...]]] = set()

    def note_write(self, target: Cell | ViewCell) -> None:
        for copy in list(self.copies):
            if copy not in target.lineage and _overlap(target.base, copy.steps, target.steps):
                copy.is_overwritten = True
                self.copies.remove(copy)  # Later writes need not look at it.
        if target.lineage:
            self._leaks.add((target.lineage[-1], target.steps))
        elif not target.steps:
            self._leaks.clear()

    def check_read(self, source: Cell | ViewCell) -> None:
        leaks = {
            (copy, steps)
            for copy, steps in self._leaks
            if copy not in source.lineage and _overlap(source.base, steps, source.steps)
        }
        if leaks or any(copy.is_overwritten for copy in source.lineage):
            self._leaks -= leaks
            for copy in source.lineage:
                copy.is_overwritten = False
                self.copies.add(copy)
            _SHARES_MEMORY.report(
                "This tensor has other values on the device than on the CPU",
                cause="on the device, contiguous() and reshape() never copy, so an earlier in-place write "
                "changed both their result and their source",
            )


def register_aliased_copy(view: Cell | ViewCell) -> None:
    copy, base = AliasedCopy(view.steps), view.base
    base.copies = base.copies or AliasedCopies()
    base.copies.copies.add(copy)
    view.lineage += (copy,)


def _overlap(base: Cell, first: tuple[ViewStep, ...], second: tuple[ViewStep, ...]) -> bool:
    if not first or not second:
        return True
    is_plain = all(step.dtype == base.value.dtype for step in first + second)
    return is_plain and _share_elements(base.value.size, first, second)


@lru_cache(maxsize=1024)
def _share_elements(total: int, first: tuple[ViewStep, ...], second: tuple[ViewStep, ...]) -> bool:
    is_taken = np.zeros(total, bool)
    is_taken[_positions(total, first)] = True
    return bool(is_taken[_positions(total, second)].any())


def _positions(total: int, steps: tuple[ViewStep, ...]) -> np.ndarray:
    positions = np.arange(total, dtype=np.min_scalar_type(total))
    for (sizes, strides, offset), _ in steps:
        in_bytes = [stride * positions.itemsize for stride in strides]
        positions = np.lib.stride_tricks.as_strided(positions[offset:], sizes, in_bytes).ravel()
    return positions
