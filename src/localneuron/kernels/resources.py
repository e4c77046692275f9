"""What a kernel's instructions wait for: an engine, earlier accesses to their bytes, and free memory."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from heapq import heappop, heappush

from localneuron.kernels.ir import Buffer
from localneuron.targets.scratchpads import first_partitions

_MOST_GAPS, _MOST_TRIED = 512, 48
_SHORTEST_GAP = 2e-8
_LONGEST_TURN, _TURNS = 4e-6, 8
_SLIVER = 1 / 8  # Of a tile. Small tiles lie together, so a large one does not wait for what they cut off.


class EngineQueue:
    """The busy time of one engine, with the recent idle gaps that a later instruction may fill."""

    def __init__(self) -> None:
        self.end = self.busy = 0.0
        self._starts: list[float] = []
        self._ends: list[float] = []

    def reserve(self, ready: float, seconds: float) -> float:
        """Take the first `seconds` that are free from `ready` on, and return their start."""
        self.busy += seconds
        starts, ends = self._starts, self._ends
        first = bisect_left(ends, ready + seconds)
        for index in range(first, min(first + _MOST_TRIED, len(ends))):
            begin, end = starts[index], ends[index]
            start = begin if begin > ready else ready
            if start + seconds <= end:
                left = [x for x in ((begin, start), (start + seconds, end)) if x[1] - x[0] > _SHORTEST_GAP]
                starts[index : index + 1], ends[index : index + 1] = (
                    [x for x, _ in left],
                    [x for _, x in left],
                )
                return start
        start = self.end
        if ready > start:
            if ready - start > _SHORTEST_GAP:
                starts.append(start)
                ends.append(ready)
                del starts[:-_MOST_GAPS], ends[:-_MOST_GAPS]
            start = ready
        self.end = start + seconds
        return start

    def reserve_in_parts(self, ready: float, seconds: float) -> tuple[float, float]:
        """Reserve a transfer, whose packets take turns with those of others. Return its start and its end."""
        if seconds <= _LONGEST_TURN:
            return (start := self.reserve(ready, seconds)), start + seconds
        part = seconds / _TURNS
        start = last = self.reserve(ready, part)
        for _ in range(_TURNS - 1):
            last = self.reserve(last + part, part)
        return start, last + part


class AccessTimes:
    """When each range of a buffer's bytes was last written, and last used."""

    __slots__ = ("_starts", "_used", "_written", "last", "version")

    def __init__(self, ready: float = 0.0) -> None:
        self._starts, self._written, self._used = [0], [ready], [ready]
        self.last, self.version = ready, 0

    def ready(self, span: tuple[int, int], writes: bool) -> float:
        times, starts = self._used if writes else self._written, self._starts
        if len(starts) == 1:
            return times[0]
        return max(times[bisect_right(starts, span[0]) - 1 : bisect_left(starts, span[1])], default=0.0)

    def _split(self, byte: int) -> int:
        at = bisect_left(starts := self._starts, byte)
        if at == len(starts) or starts[at] != byte:
            starts.insert(at, byte)
            self._written.insert(at, self._written[at - 1])
            self._used.insert(at, self._used[at - 1])
        return at

    def note(self, span: tuple[int, int], time: float, writes: bool, is_whole: bool) -> None:
        if time > self.last:
            self.last = time
        used, self.version = self._used, self.version + writes
        first, end = (0, len(used)) if is_whole else (self._split(span[0]), self._split(span[1]))
        if writes and first < end:
            time = max(time, *self._written[first:end])
            del self._starts[first + 1 : end]
            self._written[first:end], used[first:end] = (time,), (max(time, *used[first:end]),)
            return
        for at in range(first, end):
            if time > used[at]:
                used[at] = time


class TileAllocator:
    """The automatically allocated part of SBUF or PSUM, counted in bytes of a partition."""

    def __init__(self, capacity: int, unit: int) -> None:
        self.capacity, self.unit = capacity, unit
        self.free = [(0.0, capacity)]  # A heap of pieces, by the time from which each is free.
        self.resident: OrderedDict[Buffer, int] = OrderedDict()  # The least recently used comes first.
        self.available = capacity

    def size(self, buffer: Buffer) -> int:
        # Tiles of few partitions lie above each other, and one that is too large to keep whole is split.
        nbytes = -(-buffer.row_bytes // self.unit) * self.unit // len(first_partitions(buffer.partitions))
        return min(nbytes or 1, self.capacity // 2)

    def release(self, buffer: Buffer, time: float) -> None:
        if size := self.resident.pop(buffer, 0):
            heappush(self.free, (time, size))
            self.available += size

    def take(self, buffer: Buffer, size: int) -> float:
        """Give a tile the memory that has been free for longest, and return when all of that is."""
        wanted, ready = min(size, self.available), 0.0
        self.resident[buffer] = wanted
        self.available -= wanted
        while wanted > 0:
            time, piece = heappop(self.free)
            if piece > wanted:
                heappush(self.free, (time, piece - wanted))
            if wanted > size * _SLIVER:
                ready = time
            wanted -= piece
        return ready
