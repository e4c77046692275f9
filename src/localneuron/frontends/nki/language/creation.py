"""The functions that declare tensors, and the constants that kernels size their tiles by."""

import itertools
import sys
import warnings
from typing import Any

import numpy as np

from localneuron import differences
from localneuron.errors import user_frame
from localneuron.frontends.nki import signatures
from localneuron.frontends.nki.core import accesses, dtypes, emit
from localneuron.frontends.nki.core.indices import Grid, mgrid
from localneuron.frontends.nki.core.loop_index import LoopIndex, concrete
from localneuron.frontends.nki.core.masks import NOTHING, region_of
from localneuron.frontends.nki.core.tensors import Tensor, sizes_of, too_many_partitions
from localneuron.frontends.nki.core.trace import Locate, Placement, Storage, Trace, current, refuse, sbuf
from localneuron.kernels.errors import KernelTypeError, KernelValueError, listed
from localneuron.kernels.formats import ITEMSIZES, cast
from localneuron.kernels.ir import GPSIMD, HBM, PSUM, VECTOR, dense_strides
from localneuron.targets import scratchpads
from localneuron.targets.chips import PARTITIONS

sbuf_min_align, psum_min_align = 1, 4


class tile_size:
    pmax = PARTITIONS
    psum_fmax = scratchpads.PSUM_BANK_BYTES // 4
    gemm_stationary_fmax = scratchpads.STATIONARY_COLUMNS
    gemm_moving_fmax = scratchpads.MOVING_COLUMNS
    bn_stats_fmax = 512
    sbuf_min_align = sbuf_min_align
    psum_min_align = psum_min_align


def gemm_grid() -> Grid:
    """Index tiles for the largest result of a matmul."""
    return mgrid[0 : tile_size.gemm_stationary_fmax, 0 : tile_size.gemm_moving_fmax]


def gemm_stationary_grid() -> Grid:
    """Index tiles for the largest stationary operand of a matmul."""
    return mgrid[0 : tile_size.pmax, 0 : tile_size.gemm_stationary_fmax]


class fp32:
    min = float(np.finfo(np.float32).min)


differences.Matched(
    "Block dimensions before `par_dim` work, with a `DeprecationWarning`, as the release notes say. The "
    "manual's list of errors calls them removed, but its tutorials use them.",
    "manual",
)

_ANYWHERE_SHARED = "skip-non-top-level-shared-hbm-check"


class par_dim(int):
    """Marks the partition dimension in a shape. Those before it are block dimensions."""

    __slots__ = ()


def _is_at_top_level(trace: Trace) -> bool:
    if _ANYWHERE_SHARED in str(trace.options.get("experimental_flags", "")):
        return True
    if trace.scope.parent or trace.depth:
        return False
    frame = user_frame(sys._getframe())
    while frame and frame.f_code.co_name in ("<listcomp>", "<genexpr>"):
        frame = frame.f_back
    return not trace.bodies or not frame or frame.f_code in trace.bodies


def _shared(trace: Trace, storage: Storage) -> Storage:
    """Give all instances of a grid one tensor, matched by the order in which they declare them."""
    if not _is_at_top_level(trace):
        refuse(
            "shared_hbm buffer can only be created top level kernel scope",
            cause="this one is declared in a loop, a branch or a function that the kernel calls",
            fix="Declare it in the kernel's own body, and pass it down.",
        )
    number = trace.private["shared"] = trace.private.get("shared", -1) + 1
    storage.owners = ()
    storage = trace.shared.setdefault(("tensor", number), storage)
    storage.scope = trace.scope
    return storage


def _declared(shape: Any, dtype: Any, buffer: Any, fill: Any = None, is_lazy: bool = False) -> Tensor:
    trace, sizes, place = current(), sizes_of(shape), sbuf if buffer is None else buffer
    format = "f32" if dtype is None else dtypes.name_of(dtype)
    if not isinstance(place, Placement):
        raise KernelTypeError(
            f"Unsupported buffer: {buffer!r}",
            cause="it must be nl.sbuf, nl.psum, an HBM buffer or an allocation",
        )
    if min(sizes, default=1) < (1 if place.space == HBM else 0):
        raise KernelValueError(f"Invalid shape {listed(sizes)}", cause="a tensor's sizes must be positive")
    if place.space == HBM:
        if fill is not None:
            refuse(
                "Creating HBM tensor with init value is not supported.",
                cause="only nl.ndarray can declare a tensor in HBM",
                fix="Declare it with nl.ndarray, and fill it with nl.store.",
            )
        storage = Storage(trace, HBM, format, sizes, trace.source())
        storage.fill = None if fill is None else (dtypes.immediate(fill), False)
        storage.is_written = fill is not None
        storage = _shared(trace, storage) if place.is_shared else storage
        trace.private.setdefault("hbm", {}).setdefault(storage.source, storage)
        return Tensor(storage, format, 0, sizes, dense_strides(sizes))
    if len(sizes) < 2:
        refuse(
            f"Insufficient rank: a tile in {place.space.upper()} must have at least 2 dimensions, but got "
            f"{listed(sizes)}",
            cause="on-chip memory has a partition dimension and a free one",
            fix=f"Use the shape {listed((*sizes, 1, 1)[:2])}.",
        )
        sizes = (*sizes, 1, 1)[:2]
    blocks = next((dim for dim, size in enumerate(shape) if type(size) is par_dim), 0)
    if blocks:
        _deprecate_blocks(trace)
    sizes += (1,) * (len(sizes) == blocks + 1)
    if sizes[blocks] > PARTITIONS:
        raise too_many_partitions(sizes[blocks])
    storage = Storage(trace, place.space, format, sizes, trace.source(), blocks)
    if place.locate and not trace.options.get("force_auto_alloc"):
        _place(trace, storage, place.locate, fill)
    else:
        accesses.note_automatic(trace, storage)
    if fill is not None:
        # PSUM is zeroed by the first matmul that accumulates in it.
        storage.fill = dtypes.immediate(fill), not (is_lazy or (place.space == PSUM and not fill))
    return Tensor(storage, format, 0, sizes, dense_strides(sizes), blocks)


def _deprecate_blocks(trace: Trace) -> None:
    text = "Block dimension is deprecated. The leading dimension of a tile must be the partition dimension."
    if (source := trace.source()) and trace.is_first(text, source):
        warnings.warn_explicit(text, DeprecationWarning, source.file, source.line)


def _addresses(trace: Trace, storage: Storage, locate: Locate) -> list[tuple[int, int]]:
    """Return each block's address.

    The device traces a loop's body once, so an allocator that counts in Python advances only once.
    """
    layout = storage.partitions, storage.row * ITEMSIZES[storage.dtype]
    key = "addresses", trace.scope.visit(storage.source), storage.space, storage.blocks, layout
    if key in trace.shared:
        return trace.shared[key]
    places = [locate(index, *layout) for index in itertools.product(*map(range, storage.blocks))]
    addresses = [(concrete(partition), concrete(byte)) for partition, byte in places]
    if not any(isinstance(number, LoopIndex) for place in places for number in place):
        trace.shared[key] = addresses
    return addresses


def _place(trace: Trace, storage: Storage, locate: Locate, fill: Any) -> None:
    if fill is not None:
        refuse(
            "Creating SBUF/PSUM tensor with init value is not supported in allocated NKI kernels.",
            cause="a directly allocated tensor can only be declared with nl.ndarray",
            fix="Declare it with nl.ndarray, and assign the value with [...] =.",
        )
    storage.addresses, trace.direct = _addresses(trace, storage, locate), trace.direct or storage.source
    trace.placed += 1
    if trace.automatic:
        accesses.refuse_mixed_allocation(trace)


@signatures.api
def ndarray(
    shape: Any, dtype: Any = None, *, buffer: Any = None, lazy_initialization: bool = False
) -> Tensor:
    """A new tensor with undefined contents, in SBUF unless `buffer` says otherwise."""
    return _declared(shape, dtype, buffer)


@signatures.api
def full(
    shape: Any, fill_value: Any, dtype: Any = None, *, buffer: Any = None, lazy_initialization: bool = False
) -> Tensor:
    """A new on-chip tensor of one value."""
    return _declared(shape, dtype, buffer, fill_value, lazy_initialization)


@signatures.api
def zeros(shape: Any, dtype: Any = None, *, buffer: Any = None, lazy_initialization: bool = False) -> Tensor:
    return full(shape, 0, dtype, buffer=buffer, lazy_initialization=lazy_initialization)


@signatures.api
def ones(shape: Any, dtype: Any = None, *, buffer: Any = None, lazy_initialization: bool = False) -> Tensor:
    return full(shape, 1, dtype, buffer=buffer, lazy_initialization=lazy_initialization)


def _like(a: Any, dtype: Any) -> tuple[list[int], Any]:
    """Return the shape and the dtype for a tensor like `a`."""
    blocks = getattr(a, "blocks", 0)
    shape = [par_dim(size) if dim == blocks else size for dim, size in enumerate(a.shape)]
    return shape, a.dtype if dtype is None else dtype


@signatures.api
def empty_like(a: Any, dtype: Any = None, *, buffer: Any = None, lazy_initialization: bool = False) -> Tensor:
    return ndarray(*_like(a, dtype), buffer=buffer)


@signatures.api
def zeros_like(a: Any, dtype: Any = None, *, buffer: Any = None, lazy_initialization: bool = False) -> Tensor:
    return zeros(*_like(a, dtype), buffer=buffer, lazy_initialization=lazy_initialization)


@signatures.api
def rand(shape: Any, dtype: Any = np.float32) -> Tensor:
    """A tile of numbers that are uniform between 0 and 1."""
    sizes = sizes_of(shape)
    return emit.produce("rand", VECTOR, (), (), sizes + (1,) * (2 - len(sizes)), dtypes.name_of(dtype))


@signatures.api
def random_seed(seed: Any, *, mask: Any = None) -> None:
    """Seed the generator behind `rand` and `dropout`, with a number or a tile of one."""
    if region_of(mask, (1, 1)) is not NOTHING:
        seed = seed if type(seed) is Tensor else dtypes.immediate(seed)
        emit.perform("seed", GPSIMD, (), [accesses.read(current(), seed) if type(seed) is Tensor else seed])


@signatures.api
def shared_constant(constant: Any, dtype: Any = None) -> Tensor:
    """A read-only tensor in HBM that holds an array."""
    array = dtypes.stored(np.asarray(constant))
    format = dtypes.name_of(np.asarray(constant).dtype if dtype is None else dtype)
    return emit.constant(cast(array, format), format)


@signatures.api
def shared_identity_matrix(n: int, dtype: Any = np.uint8) -> Tensor:
    return shared_constant(np.identity(n, np.uint8), dtype)
