"""Turn a tensor into what an instruction reads or writes, checking its scope, bounds and size on the way."""

from typing import Any

from localneuron.frontends.nki import hazards
from localneuron.frontends.nki.errors import KernelError
from localneuron.frontends.nki.regions import Box, Region, extremes, shifted, whole
from localneuron.frontends.nki.storage import Storage
from localneuron.frontends.nki.tensors import Limit, Tensor, too_many_partitions
from localneuron.frontends.nki.trace import Trace, refuse
from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.ir import HBM, PSUM, Access, Gather
from localneuron.kernels.memory import evaluate, holds
from localneuron.targets.chips import PARTITIONS, KiB
from localneuron.targets.scratchpads import PSUM_BYTES, partition_bytes


def read(trace: Trace, tensor: Tensor, region: Region | None = None) -> Access:
    """Along an axis of size 1, `region` may be longer: the tensor is then broadcast."""
    access, storage = unwatched(trace, tensor, region), tensor.storage
    if storage.writes:
        hazards.note_read(trace, storage, access)
    if storage.space != HBM and not storage.addresses and storage.label is None:
        note_automatic(trace, storage)
    return access


def written(
    trace: Trace,
    tensor: Tensor,
    region: Region | None = None,
    how: str = hazards.STORE,
    is_fill: bool = False,
) -> Access:
    storage = tensor.storage
    if storage.is_immutable:
        refuse(
            f"Cannot update immutable parameter `{storage.name}`",
            cause="a kernel's parameters are read-only unless they are annotated",
            fix="Return a new tensor in nl.shared_hbm, or annotate the parameter with nt.mutable_tensor.",
        )
    access = unwatched(trace, tensor, region, is_fill)
    storage.is_written, storage.valid = True, None
    hazards.note_write(trace, tensor, access, how, region.keep if region else None)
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


def unwatched(trace: Trace, tensor: Tensor, region: Region | None = None, is_fill: bool = False) -> Access:
    """An access that the search for hazards does not hear of. The compiler splits a fill of any size."""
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
    if storage.scope.earlier_trip_of():
        trace.needs_every_trip(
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


def _check_bounds(trace: Trace, tensor: Tensor, limit: Limit, box: Box, region: Region | None) -> None:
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
