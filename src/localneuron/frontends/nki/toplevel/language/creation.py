"""Allocating tensors, and the facts about the chip and the launch that a kernel sizes them by."""

import math
import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from localneuron.frontends.nki.toplevel import dtypes, tracing
from localneuron.frontends.nki.toplevel.dtypes import FORMATS, SIZES, MemoryRegion, sbuf, shared_hbm
from localneuron.frontends.nki.toplevel.isa import arithmetic, dma, randomness
from localneuron.frontends.nki.toplevel.isa.operands import Call
from localneuron.frontends.nki.toplevel.scalars import NO_REORDER
from localneuron.frontends.nki.toplevel.tensors import NkiTensor, Shape, Storage
from localneuron.frontends.nki.toplevel.tracing import Trace, current, fail
from localneuron.kernels.ir import DMA, FREE, HBM, PSUM, SBUF, VECTOR, Buffer, dense_strides
from localneuron.targets import scratchpads
from localneuron.targets.chips import PARTITIONS
from localneuron.targets.scratchpads import PSUM_BANK_BYTES, first_partitions, partition_bytes


class _TileSize:
    """The chip's limits on tiles."""

    pmax = PARTITIONS
    gemm_stationary_fmax = scratchpads.STATIONARY_COLUMNS
    gemm_moving_fmax = bn_stats_fmax = scratchpads.MOVING_COLUMNS
    psum_bank_fmax_bytes = PSUM_BANK_BYTES
    psum_bank_fmax = psum_fmax = PSUM_BANK_BYTES // 4
    psum_min_align, sbuf_min_align = 4, 1

    @property
    def psum_num_banks(self) -> int:
        return tracing.psum_banks()

    @property
    def sbuf_size_bytes(self) -> int:
        return tracing.chip().engines.sbuf_bytes

    @property
    def sbuf_fmax_bytes(self) -> int:
        return partition_bytes(tracing.chip().engines) - scratchpads.RESERVED_SBUF_BYTES

    @property
    def sbuf_fmax(self) -> int:
        return self.sbuf_fmax_bytes // 4

    total_available_sbuf_size = sbuf_fmax_bytes


tile_size = _TileSize()


def _check_tile(trace: Trace, space: str, shape: Shape, nbytes: int, address: Any) -> None:
    if len(shape) < 2:
        fail(
            f"A tile of shape {shape} has no free dimension",
            "SBUF and PSUM have two",
            "Add a dimension of 1.",
        )
    if shape[0] > PARTITIONS:
        text = f"The partition dimension {shape[0]} exceeds the maximum of {PARTITIONS}"
        fail(
            text, f"{space.upper()} has {PARTITIONS} partitions", "Loop over tiles of nl.tile_size.pmax rows."
        )
    capacity = trace.psum_bytes if space == PSUM else partition_bytes(trace.chip.engines)
    partition, start = address or (0, 0)
    if start < 0 or start + nbytes > capacity:
        fail(
            f"A tile exceeds the capacity of {space.upper()}",
            f"it takes the bytes from {start:,} to {start + nbytes:,} of a partition, which has {capacity:,}",
            "Use a smaller tile" + (", or a lower address." if address else "."),
        )
    if partition and partition not in (legal := first_partitions(shape[0])):
        text = f"A tile of {shape[0]} partitions cannot start at partition {partition}"
        fail(text, f"it can start only at {list(legal)}", "Change the address's first number.")
    if space == PSUM and start % PSUM_BANK_BYTES:
        text = f"A tile in PSUM cannot start at byte {start}"
        fail(text, "it must start on a bank", f"Use a multiple of {PSUM_BANK_BYTES}.")


def ndarray(shape: Any, dtype: Any, buffer: Any = sbuf, name: str = "", address: Any = None) -> NkiTensor:
    """Allocate an uninitialized tensor. `address` is its first partition, and its first byte in each."""
    trace, dtype = current(), dtypes.name_of(dtype)
    shape = tuple(map(operator.index, shape)) if hasattr(shape, "__iter__") else (operator.index(shape),)
    if buffer is dtypes.INPUT:
        buffer = shared_hbm
    elif type(buffer) is not MemoryRegion:
        fail(
            f"Invalid buffer {buffer!r}",
            "it must be a memory region",
            "Pass nl.sbuf, nl.psum or nl.shared_hbm.",
        )
    if not shape or min(shape) < 1:
        fail(f"Invalid shape {shape}", "each dimension has at least one element", "Skip an empty edge tile.")
    size, scope = math.prod(shape), trace.scope
    if dtypes.is_on_chip(buffer):
        space, row = SBUF if buffer is sbuf else PSUM, size // shape[0]
        address = None if address is None else tuple(map(operator.index, address))
        _check_tile(trace, space, shape, row * SIZES[dtype], address)
        memory = Buffer(space, FORMATS[dtype], shape[0], row, trace.source(), address)
    else:
        memory = Buffer(HBM, FORMATS[dtype], 1, size, trace.source())
        if buffer is shared_hbm:
            memory = trace.shared.setdefault(trace.shared_key((name, shape, dtype)), memory)
    return NkiTensor(Storage(memory, buffer, name, scope), dtype, shape, dense_strides(shape))


def full(shape: Any, fill_value: Any, dtype: Any, buffer: Any = sbuf, name: str = "") -> NkiTensor:
    x = ndarray(shape, dtype, buffer, name)
    value = Call("full").number("fill_value", fill_value)
    value = int(value) if FORMATS[x.dtype] in dtypes.INTEGERS else value
    if dtypes.is_on_chip(buffer):
        arithmetic.memset(x, value)
    elif x.buffer is not shared_hbm or current().cores == 1:
        current().emit("memset", DMA, (x.access(),), (value,))
    else:  # It is filled before either core starts, so that neither undoes the other's stores.
        x.access().buffer.data = np.full(x.size, value, dtypes.ON_HOST[FORMATS[x.dtype]]).tobytes()
    return x


def zeros(shape: Any, dtype: Any, buffer: Any = sbuf, name: str = "") -> NkiTensor:
    return full(shape, 0, dtype, buffer, name)


def ones(shape: Any, dtype: Any, buffer: Any = sbuf, name: str = "") -> NkiTensor:
    return full(shape, 1, dtype, buffer, name)


def zeros_like(x: Any, dtype: Any = None, buffer: Any = None, name: str = "") -> NkiTensor:
    return zeros(x.shape, dtype or x.dtype, buffer or x.buffer, name)


def empty_like(
    x: Any,
    dtype: Any = None,
    buffer: Any = None,
    name: str = "",
    *,
    transpose_axes: Sequence[int] | None = None,
    address: Any = None,
) -> Any:
    """Allocate a tensor of the shape of `x`, or of what `dma_transpose` makes of it. A grid gives a grid."""
    if transpose_axes is not None:
        return ndarray(
            [x.data.shape[axis] for axis in transpose_axes], dtype or x.dtype, buffer or sbuf, name, address
        )
    if not isinstance(x, NkiTensor):
        return x.allocated_like(dtype or x.dtype, buffer or x.buffer, name, address)
    return ndarray(x.shape, dtype or x.dtype, buffer or x.buffer, name, address)


def rand(shape: Any, dtype: Any, buffer: Any = sbuf, name: str = "") -> NkiTensor:
    """A tile of uniform numbers from 0 to 1."""
    x = ndarray(shape, dtype, buffer, name)
    current().emit("uniform", VECTOR, (Call("rand").tile("the result", x),), (0.0, 1.0))
    return x


def random_seed(seed: Any) -> None:
    randomness.set_rng_seed(seed)


def shared_constant(constant: Any) -> NkiTensor:
    """A tensor in shared HBM that holds an array, or the contents of a `.npy` file."""
    array = np.load(constant) if isinstance(constant, str | os.PathLike) else np.asarray(constant)
    x = ndarray(array.shape, array.dtype, shared_hbm, "constant")
    memory, data = x.access().buffer, array.tobytes()
    if memory.data not in (None, data):
        fail(
            "A shared constant differs between the cores", "both read one tensor", "Let each slice its part."
        )
    memory.data = data
    return x


def shared_identity_matrix(n: int, dtype: Any = dtypes.uint8, dst: Any = None) -> NkiTensor:
    dst = ndarray((n, n), dtype) if dst is None else dst
    dma.dma_copy(dst, shared_constant(np.eye(n, dtype=dtypes.ON_HOST[FORMATS[dst.dtype]])))
    return dst


def loop_range(start: int, stop: int | None = None, step: int = 1) -> range:
    """Python's `range`. Every loop of a kernel is unrolled."""
    return range(0, start, step) if stop is None else range(start, stop, step)


def program_id(axis: int = 0) -> int:
    return current().core if axis == 0 else 0


def num_programs(axes: Any = 0) -> int:
    return current().cores if axes is None or 0 in np.atleast_1d(axes) else 1


def program_ndim() -> int:
    return int(current().has_grid)


def device_print(print_prefix: str, tensor: Any) -> None:
    call = Call("device_print")
    call.trace.emit("print", FREE, (), (call.tensor("tensor", tensor),), (str(print_prefix),), by_rows=False)


@contextmanager
def no_reorder() -> Iterator[None]:
    """Keep the block's instructions in the order of the program."""
    (trace := current()).note_scheduling(NO_REORDER)
    trace.regions.append(region := (NO_REORDER, trace.source()))
    yield
    trace.regions.remove(region)


def profiler_region_open(name: str) -> None:
    (trace := current()).require("profiler_region_open")
    trace.note_scheduling("profiler regions")
    trace.regions.append((name, trace.source()))


def profiler_region_close(name: str | None = None) -> None:
    (trace := current()).require("profiler_region_close")
    names = [each for each, _ in trace.regions if each != NO_REORDER]
    if not names or name not in (None, names[-1]):
        fail(
            "No such profiler region is open", f"the open ones are {names}", "Close the innermost one first."
        )
    del trace.regions[max(at for at, (each, _) in enumerate(trace.regions) if each == names[-1])]
