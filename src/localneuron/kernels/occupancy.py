"""Watch a stream of instructions for more live tiles than the chip holds, and for overlapping allocations."""

import itertools
import weakref
from array import array

import numpy as np

from localneuron.errors import Source, warn
from localneuron.hardware.chips import PARTITIONS, Engines, KiB
from localneuron.hardware.scratchpads import PSUM_BYTES, QUADRANT, partition_bytes
from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.ir import HBM, PSUM, SBUF, Access, Buffer, Instruction

_MOST_STEPS = 2**16  # Of history. Beyond it the older half is judged and dropped.


class Occupancy:
    """A tile is live from its first access to its last."""

    def __init__(self, engines: Engines) -> None:
        self._capacities = {SBUF: partition_bytes(engines), PSUM: PSUM_BYTES}
        self._changes = {space: array("q") for space in self._capacities}  # In live bytes, at each step.
        self._sources: list[Source | None] = []
        self._dropped = 0
        self._peaks: dict[str, tuple[int, Source | None]] = dict.fromkeys(self._capacities, (0, None))
        self._owners: _Owners | None = None

    def add(self, instruction: Instruction) -> None:
        if len(self._sources) == _MOST_STEPS:
            self._judge(_MOST_STEPS // 2)
        step = len(self._sources)
        self._sources.append(instruction.source)
        for changes in self._changes.values():
            changes.append(0)
        is_placed = False
        for access in instruction.accesses():
            buffer = access.buffer
            if buffer.address:
                is_placed = True
            elif buffer.space != HBM:
                if buffer.touched >= 0:
                    changes, nbytes = self._changes[buffer.space], buffer.row * ITEMSIZES[buffer.dtype]
                    changes[max(buffer.touched - self._dropped, 0)] += nbytes
                    changes[step] -= nbytes
                buffer.touched = step + self._dropped
        if is_placed:
            self._owners = self._owners or _Owners(self._capacities)
            self._owners.add(instruction)

    def _judge(self, count: int) -> None:
        for space, changes in self._changes.items():
            live = np.cumsum(changes[:count])
            if count and live.max() > self._peaks[space][0]:
                self._peaks[space] = int(live.max()), self._sources[live.argmax()]
            del changes[:count]
            if changes:
                changes[0] += int(live[-1])
        del self._sources[:count]
        self._dropped += count

    def finish(self) -> None:
        self._judge(len(self._sources))
        for space, (peak, source) in self._peaks.items():
            if peak > self._capacities[space]:
                warn(
                    f"A kernel's live tiles do not fit in {space.upper()}",
                    cause=f"here they take {peak / KiB:.0f} KiB of each partition, which has "
                    f"{self._capacities[space] // KiB}. The compiler spills the rest, which is slow, or "
                    "fails with [GCA046] Some infinite-cost nodes remain",
                    fix="Use smaller tiles, and declare each in the innermost loop that uses it.",
                    source=source,
                )


class _Owners:
    """Which directly allocated tile last wrote each byte of each quadrant, and when."""

    def __init__(self, capacities: dict[str, int]) -> None:
        shapes = {space: (2, PARTITIONS // QUADRANT, nbytes) for space, nbytes in capacities.items()}
        self._maps = {space: np.zeros(shape, np.int32) for space, shape in shapes.items()}
        self._born: weakref.WeakKeyDictionary[Buffer, int] = weakref.WeakKeyDictionary()  # Its first write.
        self._clock = itertools.count(1)
        self._warned: set[Source | None] = set()

    def _under(self, access: Access) -> np.ndarray:
        buffer = access.buffer
        assert buffer.address
        first = buffer.address[0] + access.offset * ITEMSIZES[access.dtype] // buffer.row_bytes
        low, high = (buffer.address[1] + end for end in access.byte_range())
        quadrants = slice(first // QUADRANT, (first + access.shape[0] - 1) // QUADRANT + 1)
        return self._maps[buffer.space][:, quadrants, low:high]

    def add(self, instruction: Instruction) -> None:
        for access in instruction.reads() + [x for x in instruction.dsts if x and instruction.combine]:
            born = self._born.get(access.buffer) if access.buffer.address else None
            if born and instruction.source not in self._warned:
                owners, times = self._under(access)
                if ((owners != born) & (times > born)).any():
                    self._warned.add(instruction.source)
                    _warn_of_clobbering(access.buffer, instruction.source)
        for written in instruction.dsts:
            if written and written.buffer.address:
                now, under = next(self._clock), self._under(written)
                under[0], under[1] = self._born.setdefault(written.buffer, now), now


def _warn_of_clobbering(buffer: Buffer, source: Source | None) -> None:
    assert buffer.address
    partition, byte = buffer.address
    warn(
        "A directly allocated tile is read after another tile has overwritten it",
        cause=f"the tile from {buffer.source} lies at partition {partition}, byte {byte} of "
        f"{buffer.space.upper()}, which another one used meanwhile. The device gives wrong numbers, or "
        "[SCH713] Violation of accumulation group interleaving. Here the tiles were kept apart",
        fix="Give tiles that are live together addresses of their own, as with a larger num_free_tiles.",
        source=source,
    )
