"""Emit instructions: check their operands, apply their masks, and allocate their results."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from localneuron.errors import Source
from localneuron.frontends.nki.core import accesses, dtypes
from localneuron.frontends.nki.core.indices import DynamicIndex, Index, Mask, axes_of
from localneuron.frontends.nki.core.masks import (
    NOTHING,
    Region,
    condition_of,
    form_of,
    region_of,
    rows_of,
    shifted,
)
from localneuron.frontends.nki.core.tensors import Tensor, too_many_partitions
from localneuron.frontends.nki.core.trace import INDEX_TABLE, Storage, Trace, current, refuse
from localneuron.graph.types import Shape
from localneuron.kernels import ir
from localneuron.kernels.errors import KernelError, KernelTypeError, listed
from localneuron.kernels.formats import STORAGE
from localneuron.kernels.ir import EITHER, FREE, GPSIMD, HBM, PSUM, SBUF, TENSOR, VECTOR
from localneuron.targets.chips import PARTITIONS
from localneuron.targets.scratchpads import MOVING_COLUMNS

ANYWHERE = "anywhere"  # On chip.


class PendingInstruction:
    """The latest instruction, whose destination a following assignment may still replace."""

    __slots__ = ("claim", "combine", "instruction", "is_typed", "region", "result", "space")

    def __init__(
        self, instruction: ir.Instruction, result: Storage, region: Region | None, space: str
    ) -> None:
        self.instruction, self.result, self.region = instruction, weakref.ref(result), region
        self.space = space  # That its engine can write to.
        self.is_typed = False  # The kernel named the result's type.
        self.claim: ir.Access | None = None
        self.combine: str | None = None

    def commit(self, trace: Trace) -> None:
        instruction, claim = self.instruction, self.claim
        if claim is None:
            return trace.emit(instruction)
        own: Any = instruction.dsts[0]
        if self.result() is None and not (self.is_typed and own.dtype != claim.dtype):
            op, engine, dsts, srcs, params, source, keep, *_ = instruction
            return trace.emit(
                ir.Instruction(op, engine, (claim, *dsts[1:]), srcs, params, source, keep, self.combine)
            )
        # The result has a name of its own too, or is rounded on its way.
        trace.checker.check_limits(instruction._replace(dsts=(claim,), srcs=()))
        trace.emit(instruction)
        keep = self.region.keep if self.region else None
        trace.emit(ir.Instruction("copy", FREE, (claim,), (own,), (), instruction.source, keep, self.combine))


def new_tile(trace: Trace, shape: Shape, dtype: str, space: str, source: Source | None) -> Tensor:
    if shape[0] > PARTITIONS:
        raise too_many_partitions(shape[0])
    return Tensor(Storage(trace, space, dtype, shape, source), dtype, 0, shape, ir.dense_strides(shape))


def produce(
    op: str,
    engine: str,
    srcs: Sequence[Any],
    params: tuple,
    shape: Shape,
    format: str,
    region: Region | None = None,
    *,
    dtype: Any = None,
    space: str = ANYWHERE,
    also: Sequence[ir.Access | None] = (),
    keep: Any = None,
) -> Tensor:
    """Emit an instruction whose result is a new tile, of `dtype` if it is given and else of `format`.

    `srcs` must be restricted to `region` already.
    """
    trace = current()
    trace.flush()
    source, format = trace.source(), format if dtype is None else dtypes.name_of(dtype)
    space = SBUF if engine == GPSIMD else space
    tile = new_tile(trace, shape, format, PSUM if space == PSUM else SBUF, source)
    storage, offset = tile.storage, 0
    if region is not None:
        storage.valid = region, shape
        if region is NOTHING:
            return tile
        offset = shifted((0, tile.strides), region.box)[0]
        shape, keep = tuple([end - first for first, end in region.box]), keep or region.keep
    own = ir.Access(storage.buffer(trace), format, offset, shape, tile.strides)
    if storage.row > MOVING_COLUMNS:
        accesses.check_size(trace, own)
    trace.pending = PendingInstruction(
        ir.Instruction(op, engine, (own, *also), tuple(srcs), params, source, keep), storage, region, space
    )
    trace.pending.is_typed = dtype is not None
    return tile


def perform(
    op: str, engine: str, dsts: Sequence[ir.Access], srcs: Sequence[Any], params: tuple = (), **more: Any
) -> None:
    """Emit an instruction whose destinations are known."""
    trace = current()
    trace.flush()
    trace.emit(ir.Instruction(op, engine, tuple(dsts), tuple(srcs), params, trace.source(), **more))


def on_chip(value: Any, name: str, api: str, is_dynamic: bool = False) -> Tensor:
    """Return an operand as a tile in SBUF or PSUM, or refuse it."""
    if type(value) is not Tensor:
        value = to_tile(value, name, api)
    if value.storage.space == HBM:
        raise wrong_memory(value, name, api, "psum|sbuf")
    if value.blocks:
        raise accesses.not_a_tile(value)
    if value.gathers and not is_dynamic and not is_static(value):
        refuse(
            "Copying indirect memory references is not natively supported when the indices are dynamic.",
            cause=f"'{name}' of '{api}' is subscripted with a tile, whose values are known only at run time",
            fix="Use nisa.tensor_copy_dynamic_src or nisa.tensor_copy_dynamic_dst.",
        )
    return value


def tile_or_number(value: Any, name: str, api: str) -> Any:
    value = dtypes.unboxed(value)
    return dtypes.immediate(value) if isinstance(value, dtypes.NUMBERS) else on_chip(value, name, api)


def in_hbm(value: Any, name: str, api: str) -> Tensor:
    if type(value) is not Tensor:
        raise not_a_tensor(value, name, api)
    if value.storage.space != HBM:
        raise wrong_memory(value, name, api, HBM)
    return value


def in_sbuf(tile: Tensor) -> Tensor:
    """Return the tile in SBUF. The compiler adds this copy for an engine that cannot read PSUM."""
    if tile.storage.space != PSUM:
        return tile
    copy = elementwise("copy", EITHER, [tile], (), tile.sizes, tile.format, None)
    copy.storage.label, copy.mask = tile.name, tile.mask
    return copy


def require_sbuf(api: str, **tiles: Any) -> None:
    """Refuse tiles that were declared in PSUM. An instruction's result has no fixed memory yet."""
    for name, tile in tiles.items():
        if (
            type(tile) is Tensor
            and tile.storage.space == PSUM
            and (tile.storage.is_written or tile.storage.fill)
        ):
            refuse(
                f"Expected operand '{name}' of '{api}' to be in address space 'sbuf', but got a tile in "
                "'psum' instead.",
                cause="only the vector and scalar engines can read PSUM",
                fix="Copy it to SBUF first, with nl.copy.",
            )


def wrong_memory(tensor: Tensor, name: str, api: str, expected: str) -> KernelError:
    return KernelError(
        f"Expected operand '{name}' of '{api}' to be in address space '{expected}', but got a tile in "
        f"'{tensor.storage.space}' instead.",
        cause="only DMA reaches HBM, and the tensor engine reads SBUF alone",
        fix="Move it first, with nl.load, nl.store or nl.copy.",
    )


def not_a_tensor(value: Any, name: str, api: str) -> KernelError:
    return KernelTypeError(
        f"Expected operand '{name}' of '{api}' to be a tensor, but got '{type(value).__name__}' instead.",
        cause="instructions work on the kernel's arguments, and on the tiles that it makes",
        fix="Pass an array as an argument, or through nl.shared_constant, and load it.",
    )


def described(**tiles: Any) -> str:
    return ", ".join(f"{name}{listed(x.sizes)}" for name, x in tiles.items() if type(x) is Tensor)


def same_partitions(api: str, **tiles: Any) -> None:
    if len({x.sizes[0] for x in tiles.values() if type(x) is Tensor}) > 1:
        raise KernelError(
            "number of partitions (dimension 0 size of a tile) mismatch in parameters "
            f"({described(**tiles)}) of '{api}'",
            cause="an instruction's operands lie in the same partitions",
            fix="Repeat a single row with .broadcast_to(...).",
        )


def at_most(api: str, name: str, tile: Tensor, dim: int, size: int, limit: int) -> None:
    if size > limit:
        refuse(
            f"size of dimension {dim} in '{name}{listed(tile.sizes)}' of '{api}' exceed architecture "
            f"limitation of {limit}.",
            cause=f"the engine takes at most {limit} there, and this has {size}",
            fix="Split it into smaller tiles.",
        )


def common_shape(api: str, **operands: Any) -> Shape:
    """Return the shape that the tiles among `operands` broadcast to."""
    tiles = [x for x in operands.values() if type(x) is Tensor]
    shape = max((x.sizes for x in tiles), key=lambda sizes: (len(sizes), math.prod(sizes)), default=(1, 1))
    for tile in tiles:
        if tile.sizes != shape and fit_to_shape(tile, shape) is None:
            padded = tile.sizes + (1,) * (len(shape) - len(tile.sizes))
            shape = tuple(a if b == 1 else b for a, b in zip(shape, padded, strict=True))
    if any(x.sizes != shape and fit_to_shape(x, shape) is None for x in tiles):
        raise KernelError(
            f"Shapes of parameters ({described(**operands)}) of '{api}' cannot be broadcast together",
            cause="along each dimension the sizes must be equal, or one of them 1",
        )
    return shape


def fit_to_shape(tile: Tensor, shape: Shape) -> Tensor | None:
    """Return a view of `shape`, by broadcasting or by regrouping each partition's elements."""
    view = tile.broadcast_view(shape)
    if view is None and tile.sizes[0] == shape[0] and tile.size == math.prod(shape):
        view = tile.reshaped(shape)
        if view is None:
            view = elementwise("copy", FREE, [tile], (), tile.sizes, tile.format, None).reshaped(shape)
    return view


def engine_operand(
    trace: Trace, tile: Tensor, shape: Shape, region: Region | None, may_use_psum: bool = True
) -> ir.Access:
    """Return a tile as an engine's operand. A single row is first broadcast on the tensor engine."""
    view: Any = tile if tile.sizes == shape else fit_to_shape(tile, shape)
    access = accesses.read(trace, view, region)
    if 0 not in access.strides or access.gathers:
        return access
    free = tuple(
        [1 if not stride else size for size, stride in zip(access.shape, access.strides, strict=True)]
    )
    shape = access.shape[0], *free[1:]
    if access.strides[0] or shape[0] == 1:
        return access._replace(shape=shape)
    columns = math.prod(shape[1:])
    space = PSUM if may_use_psum and columns <= MOVING_COLUMNS else SBUF
    rows = ir.Access(
        ir.Buffer(space, access.dtype, shape[0], columns, trace.source()),
        access.dtype,
        0,
        shape,
        ir.dense_strides(shape),
    )
    perform("broadcast", TENSOR, [rows], [access._replace(shape=free)])
    return rows


def elementwise(
    op: str,
    engine: str,
    operands: Sequence[Any],
    params: tuple,
    shape: Shape,
    format: str,
    mask: Any,
    dtype: Any = None,
    reduced: Tensor | None = None,
) -> Tensor:
    """Emit an elementwise instruction. `reduced` receives one number from each partition."""
    trace, region = current(), region_of(mask, shape)
    if region is NOTHING:
        return produce(op, engine, (), params, shape, format, region, dtype=dtype)
    # Only the first operand decides the shape of what is computed, so it is never left to be broadcast.
    srcs = [
        engine_operand(trace, x, shape, region, engine != GPSIMD) if type(x) is Tensor else x
        for x in operands
    ]
    if srcs and type(first := srcs[0]) is ir.Access:
        cut = tuple([end - start for start, end in region.box]) if region else shape
        if first.shape != cut:
            steps = tuple(
                0 if a != b else step for a, b, step in zip(first.shape, cut, first.strides, strict=True)
            )
            srcs[0] = first._replace(shape=cut, strides=steps)
    also = () if reduced is None else (accesses.written(trace, reduced, rows_of(region, reduced.sizes)),)
    return produce(op, engine, srcs, params, shape, format, region, dtype=dtype, also=also)


def filled(shape: Shape, value: Any, format: str, mask: Any = None, engine: str = VECTOR) -> Tensor:
    return elementwise("memset", engine, [dtypes.immediate(value)], (), shape, format, mask)


def _as_tile(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape + (1,) * (2 - len(shape))


def iota(expression: Any, format: str, mask: Any = None) -> Tensor:
    if type(expression) is not Index:
        if not isinstance(expression, dtypes.NUMBERS):
            return current().overloads.copy(expression, dtype=dtypes.SHOWN[format], mask=mask)
        expression = Index(int(dtypes.immediate(expression)), axes_of((1, 1), (0, 0)))
    shape = _as_tile(expression.shape)
    form, region = form_of(expression, shape), region_of(mask, shape)
    form = shifted(form, region.box) if region and region is not NOTHING else form
    return produce("iota", GPSIMD, (), (form,), shape, format, region)


def to_tile(value: Any, name: str = "x", api: str = "") -> Tensor:
    """Compute an index tile, a mask or a number into a tile."""
    if type(value) is Index:
        return iota(value, "i32")
    if type(value) is DynamicIndex:
        return current().overloads.binary("add", value.tile, value.index)
    if type(value) is Mask:
        shape = _as_tile(value.shape)
        ones = filled(shape, 1, "i1")
        return elementwise(
            "affine_select", GPSIMD, [ones, 0], (condition_of(value, shape),), shape, "i1", None
        )
    if isinstance(value, dtypes.NUMBERS):
        return filled((1, 1), value, dtypes.type_of_number(value))
    raise not_a_tensor(value, name, api)


def constant(array: np.ndarray, format: str, space: str = HBM) -> Tensor:
    """Return a read-only tensor that holds `array`."""
    trace = current()
    storage = Storage(trace, space, format, array.shape, trace.source())
    storage.is_immutable = storage.is_written = True
    storage.buffer(trace).data = array.astype(STORAGE[format]).tobytes()
    return Tensor(storage, format, 0, array.shape, ir.dense_strides(array.shape))


def is_static(view: Tensor) -> bool:
    """Whether all the indirect indices of `view` are known while tracing."""
    return all(gather.indices.storage.label == INDEX_TABLE for gather in view.gathers)


def index_table(values: np.ndarray, loops: int) -> Tensor:
    """Return a constant tile that stands for an index expression that is not affine."""
    table = constant(values.reshape(_as_tile(values.shape)), "i32", SBUF)
    table.storage.label, table.loops = INDEX_TABLE, loops
    return table
