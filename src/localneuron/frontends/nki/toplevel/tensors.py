"""`NkiTensor`: a strided view of some storage."""

import builtins
import math
from collections.abc import Sequence
from operator import index as as_int
from typing import Any, NamedTuple, NoReturn

from localneuron.frontends.nki.toplevel import dtypes
from localneuron.frontends.nki.toplevel.dtypes import FORMATS, SIZES, MemoryRegion
from localneuron.frontends.nki.toplevel.scalars import Scalar
from localneuron.frontends.nki.toplevel.tracing import Scope, current, fail
from localneuron.kernels.errors import KernelTypeError
from localneuron.kernels.ir import DMA, EITHER, HBM, Access, Buffer, Gather, dense_strides, reshaped_strides

Shape = tuple[int, ...]
_SCALAR, _VECTOR, _COLUMNS = "scalar", "vector", "columns"


class DynamicSlice(NamedTuple):
    """`size` elements from `start`, which may be known only at run time."""

    start: Any
    size: int


def ds(start: Any, size: int) -> Any:
    """The slice of `size` elements from `start`."""
    return DynamicSlice(start, size) if isinstance(start, Scalar | NkiTensor) else slice(start, start + size)


class Storage(NamedTuple):
    buffer: Buffer
    region: MemoryRegion
    name: str
    scope: Scope
    is_unchecked: bool = False  # The view comes from `ap`, whose bounds count only once it is used.


class _Indirection(NamedTuple):
    kind: str
    by: Any  # A tensor or a scalar.
    step: int  # In elements.
    extent: int  # Of the dimension that it indexes.


def _inferred(shape: Sequence[int], total: int) -> Shape:
    sizes = tuple(map(as_int, shape))
    rest = -math.prod(sizes)
    return tuple(total // rest if size == -1 and rest > 0 else size for size in sizes)


class NkiTensor:
    """A view of SBUF, PSUM or HBM. On chip, dimension 0 runs over partitions."""

    __slots__ = ("_indirection", "_storage", "dtype", "offset", "shape", "strides")

    def __init__(
        self,
        storage: Storage,
        dtype: str,
        shape: Shape,
        strides: Shape,
        offset: int = 0,
        indirection: _Indirection | None = None,
    ) -> None:
        self._storage, self.dtype, self.shape, self.strides = storage, dtype, shape, strides
        self.offset, self._indirection = offset, indirection

    def __class_getitem__(cls, item: Any) -> type:
        return cls

    @property
    def buffer(self) -> MemoryRegion:
        return self._storage.region

    @property
    def name(self) -> str:
        return self._storage.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return SIZES[self.dtype]

    @property
    def data(self) -> "NkiTensor":
        """The tensor itself, so that code for a grid's selection takes a tensor too."""
        return self

    @property
    def _is_on_chip(self) -> bool:
        return self._storage.buffer.space != HBM

    @property
    def _first_free(self) -> int:
        """The first dimension that a view may rearrange."""
        return int(self._is_on_chip or (self._indirection is not None and self._indirection.kind == _VECTOR))

    def __repr__(self) -> str:
        return f"NkiTensor(shape={self.shape}, dtype={self.dtype}, buffer={self.buffer.name})"

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(self.shape[0]))

    def __bool__(self) -> bool:
        return True  # As for any object: `if bias:` asks whether there is one.

    def _arithmetic(self, other: Any = None) -> NoReturn:
        raise KernelTypeError(
            "A tensor does not support Python's operators",
            cause="its values are not known while the kernel is traced",
            fix="Call an instruction, such as nisa.tensor_tensor, or a function such as nl.add.",
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = _arithmetic
    __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __float__ = _arithmetic

    def _fail(self, method: str, cause: str, fix: str) -> NoReturn:
        fail(f"Invalid {method} of {self}", cause, fix)

    def _viewed(self, shape: Shape, strides: Shape, moved: int = 0, indirection: Any = None) -> "NkiTensor":
        if len(shape) < 2:
            missing = 1 + self._is_on_chip - len(shape)
            shape, strides = shape + (1,) * missing, strides + (1,) * missing
        indirection = indirection or self._indirection
        return NkiTensor(self._storage, self.dtype, shape, strides, self.offset + moved, indirection)

    def _dim(self, method: str, dim: int, may_be_first: bool = False, extra: int = 0) -> int:
        count = len(self.shape) + extra
        if not -count <= dim < count:
            self._fail(method, f"it has no dimension {dim}", f"Name one from 0 to {count - 1}.")
        if dim % count < self._first_free and not may_be_first:
            self._fail(method, "dimension 0 is the partition dimension, which stays", "Use a free dimension.")
        return dim % count

    def _indexed_by(self, kind: str, index: Any, dim: int) -> _Indirection:
        if self._indirection:
            self._fail("run-time index", "a view can have only one", "Compute one combined offset.")
        if isinstance(index, NkiTensor):
            if index.buffer is not dtypes.sbuf or FORMATS[index.dtype] not in dtypes.INTEGERS:
                self._fail(
                    "run-time index", f"it is {index}, and not integers in SBUF", "Copy it to such a tile."
                )
            if kind == _SCALAR and index.size != 1:
                self._fail("run-time index", f"{index} has several elements", "Slice it to (1, 1).")
        elif not isinstance(index, Scalar) or kind != _SCALAR:
            self._fail("run-time index", f"it is a {type(index).__name__}", "Pass a tile of integers.")
        elif index.dtype == dtypes.int64 and self._is_on_chip:
            self._fail("run-time index", "an int64 scalar indexes only HBM", "Load it from an int32 tile.")
        return _Indirection(kind, index, self.strides[dim], self.shape[dim])

    def __getitem__(self, key: Any) -> "NkiTensor":
        keys, sizes, steps = key if type(key) is tuple else (key,), self.shape, self.strides
        shape, strides, moved, dim, indirection = list[int](), list[int](), 0, 0, None
        for item in keys:
            if item is Ellipsis:
                end = dim + len(sizes) - sum(x is not None for x in keys) + 1
                shape += sizes[dim:end]
                strides += steps[dim:end]
                dim = max(end, dim)
                continue
            if item is None:
                self._dim("index", len(shape), extra=len(keys))
                shape.append(1)
                strides.append(0)
                continue
            if dim == len(sizes):
                self._fail("index", f"it has {len(keys)} indices", "Give one for each dimension, at most.")
            size, stride = sizes[dim], steps[dim]
            if type(item) is slice:
                start, stop, step = item.start, item.stop, 1 if item.step is None else as_int(item.step)
                start = 0 if start is None else as_int(start) + size * (start < 0)
                stop = size if stop is None else as_int(stop) + size * (stop < 0)
                count = (stop - start + step - 1) // step if step > 0 else 0
                if count < 1 or start < 0 or start + (count - 1) * step >= size:
                    self._fail(
                        "slice",
                        f"{start}:{stop}:{step} is empty or out of bounds for dimension {dim}, of size "
                        f"{size}",
                        "Clamp the end of an edge tile, as in start:min(start + 128, size).",
                    )
                shape.append(count)
                strides.append(stride * step if count > 1 else stride)
            elif isinstance(item, DynamicSlice | Scalar | NkiTensor):
                self._dim("run-time index", dim)
                if indirection:
                    self._fail("run-time index", "a view can have only one", "Compute one combined offset.")
                start, count = 0, item.size if isinstance(item, DynamicSlice) else 1
                indirection = self._indexed_by(_SCALAR, getattr(item, "start", item), dim)
                indirection = indirection._replace(extent=size - count + 1)
                if isinstance(item, DynamicSlice):
                    shape.append(count)
                    strides.append(stride)
            else:
                start, count = as_int(item), 1
                if not -size <= start < size:
                    self._fail(
                        "index", f"{start} is out of bounds for dimension {dim}", "Check the loop's range."
                    )
                start %= size
                if dim == 0 and self._is_on_chip:
                    shape.append(1)
                    strides.append(stride)
            if self._indirection and count != size:
                self._check_static(dim)
            moved, dim = moved + int(start) * stride, dim + 1
        return self._viewed((*map(int, shape), *sizes[dim:]), (*strides, *steps[dim:]), moved, indirection)

    def _check_static(self, dim: int) -> None:
        kind = self._indirection and self._indirection.kind
        if kind == _COLUMNS or (kind == _VECTOR and dim == 0):
            self._fail("index", f"dimension {dim} is indexed at run time", "Slice the offsets instead.")

    def __setitem__(self, key: Any, value: Any) -> None:
        dst, trace = self[key], current()
        if not isinstance(value, NkiTensor):
            trace.emit("memset", EITHER if self._is_on_chip else DMA, (dst.access(),), (float(value),))
        elif value.size != dst.size or (self._is_on_chip and value.shape[0] != dst.shape[0]):
            self._fail("assignment", f"{value} does not fit {dst}", "Make the shapes agree.")
        elif self._is_on_chip and value._is_on_chip:
            trace.emit("copy", EITHER, (dst.access(),), (value.access(),))
        else:
            trace.emit("dma", DMA, (dst.access(),), (value.access(),), (False,), by_rows=False)

    def slice(self, dim: int, start: int, end: int, step: int = 1) -> "NkiTensor":
        return self[(_ALL,) * self._dim("slice", dim, True) + (builtins.slice(start, end, step),)]

    def select(self, dim: int, index: Any) -> "NkiTensor":
        return self[(_ALL,) * self._dim("select", dim, True) + (index,)]

    def permute(self, dims: Sequence[int]) -> "NkiTensor":
        if sorted(dims) != list(range(self.ndim)) or (self._first_free and dims[0]):
            cause = f"{tuple(dims)} must list each dimension once, and on chip begin with 0"
            self._fail("permute", cause, "Move partitions with nisa.nc_transpose.")
        return self._viewed(tuple(self.shape[d] for d in dims), tuple(self.strides[d] for d in dims))

    def _replaced(self, start: int, stop: int, shape: Shape, strides: Shape) -> "NkiTensor":
        sizes, steps = self.shape, self.strides
        return self._viewed(sizes[:start] + shape + sizes[stop:], steps[:start] + strides + steps[stop:])

    def _single(self, method: str, dim: int) -> int:
        if self.shape[dim := self._dim(method, dim)] != 1:
            self._fail(method, f"dimension {dim} does not have size 1", "Slice it to one element first.")
        return dim

    def broadcast(self, dim: int, size: int) -> "NkiTensor":
        dim = self._single("broadcast", dim)
        return self._replaced(dim, dim + 1, (as_int(size),), (0,))

    def expand_dim(self, dim: int) -> "NkiTensor":
        dim = self._dim("expand_dim", dim, extra=1)
        return self._replaced(
            dim, dim, (1,), (self.shape[dim] * self.strides[dim] if dim < self.ndim else 1,)
        )

    def squeeze_dim(self, dim: int) -> "NkiTensor":
        dim = self._single("squeeze_dim", dim)
        return self._replaced(dim, dim + 1, (), ())

    def _reshaped(self, method: str, start: int, stop: int, shape: Sequence[int]) -> "NkiTensor":
        """Give the dimensions from `start` to `stop` another shape."""
        sizes = self.shape[start:stop]
        wanted = _inferred(shape, math.prod(sizes))
        if math.prod(wanted) != math.prod(sizes) or min(wanted, default=1) < 1:
            self._fail(method, f"{wanted} has another number of elements than {sizes}", "Keep the count.")
        if start < self._first_free:
            if wanted[0] != sizes[0]:
                cause = f"the partition dimension cannot change from {sizes[0]} to {wanted[0]}"
                self._fail(method, cause, "Reshape the tensor in HBM, before it is loaded.")
            start, sizes, wanted = 1, sizes[1:], wanted[1:]
        if (strides := reshaped_strides(sizes, self.strides[start:stop], wanted)) is None:
            self._fail(
                method, f"the strides {self.strides} cannot give {wanted}", "Copy it to a new tile first."
            )
        return self._replaced(start, stop, wanted, strides)

    def reshape(self, shape: Sequence[int]) -> "NkiTensor":
        wanted = _inferred(shape, self.size)
        if 0 < math.prod(wanted) < self.size and self.is_contiguous() and not self._indirection:
            if (trace := current()).version.checks_reshaped_size:
                cause = f"{wanted} has fewer elements, which NKI allowed until 0.4"
                trace.refuse_since(f"Invalid reshape of {self}", cause, "Slice the tensor first.")
            kept = self._first_free
            if wanted[:kept] <= self.shape[:kept] and math.prod(wanted[kept:]) <= math.prod(
                self.shape[kept:]
            ):
                return self._viewed(wanted, self.strides[:kept] + dense_strides(wanted)[kept:])
        return self._reshaped("reshape", 0, self.ndim, wanted)

    def reshape_dim(self, dim: int, shape: Sequence[int]) -> "NkiTensor":
        dim = self._dim("reshape_dim", dim, True)
        return self._reshaped("reshape_dim", dim, dim + 1, shape)

    def flatten_dims(self, start_dim: int, end_dim: int) -> "NkiTensor":
        start, end = self._dim("flatten_dims", start_dim), self._dim("flatten_dims", end_dim)
        return self._reshaped("flatten_dims", start, end + 1, (-1,))

    def rearrange(
        self, src_pattern: tuple, dst_pattern: tuple, fixed_sizes: dict[str, int] | None = None
    ) -> "NkiTensor":
        """Split, reorder and merge dimensions by name, as einops does."""
        before, after = (
            [(x,) if isinstance(x, str) else x for x in each] for each in (src_pattern, dst_pattern)
        )
        names, order = ([name for group in each for name in group] for each in (before, after))
        if len(before) != self.ndim or sorted(names) != sorted(set(order)) or len(order) != len(names):
            self._fail(
                "rearrange", "the patterns must name each dimension once", "Use the same names in both."
            )
        sizes: dict[str, int] = {}
        for group, size in zip(before, self.shape, strict=True):
            sizes |= zip(group, _inferred([(fixed_sizes or {}).get(x, -1) for x in group], size), strict=True)
        split = self._reshaped("rearrange", 0, self.ndim, [sizes[name] for name in names])
        turned = split.permute([names.index(name) for name in order])
        return turned._reshaped("rearrange", 0, turned.ndim, [math.prod(map(sizes.get, x)) for x in after])  # type: ignore[arg-type]

    def view(self, dtype: Any) -> "NkiTensor":
        """Reinterpret the bits. The last dimension grows or shrinks with the size of an element."""
        dtype = dtypes.name_of(dtype)
        old, new = self.itemsize, SIZES[dtype]
        if old == new:
            return NkiTensor(self._storage, dtype, self.shape, self.strides, self.offset, self._indirection)
        counts = [count * old for count in (self.offset, self.shape[-1], *self.strides[:-1])]
        if (
            self._indirection
            or (self.strides[-1] != 1 and self.shape[-1] > 1)
            or any(x % new for x in counts)
        ):
            cause = f"the last dimension must be static, contiguous, and a whole number of {dtype} elements"
            self._fail("view", cause, "Take the view before slicing.")
        offset, last, *strides = (count // new for count in counts)
        return NkiTensor(self._storage, dtype, (*self.shape[:-1], last), (*strides, 1), offset)

    reinterpret_cast = view

    def vector_select(self, dim: int, vector_offset: "NkiTensor") -> "NkiTensor":
        """One row of this HBM tensor for each partition of `vector_offset`."""
        if dim != 0 or self._is_on_chip:
            self._fail(
                "vector_select", "it selects along dimension 0 of HBM", "On chip, use nisa.nc_n_gather."
            )
        indirection = self._indexed_by(_VECTOR, vector_offset, 0)
        return self._viewed((vector_offset.shape[0], *self.shape[1:]), self.strides, 0, indirection)

    def indirect(self, index: "NkiTensor", num_elem: int | None = None) -> "NkiTensor":
        """The columns at `index`, which each group of partitions reads column by column."""
        (trace := current()).require("indirect")
        trace.require_gen4("Tensor indirection")
        flat = self._reshaped("indirect", 1, self.ndim, (-1,))
        indirection = flat._indexed_by(_COLUMNS, index, 1)
        if not self._is_on_chip or index.shape[0] != self.shape[0]:
            self._fail("indirect", f"it needs a tile with the partitions of {index}", "Make them agree.")
        return flat._viewed((self.shape[0], num_elem or index.size), flat.strides, 0, indirection)

    def ap(
        self,
        pattern: Sequence[Sequence[int]],
        offset: int | None = None,
        scalar_offset: Any = None,
        vector_offset: "NkiTensor | None" = None,
        indirect_dim: int = 0,
        dtype: Any = None,
    ) -> "NkiTensor":
        """A view by `[step, count]` pairs over the flat storage, from `offset` past this view's start."""
        dtype = self.dtype if dtype is None else dtypes.name_of(dtype)
        strides, shape = tuple([as_int(x[0]) for x in pattern]), tuple([as_int(x[1]) for x in pattern])
        old, new, indirection = self.itemsize, SIZES[dtype], None
        start = self.offset * old // new + (0 if offset is None else as_int(offset))
        if scalar_offset is not None and vector_offset is not None:
            self._fail("ap", "scalar_offset and vector_offset exclude each other", "Add one to the other.")
        if vector_offset is not None and (indirect_dim or self._is_on_chip):
            self._fail("ap", "vector_offset indexes dimension 0 of HBM", "Reshape the tensor to make it so.")
        if scalar_offset is not None or vector_offset is not None:
            kind, index = (_VECTOR, vector_offset) if scalar_offset is None else (_SCALAR, scalar_offset)
            base = NkiTensor(self._storage, self.dtype, self.shape, self.strides)
            indirection = base._indexed_by(kind, index, self._dim("ap", indirect_dim, True))
            indirection = indirection._replace(step=indirection.step * old // new)
        if not shape or min(shape) < 1:
            self._fail("ap", f"the pattern {pattern} is empty", "Make each count at least 1.")
        if self._is_on_chip:
            row = self._storage.buffer.row_bytes // new
            if shape[0] == 1:
                strides = (row, *strides[1:])
            if strides[0] != row:
                cause = (
                    f"on chip the first step must be {row}, the elements in a partition, and is {strides[0]}"
                )
                self._fail("ap", cause, "Read consecutive partitions.")
            if len(shape) == 1:
                shape, strides = (*shape, 1), (*strides, 1)
        return NkiTensor(self._storage._replace(is_unchecked=True), dtype, shape, strides, start, indirection)

    def _room(self) -> tuple[int, int, int]:
        """Return the elements before and after the view, on chip in one partition, and the rows after."""
        buffer, is_on_chip = self._storage.buffer, self._is_on_chip
        row, first = buffer.row_bytes // self.itemsize, self._first_free
        partition, low = divmod(self.offset, row) if is_on_chip else (0, self.offset)
        high = low
        for size, stride in zip(self.shape[first:], self.strides[first:], strict=True):
            low, high = low + (size - 1) * min(stride, 0), high + (size - 1) * max(stride, 0)
        rows = buffer.partitions - partition - self.shape[0] if is_on_chip else 0
        return min(low, self.offset), row - 1 - high, rows

    def is_contiguous(self) -> bool:
        first = int(self._is_on_chip)
        axes = zip(self.shape[first:], self.strides[first:], dense_strides(self.shape)[first:], strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    def is_indirect(self) -> bool:
        return self._indirection is not None

    def batched_indices(self) -> "NkiTensor | None":
        """Return the view's `vector_offset`, if the view needs more than one column of it."""
        found = self._indirection
        return found.by if found and found.kind == _VECTOR and self.shape[0] > found.by.shape[0] else None

    def get_pattern(self) -> list[list[int]]:
        return [[stride, size] for stride, size in zip(self.strides, self.shape, strict=True)]

    def access(self, skips: bool = False, group: int = 16, by_columns: bool = False) -> Access:
        """Return the view as an instruction's operand.

        With `skips`, an index beyond its own dimension is out of bounds. `group` partitions share the indices
        of `indirect`, and `by_columns` reads a `vector_offset` of several columns.
        """
        storage = self._storage
        if not storage.scope.is_open:
            fail(
                "A tensor is used outside the run-time loop or the kernel that made it",
                f"it was allocated at {storage.buffer.source}",
                "Allocate it before the loop.",
            )
        if storage.is_unchecked and min(self._room()) < 0:
            cause = f"the pattern {self.get_pattern()} from offset {self.offset} is out of bounds"
            self._fail("ap", cause, "Lower a count, a step or the offset.")
        if self._indirection is None:
            return Access(storage.buffer, FORMATS[self.dtype], self.offset, self.shape, self.strides)
        (kind, index, step, count), shape, strides = self._indirection, self.shape, self.strides
        places = index.place if isinstance(index, Scalar) else index.access()
        ones = (1,) * (len(shape) - 1)
        if kind == _COLUMNS:
            shape = shape[0], min(shape[1], places.columns * min(group, shape[0]))
            places = current().derive("shared_indices", "i32", shape, (places,), (group,))
            gather = Gather(places, step, 0, count - 1)
            return Access(storage.buffer, FORMATS[self.dtype], self.offset, shape, (strides[0], 0), (gather,))
        rows = shape[0] if kind == _VECTOR else 1
        if kind == _VECTOR:
            strides = (0, *strides[1:])
            if rows > places.size:
                self._fail(
                    "vector_offset", f"{index} has fewer than {rows} indices", "Give one for each row."
                )
            if rows > places.shape[0]:
                if not by_columns:
                    cause = "only the source of nisa.dma_copy or nisa.dma_transpose may have several columns"
                    self._fail("vector_offset", cause, "Copy by column.")
                places = current().derive("transpose", places.dtype, (places.size, 1), (places,))
        places = places._replace(shape=(rows, *ones), strides=(places.strides[0], *ones))
        _, after, partitions = self._room()
        is_across = self._is_on_chip and step * self.itemsize >= storage.buffer.row_bytes
        most = partitions if is_across else after // step if step else count - 1
        gather = Gather(places, step, 0, min(most, count - 1) if skips else most)
        return Access(storage.buffer, FORMATS[self.dtype], self.offset, shape, strides, (gather,))


_ALL = slice(None)
