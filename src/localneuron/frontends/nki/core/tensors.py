"""A kernel's tensor, which is a strided view of some storage. Subscripting it moves no data."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from localneuron import differences
from localneuron.frontends.nki.core import dtypes
from localneuron.frontends.nki.core.indices import DynamicIndex, Index, Mask, Selection, axes_of, select
from localneuron.frontends.nki.core.loop_index import Predicate
from localneuron.frontends.nki.core.trace import INDEX_TABLE, Placement, Storage, current, refuse
from localneuron.graph.types import Shape
from localneuron.kernels.checker import STRIDED
from localneuron.kernels.errors import KernelError, KernelTypeError, KernelValueError, listed
from localneuron.kernels.formats import FLOATS, ITEMSIZES
from localneuron.kernels.ir import HBM, reshaped_strides
from localneuron.targets.chips import PARTITIONS

_VIEWS = differences.NotBuilt(
    "A tile as the subscript of a block dimension on chip; a reshape of a strided view in HBM",
    "A block's address is fixed while tracing, and no strides describe such a reshape.",
)
differences.Matched("A one-element tile among slices drops its dimension, as an integer does.")

Strides = tuple[int, ...]
Remap = Callable[[int, Strides], tuple[int, Strides] | None]
_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power", "mod": "mod",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "left_shift",
    "rshift": "right_shift",
}  # fmt: skip
_COMPARISONS = {
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal",
    "ne": "not_equal",
}  # fmt: skip


class Sizes(tuple):
    """A shape, which equals a list of the same sizes too."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return tuple(self) == (tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


class Overrun(NamedTuple):
    """A dimension that a view runs past. It is an error once an instruction uses the view without a mask."""

    dim: int
    size: int
    unit: int  # Its stride.
    const: int
    steps: Strides


class Indirection(NamedTuple):
    indices: "Tensor"  # With the shape of the view.
    step: int
    low: int
    high: int


def sizes_of(shape: Any) -> Shape:
    try:
        return tuple([int(operator.index(x)) for x in (shape if hasattr(shape, "__iter__") else [shape])])
    except KernelError:
        raise
    except TypeError:
        raise KernelTypeError(
            f"Invalid shape: {shape!r}", cause="a shape is a sequence of integers", fix="Divide with //."
        ) from None


class Tensor:
    """A tensor in HBM or on chip. On chip, `blocks` leading axes choose a tile, then partitions follow."""

    __slots__ = (
        "blocks", "format", "gathers", "limits", "loops", "mask", "offset", "sizes", "storage", "strides",
    )  # fmt: skip

    def __init__(
        self, storage: Storage, format: str, offset: int, sizes: Shape, strides: Strides, blocks: int = 0
    ) -> None:
        self.storage, self.format, self.blocks = storage, format, blocks
        self.offset, self.sizes, self.strides = offset, sizes, strides
        self.loops = 0  # Those that its subscripts depend on.
        self.limits: tuple[Overrun, ...] = ()
        self.gathers: tuple[Indirection, ...] = ()
        self.mask: Any = None  # As an operand of a matmul.

    shape = property(lambda self: Sizes(self.sizes))
    dtype = property(lambda self: dtypes.SHOWN[self.format])
    ndim = property(lambda self: len(self.sizes))
    size = property(lambda self: math.prod(self.sizes))
    itemsize = property(lambda self: ITEMSIZES[self.format])
    name = property(lambda self: self.storage.name)
    buffer = property(lambda self: Placement(self.storage.space, self.storage.owners is not None))

    def __repr__(self) -> str:
        return f"{self.dtype} {self.name}{listed(self.sizes)}"

    def mapped(self, shape: Shape, remap: Remap) -> "Tensor | None":
        """Return a view of `shape`, whose offset and strides `remap` computes from this one's."""
        moved = remap(self.offset, self.strides)
        if moved is None:
            return None
        view = Tensor(self.storage, self.format, moved[0], shape, moved[1], self.blocks)
        view.loops = self.loops
        if self.limits or self.gathers:
            forms: list[Any] = [remap(limit.const, limit.steps) for limit in self.limits]
            tiles: list[Any] = [gather.indices.mapped(shape, remap) for gather in self.gathers]
            if any(x is None for x in (*forms, *tiles)):
                return None
            view.limits = tuple(Overrun(*old[:3], *new) for old, new in zip(self.limits, forms, strict=True))
            view.gathers = tuple(
                old._replace(indices=new) for old, new in zip(self.gathers, tiles, strict=True)
            )
        return view

    def with_axes(self, shape: Shape, axes: Sequence[int | None]) -> "Tensor":
        """Return a view made of these axes of this tensor. It repeats along None, or an axis of size 1."""

        def remap(offset: int, strides: Strides) -> tuple[int, Strides]:
            return offset, tuple([0 if a is None or self.sizes[a] == 1 else strides[a] for a in axes])

        return self.mapped(shape, remap)  # type: ignore[return-value]

    def reshaped(self, shape: Shape) -> "Tensor | None":
        def remap(offset: int, strides: Strides) -> tuple[int, Strides] | None:
            steps = (0,) * len(shape) if 0 in shape else reshaped_strides(self.sizes, strides, shape)
            return None if steps is None else (offset, steps)

        return self if shape == self.sizes else self.mapped(shape, remap)

    def __getitem__(self, key: Any) -> "Tensor":
        if key is Ellipsis:
            return self
        view: Any
        if type(key) is Mask or type(key) is Predicate or type(key) is bool:
            view = self.mapped(self.sizes, lambda *form: form)
            view.mask = key if self.mask is None else self.mask & key
            return view
        is_on_chip = self.storage.space != HBM
        chosen = select(key, self.sizes, Tensor, self.blocks if is_on_chip else -1, lambda: self.name)
        if is_on_chip:
            blocks = sum(bool(terms) for _, terms in chosen.dims[: self.blocks])
            if len(chosen.shape) == blocks + 1:
                chosen.shape += (1,)
            terms = chosen.dims[self.blocks][1]
            if terms and (terms[0][1] != 1 or math.prod(chosen.shape[blocks : terms[-1][0]]) > 1):
                _warn_of_partition_stride()
        if self.limits or self.gathers:
            view = self.mapped(chosen.shape, chosen.apply)
        else:
            offset, strides = chosen.apply(self.offset, self.strides)
            view = Tensor(self.storage, self.format, offset, chosen.shape, strides)
            view.loops = self.loops
        view.loops |= chosen.loops
        view.blocks = blocks if is_on_chip else 0
        for dim in chosen.overrun:
            form = chosen.apply(0, [int(other == dim) for other in range(len(self.sizes))])
            view.limits += (Overrun(dim, self.sizes[dim], self.strides[dim], *form),)
        for dim, tile in chosen.dynamic:
            view.gathers += (self._indirection(chosen, dim, tile),)
        return view

    def _indirection(self, chosen: Selection, dim: int, tile: "Tensor") -> Indirection:
        is_static = tile.storage.label == INDEX_TABLE
        if tile.storage.space == HBM or tile.format in FLOATS:
            raise KernelError(
                f"Indirect indices must be an integer tile in SBUF, but got '{tile!r}' "
                f"in '{tile.storage.space}'",
                cause="the DMA engines read the indices from on-chip memory",
                fix="Load the indices first, with an integer type.",
            )
        if dim < self.blocks:
            raise _VIEWS.error(
                f"Choosing a block of '{self!r}' with a tile of indices is not built",
                cause="each block is a tile of its own, whose address is fixed while tracing",
                fix="Make that dimension a free one, after par_dim.",
            )
        is_after_partitions = any(axis == 0 for _, terms in chosen.dims[:dim] for axis, _ in terms)
        if not is_static and (tile.size > tile.sizes[0] or (tile.size > 1 and is_after_partitions)):
            raise KernelError(
                "Dynamic indexing for load/store only supports the indirect indexing to be on the partition "
                "or block dimension.",
                cause=f"the indices have shape {listed(tile.sizes)} and subscript dimension {dim}, but each "
                "partition can have only one, for its own row",
                fix="Use indices of shape [P, 1], and subscript them with nl.arange in place of nl.mgrid.",
            )
        start, _ = chosen.dims[dim]
        added = axes_of(chosen.shape, chosen.apply(0, [int(d == dim) for d in range(len(self.sizes))])[1])
        axes = [axis if axis < len(tile.sizes) else None for axis in range(len(chosen.shape))]
        low, high = -start - added.low, self.sizes[dim] - 1 - start - added.high
        return Indirection(tile.with_axes(chosen.shape, axes), self.strides[dim], low, high)

    def __setitem__(self, key: Any, value: Any) -> None:
        current().overloads.assign(self[key], value)

    def __len__(self) -> int:
        return self.sizes[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> NoReturn:
        if self.size == 1:
            raise KernelError(
                "dynamic control-flow depending on tensor value is not supported.",
                cause="the kernel's instructions are fixed before any data exists",
                fix="Compute both sides, and choose with nl.where.",
            )
        raise KernelValueError(
            "Cannot evaluate truth value of a multi-element tensor/array. The truth value of an array with "
            "more than one element is ambiguous",
            cause=f"`if`, `not`, `and` or `or` was applied to '{self!r}'",
            fix="Use ~, & and | on tiles, and `is not None` for an optional argument.",
        )

    def __index__(self) -> NoReturn:
        raise KernelTypeError(
            "dynamic control-flow depending on tensor value is not supported.",
            cause=f"Python needs the value of '{self!r}' as a number, and a kernel is traced without data",
            fix="Loop to a fixed bound, and choose with nl.where. A tile can be a subscript as it is.",
        )

    def assert_shape(self, shape: Sequence[int]) -> "Tensor":
        expected = sizes_of(shape)
        if [size for size in expected if size != 1] != [size for size in self.sizes if size != 1]:
            refuse(
                f"shape of `{self.name}{listed(self.sizes)}` does not match the expected "
                f"shape of {listed(shape)}",
                cause="the kernel states a shape that the tensor does not have",
                fix="Correct the annotation, or the tensor.",
            )
        return self

    def astype(self, dtype: Any) -> "Tensor":
        return current().overloads.copy(self, dtype=dtype)

    def broadcast_to(self, shape: Sequence[int]) -> "Tensor":
        shape = sizes_of(shape)
        if self.storage.space != HBM and shape[0] > PARTITIONS:
            raise too_many_partitions(shape[0])
        view = self.broadcast_view(shape)
        if view is None:
            raise KernelValueError(
                f"Cannot broadcast '{self!r}' to shape {listed(shape)}",
                cause="only a dimension of size 1 can be repeated",
            )
        return view

    def broadcast_view(self, shape: Shape) -> "Tensor | None":
        """Broadcast to `shape`, or return None.

        Missing axes are tried as the last ones, then as the first free ones, then as the first. In HBM the
        order is reversed.
        """
        rank, missing = len(self.sizes), [None] * (len(shape) - len(self.sizes))
        if shape == self.sizes:
            return self
        choices = [*range(rank), *missing], [0, *missing, *range(1, rank)], [*missing, *range(rank)]
        for axes in choices[::-1] if self.storage.space == HBM else choices:
            pairs = zip(axes, shape, strict=False)
            if rank <= len(shape) and all(a is None or self.sizes[a] in (1, size) for a, size in pairs):
                return self.with_axes(shape, axes)
        return None

    def at_least_2d(self) -> "Tensor":
        return self if len(self.sizes) > 1 else self.reshape((*self.sizes, 1, 1)[:2])

    def expand_dims(self, axis: int | Sequence[int]) -> "Tensor":
        return self.reshape(np.expand_dims(np.broadcast_to(0, self.sizes), sizes_of(axis)).shape)

    def reshape(self, *sizes: Any, shape: Any = None) -> "Tensor":
        new = sizes_of(shape if shape is not None else sizes[0] if len(sizes) == 1 else sizes)
        if new.count(-1) == 1 and 0 not in new:
            new = tuple(self.size // -math.prod(new) if size == -1 else size for size in new)
        if math.prod(new) != self.size or min(new, default=0) < 0:
            raise KernelValueError(
                f"Cannot reshape '{self!r}' into shape {listed(new)}", cause="the numbers of elements differ"
            )
        if self.blocks:
            return self._regrouped(new)
        if self.storage.space != HBM:
            new += (1,) * (len(new) == 1)
            if new[:1] != self.sizes[:1]:
                current().warn_may_refuse(
                    "A reshape changes a tile's partition dimension",
                    cause="a view cannot move data between partitions, so the device may refuse this",
                    fix="Use nisa.nc_transpose, or reshape the tensor in HBM before loading it.",
                )
        view = self.reshaped(new)
        if view is None and self.storage.space == HBM:
            raise _VIEWS.error(
                f"Reshaping the strided view '{self!r}' to {listed(new)} is not built",
                cause="no strides give its elements in that shape",
                fix="Reshape the whole tensor, and then subscript it.",
            )
        return current().overloads.copy(self).reshape(new) if view is None else view

    def _regrouped(self, shape: Shape) -> "Tensor":
        """Reshape a tensor that has block dimensions, keeping the number of tiles and their partitions."""
        tiles, partitions = math.prod(self.sizes[: self.blocks]), self.sizes[self.blocks]
        fitting = [a for a, size in enumerate(shape) if size == partitions and math.prod(shape[:a]) == tiles]
        view = self.reshaped(shape + (1,) * (fitting[0] == len(shape) - 1)) if fitting else None
        if view is None:
            raise KernelValueError(
                f"Cannot reshape '{self!r}' into shape {listed(shape)}",
                cause="a view can regroup block dimensions and free ones, but not mix them with partitions",
                fix="Index the block dimensions first, and reshape one tile.",
            )
        view.blocks = fitting[0] if view is not self else self.blocks
        return view

    def view(self, dtype: Any) -> "Tensor":
        format = dtypes.name_of(dtype)
        old, new = self.itemsize, ITEMSIZES[format]
        view: Any = self.mapped(self.sizes, lambda *form: form)
        if old != new:
            counts = self.offset, self.sizes[-1], *self.strides[:-1]
            is_dense = self.strides[-1] == 1 or self.sizes[-1] == 1
            if self.limits or self.gathers or not is_dense or any(count * old % new for count in counts):
                raise KernelError(
                    f"Cannot view '{self!r}' as {np.dtype(dtype)}",
                    cause="its last dimension must be contiguous, and hold whole elements of the new type",
                )
            view.offset, last, *strides = (count * old // new for count in counts)
            view.sizes, view.strides = (*self.sizes[:-1], last), (*strides, 1)
        view.format = format
        return view

    def __add__(self, other: Any) -> Any:
        is_offset = type(other) is Index and self.format not in FLOATS and self.size == self.sizes[0]
        return DynamicIndex(self, other) if is_offset else _operate("add", self, other)

    __radd__ = __add__

    def __floordiv__(self, other: Any) -> "Tensor":
        quotient = current().overloads.binary("divide", self, other, dtype=np.float32)
        return current().overloads.unary("floor", quotient, dtype=self.dtype)

    def __neg__(self) -> "Tensor":
        return current().overloads.unary("negative", self)

    def __abs__(self) -> "Tensor":
        return current().overloads.unary("abs", self)

    def __invert__(self) -> "Tensor":
        return current().overloads.unary("logical_not" if self.format == "i1" else "invert", self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return current().overloads.numpy_call(
            ufunc if method == "__call__" else getattr(ufunc, method), inputs, options
        )

    def __array_function__(self, function: Any, types: Any, args: tuple, options: dict[str, Any]) -> Any:
        return current().overloads.numpy_call(function, args, options)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise KernelTypeError(
            f"Cannot convert '{self!r}' to a NumPy array",
            cause="a kernel is traced before any data exists",
            fix="Return the tensor from the kernel, or show it with nl.device_print in simulation.",
        )

    def __matmul__(self, other: Any) -> "Tensor":
        return current().overloads.numpy_call(np.matmul, (self, other), {})

    __hash__ = object.__hash__

    if TYPE_CHECKING:  # `_define` makes these, with the other operators.

        def __sub__(self, other: Any) -> "Tensor": ...
        def __mul__(self, other: Any) -> "Tensor": ...


def _check_rows(x: Any, y: Any) -> None:
    if not (type(x) is type(y) is Tensor and x.sizes[:1] != y.sizes[:1]):
        return
    if all(each.storage.space != HBM and not each.blocks for each in (x, y)) and 1 in (len(x), len(y)):
        refuse(
            "Partition dimension broadcasting is not supported on operator overloads",
            cause=f"the operands are '{x!r}' and '{y!r}', and only nki.language's functions repeat a row",
            fix="Call nl.add, nl.multiply and the like, or repeat the row with .broadcast_to(...).",
        )


def _operate(op: str, x: Any, y: Any) -> "Tensor":
    _check_rows(x, y)
    return current().overloads.binary(op, x, y)


def _define(method: str, op: str, is_comparison: bool) -> None:
    def forward(self: Tensor, other: Any) -> Any:
        return NotImplemented if other is None else _operate(op, self, other)

    def in_place(self: Tensor, other: Any) -> Tensor:
        _check_rows(self, other)
        current().overloads.update(self, op, other)
        return self

    for kind in (Tensor, DynamicIndex) if method != "add" else ():
        setattr(kind, f"__{method}__", forward)
        if not is_comparison:
            setattr(kind, f"__r{method}__", lambda self, other: _operate(op, other, self))
    if not is_comparison:
        setattr(Tensor, f"__i{method}__", in_place)


for _method, _op in (_OPERATORS | _COMPARISONS).items():
    _define(_method, _op, _method in _COMPARISONS)


def too_many_partitions(count: int) -> KernelError:
    return KernelError(
        f"number of partitions {count} exceed architecture limitation of {PARTITIONS}.",
        cause=f"a tile's first dimension lies across the {PARTITIONS} partitions of on-chip memory",
        fix=f"Split that dimension into tiles of at most nl.tile_size.pmax = {PARTITIONS}.",
    )


def _warn_of_partition_stride() -> None:
    current().warn_may_refuse(
        STRIDED,
        cause="an engine's first axis runs over consecutive partitions, so the device may refuse this",
        fix="Rearrange the rows in the load from HBM, or use nisa.nc_transpose.",
    )
