"""`tile[...] = value`, the in-place operators, and `loop_reduce`.

The tile on the left is the destination of the instruction on the right, so that instruction's mask decides
which of its elements change.
"""

import math
from typing import Any

from localneuron.frontends.nki.core import accesses, dtypes, emit
from localneuron.frontends.nki.core.emit import ANYWHERE
from localneuron.frontends.nki.core.masks import NOTHING, Region, region_of, whole
from localneuron.frontends.nki.core.tensors import Tensor
from localneuron.frontends.nki.core.trace import Trace, current
from localneuron.kernels.errors import KernelError, listed
from localneuron.kernels.functions import BITVEC
from localneuron.kernels.ir import DMA, EITHER, FREE, HBM, PSUM, VECTOR


def _is_same_view(a: Tensor, b: Any) -> bool:
    return a is b or (
        type(b) is Tensor
        and a.storage is b.storage
        and not (a.gathers or b.gathers)
        and (a.offset, a.sizes, a.strides, a.format) == (b.offset, b.sizes, b.strides, b.format)
    )


def _is_all_of(tile: Tensor) -> bool:
    storage = tile.storage
    if tile.offset or tile.format != storage.dtype or tile.limits:
        return False
    return (
        tile.size == storage.partitions * storage.row
        and tile.strides[-1] == 1
        and tile.sizes[0] == storage.partitions
    )


def does_not_fit(dst: Tensor, value: Tensor) -> KernelError:
    return KernelError(
        f"Illegal assignment destination shape in 'a = b': shape {listed(dst.sizes)} of parameter 'a' is "
        f"smaller than other parameter shapes b{listed(value.sizes)}."
        if value.size > dst.size or value.sizes[:1] > dst.sizes[:1]
        else f"Shapes of parameters (a{listed(dst.sizes)}, b{listed(value.sizes)}) of 'a = b' do not match",
        cause="the value must have the destination's shape, or broadcast to it",
        fix="Subscript the destination with the value's shape, or reduce the value first.",
    )


def _redirect_result(trace: Trace, dst: Tensor, value: Tensor, combine: str | None, how: str) -> bool:
    """Make the instruction that produced `value` write straight to `dst`. Return whether it can."""
    pending = trace.pending
    if type(pending) is not emit.PendingInstruction or pending.claim or pending.result() is not value.storage:
        return False
    if pending.space not in (ANYWHERE, dst.storage.space) or not _is_all_of(value) or value.size != dst.size:
        return False
    if value.storage.valid and value.storage.valid[1] != value.sizes:
        return False
    # A transfer can lay a vector along either dimension.
    lines_up = value.sizes[0] == dst.sizes[0] or (
        pending.instruction.op == "dma" and value.size in value.sizes and dst.size in dst.sizes
    )
    if not lines_up or (combine and pending.instruction.op != "matmul"):
        return False
    view = dst.reshaped(value.sizes) if pending.region else dst
    if view is None:
        return False
    pending.claim, pending.combine = accesses.written(trace, view, pending.region, how), combine
    return True


def _written_part(value: Tensor, dst: Tensor) -> tuple[Tensor, Region | None]:
    """Return `dst` in the shape of the mask under which `value` was computed, and that mask's region."""
    if not value.storage.valid:
        return dst, None
    region, shape = value.storage.valid
    if region is NOTHING:
        return dst, region
    if shape != value.sizes or not _is_all_of(value):
        return dst, None
    if (
        value.size == dst.size
        and value.sizes[0] == dst.sizes[0]
        and (view := dst.reshaped(shape)) is not None
    ):
        return view, region
    if len(shape) != len(dst.sizes):
        return dst, None
    spans = zip(shape, region.box, whole(dst.sizes), strict=True)
    return dst, Region(
        tuple(everything if size == 1 else span for size, span, everything in spans), region.keep
    )


def _write(dst: Tensor, value: Tensor, combine: str | None, how: str, mask: Any = None) -> None:
    trace = current()
    if mask is None and _redirect_result(trace, dst, value, combine, how):
        return
    dst, region = _written_part(value, dst) if mask is None else (dst, region_of(mask, dst.sizes))
    if emit.fit_to_shape(value, dst.sizes) is None:
        raise does_not_fit(dst, value)
    if region is NOTHING:
        return
    # Copying an instruction's result to where it was sent does not make it a tensor of the kernel's.
    label, value.storage.label = value.storage.label, value.storage.label or "tmp"
    try:
        src = emit.engine_operand(trace, value, dst.sizes, region)
    finally:
        value.storage.label = label
    written, keep = accesses.written(trace, dst, region, how), region.keep if region else None
    is_accumulated = combine == "add" and src.buffer.space == written.buffer.space == PSUM  # By the matmul.
    engine = FREE if is_accumulated else VECTOR if combine else EITHER
    emit.perform("copy", engine, [written], [src], keep=keep, combine=combine)


def _across_memories(dst: Tensor, value: Any) -> None:
    current().warn_may_refuse(
        "An assignment moves data to or from HBM",
        cause="the device may refuse this: its assignments are for tiles in SBUF and PSUM",
        fix="Use nl.load, nl.store or nisa.dma_copy.",
    )
    transfer(dst, value, None, "a = b")


def assign(dst: Tensor, value: Any, how: str = accesses.ASSIGN) -> None:
    """Record `dst[...] = value`."""
    if _is_same_view(dst, value):
        return  # Python ends `tile[i] += x` with this.
    trace = current()
    if type(trace.pending) is Reduction and value is trace.pending.total:
        reduction, trace.pending = trace.pending, None
        return reduction.fold_into(dst)
    if dst.storage.space == HBM or (type(value) is Tensor and value.storage.space == HBM):
        return _across_memories(dst, value)
    if isinstance(value, dtypes.NUMBERS):
        if dst.blocks:
            for block in dst:
                assign(block, value, how)
        elif dst.size:
            written = accesses.written(trace, emit.on_chip(dst, "a", "a = b"), None, how, is_fill=True)
            emit.perform("memset", VECTOR, [written], [dtypes.immediate(value)])
        return
    _write(emit.on_chip(dst, "a", "a = b"), emit.on_chip(value, "b", "a = b"), None, how)


def update(dst: Tensor, op: str, value: Any) -> None:
    """Record an in-place operator, which the device treats as a reduction."""
    trace, api = current(), "a = b"
    dst = emit.on_chip(dst, "a", api)
    if type(value) is Tensor and op == "add" and dst.storage.space == PSUM:
        return _write(dst, emit.on_chip(value, "b", api), op, accesses.REDUCE)
    part, region = _written_part(value, dst) if type(value) is Tensor else (dst, None)
    if region is not None:
        return _write(dst, emit.on_chip(value, "b", api), op, accesses.REDUCE)
    trace.is_reducing = True
    try:
        result = trace.overloads.binary(op, part, value, dtype=dst.dtype if op in BITVEC else None)
    finally:
        trace.is_reducing = False
    assign(dst, result, accesses.REDUCE)


class Reduction:
    """A `loop_reduce` that waits for its destination. Without an assignment, it uses its own `total`."""

    def __init__(self, value: Tensor, op: str, mask: Any, total: Tensor) -> None:
        self.value, self.op, self.mask, self.total = value, op, mask, total

    def fold_into(self, dst: Tensor) -> None:
        _write(emit.on_chip(dst, "dst", "loop_reduce"), self.value, self.op, accesses.REDUCE, self.mask)

    def commit(self, trace: Trace) -> None:
        self.fold_into(self.total)
        trace.flush()


def transfer(
    dst: Tensor, src: Any, mask: Any, api: str, skips: bool = False, combine: str | None = None
) -> None:
    """Record a DMA to a known destination. The shapes may differ if the numbers of elements agree."""
    trace, dst = current(), dst.at_least_2d()
    if type(src) is not Tensor:
        src = emit.tile_or_number(src, "value", api)
    if type(src) is Tensor and src.sizes != dst.sizes:
        if src.blocks:
            raise accesses.not_a_tile(src)
        if src.size != dst.size:
            view = (
                src.broadcast_view(dst.sizes)
                if src.sizes
                else src.with_axes(dst.sizes, [None] * len(dst.sizes))
            )
        elif _regroups(src, dst, api):
            view = src.reshaped(dst.sizes)
            if view is None:
                other = dst.reshaped(src.sizes)
                view, dst = src, dst if other is None else other
        else:
            view = None
        if view is None:
            raise does_not_fit(dst, src)
        src = view
    region = region_of(mask, dst.sizes)
    if region is NOTHING:
        return
    if type(src) is Tensor:
        if region and src.sizes != dst.sizes:
            raise does_not_fit(dst, src)
        src = accesses.read(trace, src, region)
    written = accesses.written(trace, dst, region, accesses.REDUCE if combine else accesses.STORE)
    emit.perform(
        "dma", DMA, [written], [src], (skips,), keep=region.keep if region else None, combine=combine
    )


def _regroups(src: Tensor, dst: Tensor, api: str) -> bool:
    """Whether the tile's partitions line up with leading dimensions of the other side."""
    tile, other = (src, dst) if dst.storage.space == HBM else (dst, src)
    lines_up = any(math.prod(other.sizes[:count]) == tile.sizes[0] for count in range(len(other.sizes) + 1))
    return lines_up or api == "dma_copy" or other.size == max(other.sizes)
