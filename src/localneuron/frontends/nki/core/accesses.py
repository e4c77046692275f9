"""Turn a tensor into an instruction's operand, and check its scope, bounds, size and data races.

A race arises because the iterations of an `affine_range`, and the instances of a grid, may run in any order.
"""

from typing import Any, NamedTuple

import numpy as np

from localneuron import differences
from localneuron.errors import Source, code_at
from localneuron.frontends.nki.core.masks import Box, Region, extremes, shifted, whole
from localneuron.frontends.nki.core.tensors import Overrun, Tensor, too_many_partitions
from localneuron.frontends.nki.core.trace import Loop, Scope, Storage, Trace, refuse
from localneuron.kernels.errors import KernelError, assigned_at
from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.ir import HBM, PSUM, Access, Condition, Gather
from localneuron.kernels.memory import evaluate, holds
from localneuron.targets.chips import PARTITIONS, KiB
from localneuron.targets.scratchpads import PSUM_BYTES, partition_bytes

_ANY_ORDER = differences.DeviceFault(
    "The trips of an `affine_range`, and the instances of a grid, run in any order, so one that depends on "
    "another may give wrong numbers. Here they run in order.",
    "manual",
)

ASSIGN, STORE, REDUCE = "assign", "store", "reduce"
_FIX = "Use nl.sequential_range for that loop, or give each trip a place of its own."


class _Write(NamedTuple):
    scope: Scope
    source: Source | None
    access: Access


def _parallel_loop(write: _Write | None) -> Loop | None:
    loop = write.scope.loop_that_moved_on() if write else None
    return loop if loop and loop.is_affine else None


def _index_of(loop: Loop) -> str:
    words = code_at(loop.source).split() if loop.source else []
    return words[1] if words[:1] == ["for"] else assigned_at(loop.source) or "the loop's index"


def note_write(trace: Trace, tensor: Tensor, access: Access, how: str, keep: Condition | None) -> None:
    """Record a write, and report it if another parallel iteration or instance wrote the same place."""
    storage = tensor.storage
    if access.gathers or keep:
        return
    if storage.owners is not None and len(trace.grid) and how != REDUCE:
        _note_owner(trace, storage, access)
    if storage.scope is trace.scope and not storage.writes:
        return
    writes = storage.writes = storage.writes or {}
    source, place = trace.source(), (access.buffer, access.offset)
    write = _Write(trace.scope, source, access)
    earlier = writes.get((place, source)) if how != REDUCE else None
    writes[place] = writes[place, source] = storage.latest = write
    loop = _parallel_loop(earlier)
    if not loop or not earlier or earlier.access != access:
        return
    cause = f"different trips of the affine_range at {loop.source} write to one place in `{storage.name}`"
    if how == ASSIGN and not tensor.loops & loop.bit:
        text = f"Unexpected output dependencies, missing indices in the dst access: {_index_of(loop)}"
        return refuse(text, cause=cause, fix=f"{_FIX} To accumulate, write +=.")
    trace.once(
        _ANY_ORDER.report,
        "Trips of an affine_range write to the same place",
        cause=f"{cause}, in any order",
        fix=_FIX,
    )


def _surely_overlap(a: Access, b: Access) -> bool:
    """Whether both accesses are dense runs that overlap in the same partitions of a tile."""
    if a.buffer is not b.buffer or a.buffer.space == HBM or a.dtype != b.dtype:
        return False
    (a_low, a_high), (b_low, b_high), size = a.byte_range(), b.byte_range(), ITEMSIZES[a.dtype]
    are_dense = a_high - a_low == a.columns * size and b_high - b_low == b.columns * size
    are_level = a.offset * size // a.buffer.row_bytes == b.offset * size // a.buffer.row_bytes
    return are_dense and are_level and a_low < b_high and b_low < a_high


def note_read(trace: Trace, storage: Storage, access: Access) -> None:
    """Report a read of what an earlier iteration of an `affine_range` wrote."""
    assert storage.writes
    write = (
        None if access.gathers or trace.is_reducing else storage.writes.get((access.buffer, access.offset))
    )
    loop = _parallel_loop(write)
    if not write and not trace.is_reducing and (loop := _parallel_loop(storage.latest)):
        write = storage.latest if _surely_overlap(storage.latest.access, access) else None
    if loop and write:
        trace.once(
            _ANY_ORDER.report,
            "A dependency is carried across the trips of an affine_range",
            cause=f"this reads what an earlier trip wrote to `{storage.name}` at {write.source}. The device "
            "may reorder the trips, and then gives wrong numbers",
            fix=_FIX,
        )


def _note_owner(trace: Trace, storage: Storage, access: Access) -> None:
    if access.dtype != storage.dtype or np.prod(trace.grid) == 1:
        return
    if not len(storage.owners):
        storage.owners = np.zeros(storage.row, np.uint16)
    size, number = storage.owners.itemsize, (len(trace.instances) - 1) % (2**16 - 1) + 1
    strides = [stride * size for stride in access.strides]
    owners: np.ndarray = np.ndarray(access.shape, np.uint16, storage.owners, access.offset * size, strides)
    if owners.any() and ((owners != 0) & (owners != number)).any():
        trace.once(
            _ANY_ORDER.report,
            "Instances of an SPMD grid write to the same place",
            cause=f"program {list(trace.program)} stores over what another stored in `{storage.name}`, and "
            "the device runs them in any order",
            fix="Make the destination depend on nl.program_id for every axis of the grid.",
        )
    owners[...] = number


def read(trace: Trace, tensor: Tensor, region: Region | None = None) -> Access:
    """Return an access that reads `tensor`. Along an axis of size 1, a longer `region` broadcasts it."""
    access, storage = untracked(trace, tensor, region), tensor.storage
    if storage.writes:
        note_read(trace, storage, access)
    if storage.space != HBM and not storage.addresses and storage.label is None:
        note_automatic(trace, storage)
    return access


def written(
    trace: Trace, tensor: Tensor, region: Region | None = None, how: str = STORE, is_fill: bool = False
) -> Access:
    """Return an access that writes to `tensor`."""
    storage = tensor.storage
    if storage.is_immutable:
        refuse(
            f"Cannot update immutable parameter `{storage.name}`",
            cause="a kernel's parameters are read-only unless they are annotated",
            fix="Return a new tensor in nl.shared_hbm, or annotate the parameter with nt.mutable_tensor.",
        )
    access = untracked(trace, tensor, region, is_fill)
    storage.is_written, storage.valid = True, None
    note_write(trace, tensor, access, how, region.keep if region else None)
    return access


def note_automatic(trace: Trace, storage: Storage) -> None:
    trace.automatic = trace.automatic or storage.source
    if trace.direct:
        refuse_mixed_allocation(trace)


def refuse_mixed_allocation(trace: Trace) -> None:
    refuse(
        "Mixing automatic allocation and direct allocation in one NKI kernel is not supported.",
        cause=f"this tile is allocated automatically, and the one at {trace.direct} directly",
        fix="Declare it with a direct buffer= and assign to it with [...], or use @ncc.force_auto_alloc.",
        source=trace.automatic,
    )


def untracked(trace: Trace, tensor: Tensor, region: Region | None = None, is_fill: bool = False) -> Access:
    """Return an access that the race detector does not see. A fill may have any size."""
    storage, offset, shape = tensor.storage, tensor.offset, tensor.sizes
    if not storage.scope.is_open:
        _check_scope(trace, storage)
    if tensor.blocks:
        raise not_a_tile(tensor)
    box = None
    if region:
        box = tuple([(0, 1) if size == 1 else span for size, span in zip(shape, region.box, strict=True)])
        offset, shape = shifted((offset, tensor.strides), box)[0], tuple([end - first for first, end in box])
    for limit in tensor.limits:
        _check_bounds(trace, tensor, limit, box or whole(shape), region)
    if storage.first_offset is None:
        storage.first_offset = offset
    block = 0
    if storage.blocks:
        length = storage.partitions * storage.row * ITEMSIZES[storage.dtype] // ITEMSIZES[tensor.format]
        block, offset = divmod(offset, length)
    gathers: Any = tensor.gathers and tuple(
        Gather(read(trace, gather.indices, region), *gather[1:]) for gather in tensor.gathers
    )
    access = Access(storage.buffer(trace, block), tensor.format, offset, shape, tensor.strides, gathers)
    if storage.space != HBM:
        if shape[0] > PARTITIONS:
            raise too_many_partitions(shape[0])
        if storage.row * 4 > PSUM_BYTES and not is_fill:
            check_size(trace, access)
    return access


def not_a_tile(tensor: Tensor) -> KernelError:
    return KernelError(
        f"Failed to infer tile from tensor '{tensor.name}': its first dimension is "
        "not the partition dimension",
        cause=f"'{tensor!r}' still has {tensor.blocks} block dimensions before its par_dim",
        fix="Index the block dimensions with integers or loop indices.",
    )


def check_size(trace: Trace, access: Access) -> None:
    space = access.buffer.space
    capacity = PSUM_BYTES if space == PSUM else partition_bytes(trace.chip.engines)
    nbytes = min(access.columns * ITEMSIZES[access.dtype], access.buffer.row_bytes)
    if nbytes > capacity:
        refuse(
            f"[GCA046] Some infinite-cost nodes remain: a tile does not fit in {space.upper()}",
            cause=f"one instruction needs {nbytes / KiB:.0f} KiB of each partition, "
            f"which has {capacity // KiB}",
            fix="Split the free dimension into smaller tiles.",
        )


def _check_scope(trace: Trace, storage: Storage) -> None:
    if storage.scope.loop_that_moved_on():
        trace.report_traced_once(
            f"shadowing local tensor '{storage.name}' with a new object, use '{storage.name}[...]' if you "
            "want to update the existing object",
            cause="the device traces a loop's body once, so a name cannot carry a new "
            "tensor into the next trip",
            fix="Assign with [...] =, or use nl.static_range.",
            source=storage.source,
        )
        return
    refuse(
        f"Local variable '{storage.name}' is referenced outside of its parent scope",
        cause=f"it was made at {storage.source}, in a loop or a branch that has ended",
        fix=f"Declare it before that block with nl.ndarray, and assign to it with {storage.name}[...] =.",
    )


def _check_bounds(trace: Trace, tensor: Tensor, limit: Overrun, box: Box, region: Region | None) -> None:
    form = limit.const, limit.steps
    low, high = extremes(form, box)
    if (low < 0 or high >= limit.size) and region and region.keep:
        shape = tuple(end - first for first, end in region.box)
        values = evaluate(shifted(form, box), shape) * holds(region.keep, shape)
        low, high = int(values.min()), int(values.max())
    if low >= 0 and high < limit.size:
        return
    # The device gives the range over the whole loop, which began no later than the tensor's first use.
    if tensor.loops and limit.unit and tensor.storage.first_offset is not None:
        low = min(low, tensor.storage.first_offset // limit.unit % limit.size)
    raise KernelError(
        f"Out-of-bound access for tensor `{tensor.name}` on dimension {limit.dim}: index range [{low}, "
        f"{high}] exceed dimension size of {limit.size}",
        cause="a subscript runs past the tensor, and slices are not clamped as NumPy's are",
        fix="Correct the index, or give the instruction a mask that keeps it within the tensor.",
    )
