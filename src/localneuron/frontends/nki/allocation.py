"""`nki.compiler`: direct allocation, and the decorators that set the compiler's options."""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from localneuron import differences
from localneuron.frontends.nki.core import trace
from localneuron.frontends.nki.core.loop_index import LoopIndex, concrete
from localneuron.frontends.nki.core.trace import Placement, current
from localneuron.frontends.nki.kernel import Kernel
from localneuron.kernels.errors import KernelError, KernelTypeError
from localneuron.targets.scratchpads import (
    PSUM_BANK_BYTES,
    PSUM_BANKS,
    RESERVED_SBUF_BYTES,
    first_partitions,
    partition_bytes,
)

Allocator = Callable[..., Sequence[int]]

_BY_KEYWORD = differences.Refusal(
    "The function of `sbuf.alloc` or `psum.alloc` gets `idx`, `pdim_size` and `fdim_size` by keyword.",
    "public client",
    fix="Name its parameters idx, pdim_size and fdim_size.",
    raises=KernelTypeError,
)


def _call_allocator(func: Allocator, index: tuple[int, ...], partitions: int, nbytes: int) -> Sequence[int]:
    keywords = {"idx": index, "pdim_size": partitions, "fdim_size": nbytes}
    try:
        inspect.signature(func).bind(**keywords)
    except TypeError as error:
        mismatch = str(error)
    else:
        return func(**keywords)
    text = f"{getattr(func, '__name__', 'The allocation function')}() {mismatch}"
    current().once(_BY_KEYWORD.refuse, text, cause="the device passes an allocator its arguments by keyword")
    return func(index, partitions, nbytes)


def _require(holds: bool, space: str, rule: str, index: tuple[int, ...], place: Sequence[int]) -> None:
    if not holds:
        raise KernelError(
            f"Invalid {space} allocation: {rule}",
            cause=f"the block {index} is placed at {tuple(place)}",
            fix="Change the allocation function, or its base address and numbers of tiles.",
        )


def _numbers(place: Any, *names: str) -> list[Any]:
    """Check what an allocation function returned. Numbers that depend on a loop index stay symbolic."""
    try:
        pairs = zip(place, names, strict=True)
        return [x if type(x) is LoopIndex else int(operator.index(x)) for x, _ in pairs]
    except (TypeError, ValueError):
        raise KernelTypeError(
            f"An allocation must give the integers ({', '.join(names)}), but got {place!r}",
            cause="they are where a block lies",
            fix="Return a tuple, and divide with //.",
        ) from None


def _physical_tile(index: tuple[int, ...], counts: Sequence[int]) -> int:
    """Return the number of the physical tile that a block uses."""
    if counts and index and len(counts) != len(index):
        raise KernelError(
            f"The numbers of tiles {tuple(counts)} must be empty, or one for each block dimension",
            cause=f"the tensor has {len(index)} block dimensions, which are those before its par_dim",
        )
    return sum(
        i % count * math.prod(counts[dim + 1 :])
        for dim, (i, count) in enumerate(zip(index, counts, strict=False))
    )


class sbuf:
    @staticmethod
    def alloc(func: Allocator) -> Placement:
        """`func(idx, pdim_size, fdim_size)` gives each block's `(start_partition, byte_addr)`."""

        def locate(index: tuple[int, ...], partitions: int, nbytes: int) -> tuple[int, int]:
            start, address = place = _numbers(
                _call_allocator(func, index, partitions, nbytes), "start_partition", "byte_addr"
            )
            starts = first_partitions(partitions)
            rule = f"start_partition of a tile of {partitions} partitions must be one of {list(starts)}"
            _require(concrete(start) in starts, "SBUF", rule, index, place)
            size = partition_bytes(current().chip.engines)
            limit = size - RESERVED_SBUF_BYTES
            rule = (
                f"a tile of {nbytes} bytes must start between byte 0 and {limit}, and "
                "end within the partition"
            )
            _require(0 <= address < limit and address + nbytes <= size, "SBUF", rule, index, place)
            if address + nbytes > limit:
                current().warn_may_refuse(
                    "A directly allocated tile reaches into the part of SBUF that the compiler keeps",
                    cause=f"it ends at byte {address + nbytes}, and a kernel's own memory at {limit}",
                )
            return start, address

        return Placement(trace.sbuf.space, locate=locate)

    @staticmethod
    def mod_alloc(
        *,
        base_addr: int,
        base_partition: int = 0,
        num_par_tiles: Sequence[int] = (),
        num_free_tiles: Sequence[int] = (),
    ) -> Placement:
        """Assign blocks to a fixed number of physical tiles, round-robin."""
        _require(
            not concrete(base_partition), "SBUF", "base_partition must be 0", (), (base_partition, base_addr)
        )
        return sbuf.alloc(
            lambda idx, pdim_size, fdim_size: (
                _physical_tile(idx, num_par_tiles) * pdim_size,
                base_addr + _physical_tile(idx, num_free_tiles) * fdim_size,
            )
        )

    @staticmethod
    def auto_alloc() -> Placement:
        return trace.sbuf


class psum:
    @staticmethod
    def alloc(func: Allocator) -> Placement:
        """`func(idx, pdim_size, fdim_size)` gives each block's `(bank_id, start_partition, byte_addr)`."""

        def locate(index: tuple[int, ...], partitions: int, nbytes: int) -> tuple[int, int]:
            place = _numbers(
                _call_allocator(func, index, partitions, nbytes), "bank_id", "start_partition", "byte_addr"
            )
            bank, start, address = place
            _require(0 <= bank < PSUM_BANKS, "PSUM", f"bank_id must be below {PSUM_BANKS}", index, place)
            _require(
                not concrete(start) and not concrete(address),
                "PSUM",
                "start_partition and byte_addr must be 0",
                index,
                place,
            )
            rule = f"a tile of {nbytes} bytes per partition cannot span banks of {PSUM_BANK_BYTES}"
            _require(nbytes <= PSUM_BANK_BYTES, "PSUM", rule, index, place)
            return 0, bank * PSUM_BANK_BYTES

        return Placement(trace.psum.space, locate=locate)

    @staticmethod
    def mod_alloc(
        *,
        base_bank: int,
        base_addr: int = 0,
        base_partition: int = 0,
        num_bank_tiles: Sequence[int] = (),
        num_par_tiles: Sequence[int] = (),
        num_free_tiles: Sequence[int] = (),
    ) -> Placement:
        """Assign blocks to a fixed number of banks, round-robin."""
        return psum.alloc(
            lambda idx, pdim_size, fdim_size: (
                base_bank + _physical_tile(idx, num_bank_tiles),
                base_partition + _physical_tile(idx, num_par_tiles) * pdim_size,
                base_addr + _physical_tile(idx, num_free_tiles) * fdim_size,
            )
        )

    @staticmethod
    def auto_alloc() -> Placement:
        return trace.psum


def _option_decorator(name: str, func: Any) -> Any:
    return (lambda later: _option_decorator(name, later)) if func is None else Kernel.of(func, **{name: True})


def skip_middle_end_transformations(func: Any = None) -> Any:
    return _option_decorator("skip_middle_end_transformations", func)


def enable_stack_allocator(func: Any = None, log_level: int = 50) -> Any:
    return _option_decorator("enable_stack_allocator", func)


def force_auto_alloc(func: Any = None) -> Any:
    """Ignore the kernel's direct allocations."""
    return _option_decorator("force_auto_alloc", func)


@dataclass(frozen=True)
class multi_buffer:
    """A loop directive. The prediction ignores it, since it always overlaps iterations."""

    factor: int = 2


@dataclass(frozen=True)
class no_reorder:
    """A loop directive, which the prediction ignores."""
