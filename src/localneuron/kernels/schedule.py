"""Predict a kernel's time: place each instruction on its engine once its inputs and its memory are ready.

The compiler reorders, so an instruction may fill an earlier gap. It also gives a new tile the memory that has
been free for longest, which double-buffers loops, and spills when there is none.
"""

from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from localneuron.errors import Source
from localneuron.kernels import costs, ir
from localneuron.kernels.ir import DMA, EITHER, FREE, GPSIMD, HBM, PSUM, SBUF, SCALAR, TENSOR, VECTOR
from localneuron.targets.calibrations import calibration_of
from localneuron.targets.chips import PARTITIONS, Chip
from localneuron.targets.scratchpads import PSUM_BANK_BYTES, PSUM_BYTES, RESERVED_SBUF_BYTES, partition_bytes

LANES = TENSOR, VECTOR, SCALAR, GPSIMD, DMA
LAUNCH_SECONDS = 6e-6  # To start and drain the engines of a kernel that runs by itself. Inferred.
_DMA_LATENCY = 1.3e-6
_LATENCY_CYCLES = 100  # Before an instruction that depends on this one can start.
_MOST_GAPS = 24
_MOST_REGIONS = 48
_MOST_RECENT = 128
_STATEFUL = frozenset({"dma", "dropout", "matmul", "memset", "rand", "seed"})


class Slot(NamedTuple):
    """One instruction in a timeline. Times are predicted seconds."""

    op: str
    engine: str
    core: int
    start: float
    seconds: float
    source: Source | None
    nbytes: int = 0
    flops: int = 0
    is_store: bool = False  # A transfer to HBM.


@dataclass
class Timeline:
    """The predicted schedule of one execution, without the launch. `slots` cover the recorded instances."""

    seconds: float = 0.0
    busy: dict[str, float] = field(default_factory=lambda: dict.fromkeys(LANES, 0.0))  # On the busiest core.
    slots: list[Slot] = field(default_factory=list)
    flops: int = 0
    hbm_bytes: int = 0
    spilled_bytes: int = 0
    instructions: int = 0

    @property
    def bottleneck(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)

    def lines(self, engine: str) -> list[tuple[Source | None, float]]:
        """Return each source line's share of an engine's work, with the largest first."""
        seconds: dict[Source | None, float] = defaultdict(float)
        for slot in self.slots:
            if slot.engine == engine:
                seconds[slot.source] += slot.seconds
        total = sum(seconds.values())
        return sorted(((line, part / total) for line, part in seconds.items()), key=lambda pair: -pair[1])


class _EngineQueue:
    """The busy time of one engine, with the recent idle gaps that a later instruction may fill."""

    def __init__(self) -> None:
        self.end = self.busy = 0.0
        self._gaps: list[tuple[float, float]] = []

    def reserve(self, ready: float, seconds: float) -> float:
        self.busy += seconds
        gaps = self._gaps
        if gaps and gaps[-1][1] >= ready + seconds:
            for index, (begin, end) in enumerate(gaps):
                start = begin if begin > ready else ready
                if start + seconds <= end:
                    parts = (begin, start), (start + seconds, end)
                    gaps[index : index + 1] = [part for part in parts if part[1] - part[0] > 2e-8]
                    del gaps[:-_MOST_GAPS]
                    return start
        start = self.end
        if ready > start:
            gaps.append((start, ready))
            del gaps[:-_MOST_GAPS]
            start = ready
        self.end = start + seconds
        return start


class _AccessTimes:
    """When each byte range was last written and last used. The oldest ranges are merged."""

    __slots__ = ("ranges", "used", "version", "written")

    def __init__(self, ready: float = 0.0) -> None:
        self.ranges: dict[tuple[int, int], list[float]] = {}
        self.written = self.used = ready
        self.version = 0

    def ready(self, span: tuple[int, int], writes: bool) -> float:
        time, (low, high) = self.used if writes else self.written, span
        for (begin, end), times in self.ranges.items():
            if begin < high and low < end and times[writes] > time:
                time = times[writes]
        return time

    def note(self, span: tuple[int, int], time: float, writes: bool) -> None:
        times = self.ranges.get(span)
        if times is None:
            if len(self.ranges) == _MOST_REGIONS:
                written, used = self.ranges.pop(next(iter(self.ranges)))
                self.written, self.used = max(self.written, written), max(self.used, used)
            times = self.ranges[span] = [0.0, 0.0]
        times[1] = max(times[1], time)
        if writes:
            times[0] = max(times[0], time)
            self.version += 1

    def last(self) -> float:
        return max([self.used, *(times[1] for times in self.ranges.values())])


class _TileAllocator:
    """The automatically allocated part of SBUF or PSUM, counted in bytes of a partition."""

    def __init__(self, capacity: int, unit: int) -> None:
        self.capacity, self.unit = capacity, unit
        self.free = deque([(capacity, 0.0)])  # With the time from which each piece is.
        self.resident: OrderedDict[ir.Buffer, int] = OrderedDict()  # The least recently used comes first.
        self.available = capacity

    def size(self, buffer: ir.Buffer) -> int:
        # The compiler splits a tile that is too large to keep whole.
        return min(-(-buffer.row_bytes // self.unit) * self.unit, self.capacity // 2)

    def release(self, buffer: ir.Buffer, time: float) -> None:
        if size := self.resident.pop(buffer, 0):
            self.free.append((size, time))
            self.available += size

    def take(self, buffer: ir.Buffer) -> float:
        wanted, ready = min(self.size(buffer), self.available), 0.0
        self.resident[buffer] = wanted
        self.available -= wanted
        while wanted:
            size, time = self.free.popleft()
            if size > wanted:
                self.free.appendleft((size - wanted, time))
            wanted, ready = max(wanted - size, 0), max(ready, time)
        return ready


class _Core:
    def __init__(self, number: int, chip: Chip, timeline: Timeline, regions: dict[Any, _AccessTimes]) -> None:
        self.number, self.engines, self.fit = number, chip.engines, calibration_of(chip)
        self.timeline, self.regions = timeline, regions
        self.lanes = {lane: _EngineQueue() for lane in LANES}
        engines = chip.engines
        self.clocks = {TENSOR: engines.tensor_hz, VECTOR: engines.vector_hz}
        self.clocks |= dict.fromkeys((SCALAR, GPSIMD), engines.scalar_hz)
        self.pools = {
            SBUF: _TileAllocator(partition_bytes(engines) - RESERVED_SBUF_BYTES, 1),
            PSUM: _TileAllocator(PSUM_BYTES, PSUM_BANK_BYTES),
        }
        self.hoists = True  # The compiler leaves a strict kernel's instructions as they are.
        self.placed = {SBUF: _AccessTimes(), PSUM: _AccessTimes()}
        self.recent: OrderedDict[tuple, float] = OrderedDict()  # When each result was ready.

    def _spill(self, buffer: ir.Buffer, ready: float, source: Source | None, is_store: bool) -> float:
        """Schedule a spill or a reload, and return its end. PSUM spills to SBUF, and SBUF to HBM."""
        if buffer.space == PSUM:
            lane, seconds, nbytes = VECTOR, buffer.row / self.engines.vector_hz, 0
        else:
            row_bytes = self.pools[SBUF].size(buffer)
            lane, nbytes = DMA, buffer.partitions * row_bytes
            seconds = costs.stream_seconds(PARTITIONS, row_bytes, self.engines, self.fit)
        start = self.lanes[lane].reserve(ready, seconds)
        op = "spill" if is_store else "reload"
        self.timeline.slots.append(Slot(op, lane, self.number, start, seconds, source, nbytes, 0, is_store))
        self.timeline.spilled_bytes += nbytes
        return start + seconds

    def _make_resident(self, buffer: ir.Buffer, instruction: ir.Instruction) -> None:
        pool = self.pools[buffer.space]
        if pool.available < pool.size(buffer):
            needed = {access.buffer for access in instruction.accesses()}
            for victim in [other for other in pool.resident if other not in needed]:
                saved = self._spill(victim, self.regions[victim].last(), instruction.source, True)
                self.regions[victim].used = saved
                pool.release(victim, saved)
                if pool.available >= pool.size(buffer):
                    break
        ready = pool.take(buffer)
        if buffer in self.regions:
            ready = self._spill(buffer, max(ready, self.regions[buffer].last()), instruction.source, False)
        self.regions[buffer] = _AccessTimes(ready)

    def _locate(self, access: ir.Access, instruction: ir.Instruction) -> tuple[_AccessTimes, tuple[int, int]]:
        buffer = access.buffer
        if buffer.space == HBM:
            if buffer not in self.regions:
                self.regions[buffer] = _AccessTimes()
            return self.regions[buffer], (0, 1)
        low, high = access.byte_range()
        if buffer.address:
            return self.placed[buffer.space], (buffer.address[1] + low, buffer.address[1] + high)
        resident = self.pools[buffer.space].resident
        if buffer in resident:
            resident.move_to_end(buffer)
        else:
            self._make_resident(buffer, instruction)
        return self.regions[buffer], (low, high)

    def run(self, instruction: ir.Instruction) -> None:
        ready, engine, source = 0.0, instruction.engine, instruction.source
        first = instruction.dsts[0] if instruction.dsts else None
        is_new = self.hoists and first and not first.buffer.address and first.buffer not in self.regions
        reads = [self._locate(access, instruction) for access in instruction.reads()]
        for regions, span in reads:
            ready = max(ready, regions.ready(span, False))
        writes = []
        for access in instruction.dsts:
            if access:
                regions, span = self._locate(access, instruction)
                writes.append((regions, span))
                is_pipelined = engine == TENSOR and instruction.combine and regions.version > 1
                if access.buffer.space != HBM and not is_pipelined:
                    ready = max(ready, regions.ready(span, True))
        end = ready
        if engine != FREE and is_new and len(writes) == 1 and instruction.op not in _STATEFUL:
            # The compiler hoists what a loop computes again from the same inputs.
            key = source, instruction.op, instruction.srcs, instruction.params, *[r.version for r, _ in reads]
            earlier = self.recent.pop(key, None)
            end = self.recent[key] = (
                self._issue(instruction, ready) if earlier is None else max(ready, earlier)
            )
            if len(self.recent) > _MOST_RECENT:
                self.recent.popitem(last=False)
        elif engine != FREE:
            end = self._issue(instruction, ready)
        for regions, span in reads:
            regions.note(span, end, False)
        for regions, span in writes:
            regions.note(span, end, True)
        self.timeline.seconds = max(self.timeline.seconds, end)

    def _issue(self, instruction: ir.Instruction, ready: float) -> float:
        """Schedule the instruction on its engine, and return when its result can be used."""
        engine, nbytes, is_store = instruction.engine, 0, False
        if engine == DMA:
            seconds, lasts, nbytes = costs.transfer(instruction, self.engines, self.fit)
            latency = _DMA_LATENCY + lasts - seconds
            is_store = instruction.dsts[0].buffer.space == HBM  # type: ignore[union-attr]
        else:
            if engine == EITHER:
                engine = VECTOR if self.lanes[VECTOR].busy < self.lanes[SCALAR].busy else SCALAR
            seconds = costs.cycles(instruction, engine, self.engines) / self.clocks[engine]
            latency = _LATENCY_CYCLES / self.clocks[engine]
        start = self.lanes[engine].reserve(ready, seconds)
        op, source, flops = instruction.op, instruction.source, costs.flops(instruction)
        self.timeline.slots.append(
            Slot(op, engine, self.number, start, seconds, source, nbytes, flops, is_store)
        )
        return start + seconds + latency

    def release(self, buffer: ir.Buffer) -> None:
        if (regions := self.regions.pop(buffer, None)) and buffer.space != HBM:
            self.pools[buffer.space].release(buffer, regions.last())


def schedule(kernel: ir.Kernel, chip: Chip, lnc_size: int = 1) -> Timeline:
    """Return the kernel's predicted timeline on `chip`."""
    key = "timeline", chip.core_version, lnc_size
    if key not in kernel.memo:
        kernel.memo[key] = _schedule(kernel, chip, lnc_size)
    return kernel.memo[key]


def _schedule(kernel: ir.Kernel, chip: Chip, lnc_size: int) -> Timeline:
    timeline, dying = Timeline(), ir.last_uses(kernel)
    regions: dict[Any, _AccessTimes] = {}
    cores = [_Core(number, chip, timeline, regions) for number in range(lnc_size)]
    for core in cores:
        core.hoists = not kernel.is_strict
    for position, (instance, instruction) in enumerate(ir.in_order(kernel.instances)):
        core = cores[kernel.instances[instance].core % lnc_size]
        core.run(instruction)
        for buffer in dying.get(position, ()):
            core.release(buffer)
    scale = kernel.sampling
    timeline.seconds *= scale
    timeline.busy = {lane: max(core.lanes[lane].busy for core in cores) * scale for lane in LANES}
    timeline.flops = round(sum(slot.flops for slot in timeline.slots) * scale)
    timeline.hbm_bytes = round(sum(slot.nbytes for slot in timeline.slots) * scale)
    timeline.spilled_bytes = round(timeline.spilled_bytes * scale)
    timeline.instructions = round(len(timeline.slots) * scale)
    return timeline
