"""Check a kernel's instructions against the limits that the device's compiler enforces after tracing.

It checks each instruction's operands, directly allocated tiles that overlap, and the live bytes in SBUF and
PSUM.
"""

import itertools
import weakref
from array import array

import numpy as np

from localneuron import differences
from localneuron.errors import Source
from localneuron.kernels.accumulation import Accumulation
from localneuron.kernels.errors import KernelError, NkiValidationError, Reporter, assigned_at
from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.ir import DMA, FREE, HBM, LOOP, PSUM, REPEAT, SBUF, Access, Buffer, Instruction
from localneuron.kernels.placement import SharedMemory
from localneuron.settings.kernels import NKI_STRICT
from localneuron.targets.chips import PARTITIONS, Chip, Engines, KiB
from localneuron.targets.scratchpads import (
    MOVING_COLUMNS,
    PSUM_BANK_BYTES,
    PSUM_BYTES,
    QUADRANT,
    first_partitions,
    partition_bytes,
)

STRIDED = "A tile's partitions are accessed with a stride, or along a free axis"
_MOST_COLUMNS, _LONGEST_STRIDE = 2**16, 2**15 - 1
_SURELY_FITTING = 2**15  # Elements of any type, in a partition of any chip.

_FIRST_PARTITION = differences.Refusal(
    "An engine's operand starts at partition 0, or at 64 if it has up to 64 partitions, or at 32 or 96 if it "
    "has up to 32. DMA may start anywhere.",
    "public log",
    fix="Keep those rows in a tile of their own, or move them with nisa.dma_copy, which can start anywhere.",
    raises=NkiValidationError,
)
_PARTITION_STRIDE = differences.Refusal(
    "An engine's operand lies in consecutive partitions, in rising order.",
    "manual",
    fix="Rearrange the rows in the load from HBM, or use nisa.nc_transpose.",
    raises=NkiValidationError,
)
_OPERANDS_FIT = differences.Refusal(
    "The whole SBUF tiles that one instruction touches must fit a partition together, and one that is both "
    "read and written counts twice (`GCA035`).",
    "public log",
    fix="Declare smaller tiles, each in the loop that uses it.",
    raises=KernelError,
)
_MAY_BE_SPLIT = differences.PossibleRefusal(
    "An operand beyond what one instruction can address, which the compiler may split: "
    "over 64K elements in a partition, a stride over 32,767, a PSUM tile wider than a bank, or a "
    "fill or a masked operand that starts at another partition.",
    "manual",
)
differences.Matched(
    "An operand may have more than the 4 free dimensions that one instruction has, as in AWS's interpolation "
    "kernels.",
    "public client",
)


def _check_partitions(report: Reporter, instruction: Instruction, x: Access) -> None:
    if x.gathers or not x.size:
        return
    first, count, source = x.first_partition, x.shape[0], instruction.source
    if not x.is_by_partition:
        if not x.strides[0] * ITEMSIZES[x.dtype] % x.buffer.row_bytes and x.stays_in_partition:
            cause = "an engine reads and writes consecutive partitions, one for each of its lanes"
            report.refuse_in_compiler(_PARTITION_STRIDE, STRIDED, cause=cause, source=source)
    elif first not in (legal := first_partitions(count)):
        cause = f"an engine's operand of {count} partitions can start only at {list(legal)}"
        text = f"Invalid access of {count} partitions starting at partition {first}"
        if source in report.masked_starts:
            text = f"A mask makes an operand start at partition {first}"
            fix = "Compute all the rows, and mask the store instead."
            report.once(_MAY_BE_SPLIT.warn, text, cause=cause, fix=fix, source=source)
        elif instruction.op == "memset":  # Two of the manual's examples fill a tile row by row.
            report.once(_MAY_BE_SPLIT.warn, text, cause=cause, fix=_FIRST_PARTITION.fix, source=source)
        else:
            report.refuse_in_compiler(
                _FIRST_PARTITION, f"BIR verification failed: {text}", cause=cause, source=source
            )


def _check_free_axes(report: Reporter, instruction: Instruction, x: Access) -> None:
    if instruction.op == "memset":  # The compiler splits a fill of any size.
        return
    strides = [abs(stride) for size, stride in zip(x.shape[1:], x.strides[1:], strict=True) if size > 1]
    if x.buffer.space == PSUM and x.buffer.row_bytes > PSUM_BANK_BYTES:
        what = f"a PSUM tile of {x.buffer.row} elements in each partition, and a bank holds 512 of fp32"
    elif x.columns > _MOST_COLUMNS:
        what = f"{x.columns} elements in each partition, and an instruction takes {_MOST_COLUMNS}"
    elif (stride := max(strides, default=0)) > _LONGEST_STRIDE:
        what = f"a stride of {stride} elements, and an instruction's is at most {_LONGEST_STRIDE}"
    else:
        return
    report.once(
        _MAY_BE_SPLIT.warn,
        "An operand exceeds what one instruction can address",
        cause=f"it has {what}. The compiler may refuse it",
        fix="Split it into smaller tiles.",
        source=instruction.source,
    )


def _check_room(report: Reporter, instruction: Instruction, capacity: int) -> None:
    """Refuse an instruction whose tiles cannot be in one SBUF partition together."""
    reads, writes = (
        list(dict.fromkeys(x.buffer for x in operands if type(x) is Access and x.buffer.space == SBUF))
        for operands in (instruction.srcs, instruction.dsts)
    )
    # These two name their destination as a source only to keep the elements that they leave alone.
    tiles = [x for x in reads if x not in writes or instruction.op not in ("select", "shuffle")] + writes
    sizes = [x.row_bytes for x in tiles]
    # A tile that cannot fit by itself has to be split, and one with an address has its room already.
    if sum(sizes) <= capacity or max(sizes) > capacity or any(x.address for x in tiles):
        return
    parts = ", ".join(f"{assigned_at(x.source) or 'tmp'}: {x.row_bytes}" for x in tiles)
    opcode = instruction.op.title().replace("_", "")
    report.refuse_in_compiler(
        _OPERANDS_FIT,
        f"[GCA035] Instruction with opcode: {opcode} couldn't be allocated in SB. Total Accessed Bytes per "
        f"partition by instruction: {sum(sizes)}. Total SB Partition Size: {capacity}",
        cause=f"all the tiles that it touches must be in SBUF, whole, at once. Their bytes are {parts}",
        source=instruction.source,
    )


_OVERWRITTEN = "A directly allocated tile is read after another tile has overwritten it"
_OVERLAP_FIX = "Give tiles that are live together addresses of their own."
_IN_SBUF = differences.WrongResult(
    "Directly allocated SBUF tiles that overlap overwrite each other.", "manual", fix=_OVERLAP_FIX
)
_IN_PSUM = differences.Refusal(
    "Directly allocated PSUM tiles cannot be live in one bank together (`SCH713`).",
    "manual",
    fix=_OVERLAP_FIX,
    raises=KernelError,
)


def _bytes_of(buffer: Buffer, rows: range, columns: range) -> Access:
    """Return an access to the bytes of `buffer` at these absolute partitions and byte addresses."""
    assert buffer.address
    offset = (rows.start - buffer.address[0]) * buffer.row_bytes + columns.start - buffer.address[1]
    return Access(buffer, "ui8", offset, (len(rows), len(columns)), (buffer.row_bytes, 1))


class _Overlaps:
    """Tracks which directly allocated tile last wrote each byte of each quadrant, and when.

    Each tile has a buffer of its own. Before one is read, whatever other tiles have since written over it is
    copied in, so that the kernel reads what the device would. A tile's id is the time of its first write.
    """

    def __init__(self, engines: Engines, shares_memory: bool = False) -> None:
        """With `shares_memory` the tiles are moved into one buffer afterwards, and need no copies."""
        self._shares_memory = shares_memory
        # Read first, so meant to show another tile.
        self._aliases: weakref.WeakSet[Buffer] = weakref.WeakSet()
        capacities = {SBUF: partition_bytes(engines), PSUM: PSUM_BYTES}
        self._maps = {
            space: np.zeros((2, PARTITIONS // QUADRANT, nbytes), np.int32)
            for space, nbytes in capacities.items()
        }
        self._first_write: weakref.WeakKeyDictionary[Buffer, int] = weakref.WeakKeyDictionary()
        self._latest: dict[tuple, Buffer] = {}  # At each place. Its contents must outlive its last use.
        self._clock = itertools.count(1)

    def _under(self, access: Access) -> tuple[np.ndarray, int, int]:
        """Return the part of the map that an access covers, with that part's first quadrant and byte."""
        buffer = access.buffer
        assert buffer.address
        first, count = access.first_partition, access.shape[0]
        if not access.is_by_partition:
            first, count = buffer.address[0], buffer.partitions
        low, high = (buffer.address[1] + end for end in access.byte_range())
        quadrants = slice(first // QUADRANT, (first + count - 1) // QUADRANT + 1)
        return self._maps[buffer.space][:, quadrants, low:high], quadrants.start, low

    def add(self, report: Reporter, instruction: Instruction) -> list[Instruction]:
        """Record `instruction`, and return the copies that must run before it."""
        copies = []
        for access in instruction.reads() + [x for x in instruction.dsts if x and instruction.combine]:
            if access.buffer.address and (first_write := self._first_write.get(access.buffer)):
                (owners, times), quadrant, low = self._under(access)
                if (is_lost := (owners != first_write) & (times > first_write)).any():
                    _report_overlap(report, access.buffer, instruction, self._shares_memory)
                    if not self._shares_memory:
                        copies += self._copies(access.buffer, owners * is_lost, quadrant, low, instruction)
            elif access.buffer.address and self._shares_memory:
                self._aliases.add(access.buffer)
        for written in instruction.dsts:
            if written and (buffer := written.buffer).address and buffer not in self._aliases:
                now, under = next(self._clock), self._under(written)[0]
                under[0], under[1] = self._first_write.setdefault(buffer, now), now
                self._latest[buffer.space, buffer.address, buffer.partitions, buffer.row_bytes] = buffer
        return copies

    def _copies(
        self, victim: Buffer, owners: np.ndarray, quadrant: int, low: int, reader: Instruction
    ) -> list[Instruction]:
        writers, copies = {first_write: buffer for buffer, first_write in self._first_write.items()}, []
        for top, row in zip(itertools.count(quadrant * QUADRANT, QUADRANT), owners, strict=False):
            edges = [0, *(np.flatnonzero(np.diff(row)) + 1).tolist(), len(row)]
            for start, stop in itertools.pairwise(edges):
                if writer := writers.get(int(row[start])):
                    ends = (x.address[0] + x.partitions for x in (victim, writer) if x.address)
                    place = range(top, min(top + QUADRANT, *ends)), range(low + start, low + stop)
                    dst, src = _bytes_of(victim, *place), _bytes_of(writer, *place)
                    copies.append(Instruction("copy", FREE, (dst,), (src,), (), reader.source))
        return copies


def _report_overlap(report: Reporter, buffer: Buffer, reader: Instruction, shares_memory: bool) -> None:
    assert buffer.address
    partition, byte = buffer.address
    cause = (
        f"the tile from {buffer.source} lies at partition {partition}, byte {byte} of "
        f"{buffer.space.upper()}, which another one used meanwhile"
    )
    if buffer.space == PSUM and not shares_memory:
        text = f"[SCH713] Violation of accumulation group interleaving. {_OVERWRITTEN}"
        report.refuse_in_compiler(_IN_PSUM, text, cause=cause, source=reader.source)
    else:
        report.once(
            _IN_SBUF.report,
            _OVERWRITTEN,
            cause=f"{cause}, so it holds that one's bytes",
            source=reader.source,
        )


_SPILLS = differences.PossibleRefusal(
    "Live tiles that do not fit in SBUF or PSUM. The compiler spills them, or fails with `GCA046`.", "manual"
)

_CAPACITY = differences.Refusal(
    "The tiles of an `nki` kernel that are live together must fit in SBUF and PSUM. A tile is live from its "
    "first use to its last, in the order of the program.",
    raises=NkiValidationError,
)
_MOST_STEPS = 2**16  # Of history. Beyond it the older half is judged and dropped.


class _Occupancy:
    """Tracks the peak of live bytes in SBUF and PSUM. A tile is live from its first access to its last."""

    def __init__(self, engines: Engines, psum_bytes: int = PSUM_BYTES, is_strict: bool = False) -> None:
        self._capacities = {SBUF: partition_bytes(engines), PSUM: psum_bytes}
        self._is_strict = is_strict
        self._changes = {space: array("q") for space in self._capacities}  # In live bytes, at each step.
        self._sources: list[Source | None] = []
        self._dropped = 0
        self._peaks: dict[str, tuple[int, Source | None]] = dict.fromkeys(self._capacities, (0, None))

    def add(self, instruction: Instruction, accesses: list[Access]) -> None:
        if len(self._sources) == _MOST_STEPS:
            self._find_peaks(_MOST_STEPS // 2)
        step = len(self._sources)
        self._sources.append(instruction.source)
        for changes in self._changes.values():
            changes.append(0)
        for access in accesses:
            buffer = access.buffer
            if buffer.space != HBM and not buffer.address:
                if buffer.touched >= 0:
                    changes, nbytes = self._changes[buffer.space], buffer.row * ITEMSIZES[buffer.dtype]
                    if self._is_strict:  # Tiles of few partitions can lie above each other.
                        nbytes //= len(first_partitions(buffer.partitions))
                    changes[max(buffer.touched - self._dropped, 0)] += nbytes
                    changes[step] -= nbytes
                buffer.touched = step + self._dropped

    def _find_peaks(self, count: int) -> None:
        for space, changes in self._changes.items():
            live = np.cumsum(changes[:count])
            if count and live.max() > self._peaks[space][0]:
                self._peaks[space] = int(live.max()), self._sources[live.argmax()]
            del changes[:count]
            if changes:
                changes[0] += int(live[-1])
        del self._sources[:count]
        self._dropped += count

    @property
    def step(self) -> int:
        return len(self._sources) + self._dropped

    def finish(self) -> None:
        self._find_peaks(len(self._sources))
        for space, (peak, source) in self._peaks.items():
            if peak > self._capacities[space] and self._is_strict:
                (_CAPACITY.refuse if NKI_STRICT.get() else _CAPACITY.tolerate)(
                    f"A kernel's live tiles exceed the capacity of {space.upper()}",
                    cause=f"here they take {peak:,} bytes of each partition, which has "
                    f"{self._capacities[space]:,}. At best the compiler spills them, which is slow",
                    fix="Use smaller tiles, or finish with each tile before the next ones are written. To "
                    f"time the kernel with its spills, set {NKI_STRICT.name}=0.",
                    source=source,
                )
            elif peak > self._capacities[space]:
                _SPILLS.warn(
                    f"A kernel's live tiles do not fit in {space.upper()}",
                    cause=f"here they take {peak / KiB:.0f} KiB of each partition, which has "
                    f"{self._capacities[space] // KiB}. The compiler spills the rest, which is slow, or "
                    "fails with [GCA046] Some infinite-cost nodes remain",
                    fix="Use smaller tiles, and declare each in the innermost loop that uses it.",
                    source=source,
                )


class Checker:
    """Checks the instructions of one kernel, in the order in which a front end records them."""

    def __init__(self, report: Reporter, chip: Chip) -> None:
        self._report, self._chip = report, chip
        self._occupancy = _Occupancy(chip.engines)
        self._overlaps: _Overlaps | None = None

    def check_limits(self, instruction: Instruction) -> None:
        if instruction.engine in (DMA, FREE) or instruction.op == "seed":
            return
        elements = 0
        for x in (*instruction.srcs, *instruction.dsts):
            if type(x) is Access and (buffer := x.buffer).space != HBM:
                row = buffer.row
                elements += row
                is_small = row <= (MOVING_COLUMNS if buffer.space == PSUM else _MOST_COLUMNS)
                if not (is_small and x.offset < row and x.strides == (row, 1)) or buffer.address:
                    _check_partitions(self._report, instruction, x)
                    _check_free_axes(self._report, instruction, x)
        if elements > _SURELY_FITTING:
            _check_room(self._report, instruction, partition_bytes(self._chip.engines))

    def add(self, instruction: Instruction, allocates_directly: bool) -> list[Instruction]:
        """Return what must run: `instruction`, after any copies between tiles that share addresses."""
        self.check_limits(instruction)
        instructions = [instruction]
        if allocates_directly:
            self._overlaps = self._overlaps or _Overlaps(self._chip.engines)
            instructions[:0] = self._overlaps.add(self._report, instruction)
        for each in instructions:
            self._occupancy.add(each, each.accesses())
        return instructions

    def finish(self) -> None:
        """Warn if the kernel's live tiles ever exceeded SBUF or PSUM."""
        self._occupancy.finish()


class StrictChecker:
    """Checks one core's instructions of a strict kernel, whose placed tiles really share their memory."""

    def __init__(self, report: Reporter, chip: Chip, psum_bytes: int) -> None:
        self._report, self._engines = report, chip.engines
        self._occupancy = _Occupancy(chip.engines, psum_bytes, is_strict=True)
        self._accumulation = Accumulation(report, chip)
        self._placed: tuple[_Overlaps, SharedMemory] | None = None
        self._loops: list[tuple[int, dict[Buffer, Access]]] = []  # Their first steps, and the older tiles.

    def add(self, instruction: Instruction) -> list[Instruction]:
        """Return what must run for `instruction`."""
        accesses, is_placed, uses_psum = instruction.accesses(), False, False
        is_computed = instruction.engine not in (DMA, FREE)
        for x in accesses:
            buffer = x.buffer
            if buffer.space != HBM:
                uses_psum |= buffer.space == PSUM
                is_placed |= buffer.address is not None
                if is_computed and (x.offset >= buffer.row or x.strides[0] != buffer.row or buffer.address):
                    _check_partitions(self._report, instruction, x)
        if self._loops or instruction.op == LOOP:
            self._follow_loops(instruction, accesses)
        self._occupancy.add(instruction, accesses)
        instructions = self._accumulation.add(instruction) if uses_psum else [instruction]
        if not is_placed:
            return instructions
        self._placed = self._placed or (_Overlaps(self._engines, True), SharedMemory(self._engines))
        overlaps, memory = self._placed
        overlaps.add(self._report, instructions[-1])
        return [memory.moved(each) for each in instructions]

    def _follow_loops(self, instruction: Instruction, accesses: list[Access]) -> None:
        """Keep a tile that a run-time loop finds and uses alive until the loop ends."""
        if instruction.op == LOOP:
            self._loops.append((self._occupancy.step, {}))
        elif instruction.op == REPEAT:
            accesses += self._loops.pop()[1].values()
        for start, older in self._loops:
            older.update({x.buffer: x for x in accesses if 0 <= x.buffer.touched < start})

    def finish(self) -> None:
        self._occupancy.finish()
