"""Watch a stream of instructions for more live tiles than the chip holds."""

from array import array

import numpy as np

from localneuron import differences
from localneuron.errors import Source
from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.ir import HBM, PSUM, SBUF, Instruction
from localneuron.targets.chips import Engines, KiB
from localneuron.targets.scratchpads import PSUM_BYTES, partition_bytes

_SPILLS = differences.PossibleRefusal(
    "Live tiles that do not fit in SBUF or PSUM. The compiler spills them, or fails with `GCA046`.", "manual"
)

_MOST_STEPS = 2**16  # Of history. Beyond it the older half is judged and dropped.


class Occupancy:
    """A tile is live from its first access to its last."""

    def __init__(self, engines: Engines) -> None:
        self._capacities = {SBUF: partition_bytes(engines), PSUM: PSUM_BYTES}
        self._changes = {space: array("q") for space in self._capacities}  # In live bytes, at each step.
        self._sources: list[Source | None] = []
        self._dropped = 0
        self._peaks: dict[str, tuple[int, Source | None]] = dict.fromkeys(self._capacities, (0, None))

    def add(self, instruction: Instruction) -> None:
        if len(self._sources) == _MOST_STEPS:
            self._judge(_MOST_STEPS // 2)
        step = len(self._sources)
        self._sources.append(instruction.source)
        for changes in self._changes.values():
            changes.append(0)
        for access in instruction.accesses():
            buffer = access.buffer
            if buffer.space != HBM and not buffer.address:
                if buffer.touched >= 0:
                    changes, nbytes = self._changes[buffer.space], buffer.row * ITEMSIZES[buffer.dtype]
                    changes[max(buffer.touched - self._dropped, 0)] += nbytes
                    changes[step] -= nbytes
                buffer.touched = step + self._dropped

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
                _SPILLS.warn(
                    f"A kernel's live tiles do not fit in {space.upper()}",
                    cause=f"here they take {peak / KiB:.0f} KiB of each partition, which has "
                    f"{self._capacities[space] // KiB}. The compiler spills the rest, which is slow, or "
                    "fails with [GCA046] Some infinite-cost nodes remain",
                    fix="Use smaller tiles, and declare each in the innermost loop that uses it.",
                    source=source,
                )
