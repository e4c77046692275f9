"""Find what goes wrong when the trips of an `affine_range`, or the instances of a grid, run in any order."""

from typing import NamedTuple

import numpy as np

from localneuron import differences
from localneuron.errors import Source, code_at
from localneuron.frontends.nki.errors import assigned_at
from localneuron.frontends.nki.storage import Storage
from localneuron.frontends.nki.tensors import Tensor
from localneuron.frontends.nki.trace import Loop, Scope, Trace, refuse
from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.ir import HBM, Access, Condition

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
    loop = write.scope.earlier_trip_of() if write else None
    return loop if loop and loop.is_affine else None


def _index_of(loop: Loop) -> str:
    words = code_at(loop.source).split() if loop.source else []
    return words[1] if words[:1] == ["for"] else assigned_at(loop.source) or "the loop's index"


def note_write(trace: Trace, tensor: Tensor, access: Access, how: str, keep: Condition | None) -> None:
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
    """For two dense runs in the same partitions of a tile."""
    if a.buffer is not b.buffer or a.buffer.space == HBM or a.dtype != b.dtype:
        return False
    (a_low, a_high), (b_low, b_high), size = a.byte_range(), b.byte_range(), ITEMSIZES[a.dtype]
    are_dense = a_high - a_low == a.columns * size and b_high - b_low == b.columns * size
    are_level = a.offset * size // a.buffer.row_bytes == b.offset * size // a.buffer.row_bytes
    return are_dense and are_level and a_low < b_high and b_low < a_high


def note_read(trace: Trace, storage: Storage, access: Access) -> None:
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
