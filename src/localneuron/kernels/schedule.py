"""Predict a kernel's time: place each instruction on its engine once its inputs and its memory are ready.

The compiler reorders, so an instruction may fill an earlier gap. It also gives a new tile the memory that has
been free for longest, which double-buffers loops, and spills when there is none.
"""

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from localneuron.errors import Source
from localneuron.kernels import costs, ir
from localneuron.kernels.ir import DMA, EITHER, FREE, GPSIMD, HBM, PSUM, SBUF, SCALAR, TENSOR, VECTOR
from localneuron.kernels.resources import AccessTimes, EngineQueue, TileAllocator
from localneuron.targets.chips import PARTITIONS, Chip
from localneuron.targets.kernel_rates import KernelRates, rates_of
from localneuron.targets.scratchpads import PSUM_BANK_BYTES, PSUM_BYTES, RESERVED_SBUF_BYTES, partition_bytes

COLLECTIVES = "collectives"  # Also the waits for the other core.
LANES = TENSOR, VECTOR, SCALAR, GPSIMD, DMA, COLLECTIVES
_SIGNAL_SECONDS = 1.3e-6  # From a semaphore to the start of what waits for it, in a DMA or on the other core.
_LATENCY_CYCLES = 264  # The fewest from the start of an instruction to that of one which depends on it.
_MOST_RECENT = 128
_LARGE_TILE = 1 / 8  # Of a memory.
_STATEFUL = frozenset({"dma", "dropout", "matmul", "memset", "rand", "seed"})
_SATURATED, _NOTABLE_SPILLS = 0.6, 0.1  # Shares of a kernel's time, and of its bytes.
_ADVICE = {
    TENSOR: "Fill the array, use a narrower type, or avoid transposes.",
    VECTOR: "Combine instructions, widen their tiles, or move work to the scalar engine.",
    SCALAR: "Combine instructions, widen their tiles, or move work to the vector engine.",
    GPSIMD: "Move work to the vector engine, or do it once outside the loop.",
    DMA: "Reuse tiles that are loaded, and move at least 2 KiB of each partition at a time.",
    COLLECTIVES: "Send fewer and larger messages, or compute while they are under way.",
}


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
    is_bound_by_descriptors: bool = False  # DMA's time is that of starting its transfers, not of their bytes.

    @property
    def bottleneck(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)

    @property
    def advice(self) -> str:
        """What would make the kernel faster."""
        if self.spilled_bytes > self.hbm_bytes * _NOTABLE_SPILLS:
            return "Its live tiles spill from SBUF. Use smaller tiles, or finish with each one sooner."
        if self.busy[self.bottleneck] < self.seconds * _SATURATED:
            return "The engines mostly wait for each other. Give each step of a loop tiles of its own."
        if self.bottleneck == DMA and self.is_bound_by_descriptors:
            return "DMA is bound by the number of transfers. Move more in each one."
        return _ADVICE[self.bottleneck]

    def lines(self, engine: str) -> list[tuple[Source | None, float]]:
        """Return each source line's share of an engine's work, with the largest first."""
        seconds: dict[Source | None, float] = defaultdict(float)
        for slot in self.slots:
            if slot.engine == engine:
                seconds[slot.source] += slot.seconds
        total = sum(seconds.values())
        return sorted(((line, part / total) for line, part in seconds.items()), key=lambda pair: -pair[1])


class _Program:
    """A kernel's instructions in the order in which they are scheduled, and where each tile is used."""

    def __init__(self, instances: list[ir.Instance]) -> None:
        self.steps = [(number, x, x.reads()) for number, x in ir.in_order(instances)]
        self.position = 0
        self.uses: dict[ir.Buffer, list[int]] = defaultdict(list)
        for position, (_, instruction, reads) in enumerate(self.steps):
            for access in (*reads, *instruction.dsts):
                if access and access.buffer.space != HBM:
                    self.uses[access.buffer].append(position)

    def next_use(self, buffer: ir.Buffer) -> int:
        uses = self.uses[buffer]
        return uses[bisect_left(uses, self.position)]


class _Meetings:
    """The barriers at which the instances of a kernel see each other's stores to HBM."""

    def __init__(self, instances: int) -> None:
        self.visible: dict[ir.Buffer, float] = {}  # From when.
        self._instances, self._arrivals = instances, list[tuple[float, list[ir.Buffer]]]()

    def arrive(self, time: float, stored: list[ir.Buffer]) -> None:
        self._arrivals.append((time, stored))
        if len(self._arrivals) == self._instances:
            last = max(time for time, _ in self._arrivals)
            self.visible |= {buffer: last for _, buffers in self._arrivals for buffer in buffers}
            self._arrivals.clear()


class _Run(NamedTuple):
    """What the cores share."""

    chip: Chip
    cores: int
    rates: KernelRates
    is_optimized: bool  # The compiler leaves a strict kernel's instructions and tiles as they are.
    program: _Program
    meetings: _Meetings
    timeline: Timeline


class _Core:
    def __init__(self, number: int, run: _Run) -> None:
        self.number, self.cores, self.chip, self.rates = number, run.cores, run.chip, run.rates
        self.timeline, self.meetings, self.program = run.timeline, run.meetings, run.program
        self.regions: dict[ir.Buffer, AccessTimes] = {}
        self.lanes = {lane: EngineQueue() for lane in LANES}
        self.generators = {SCALAR: EngineQueue(), "sync": EngineQueue()}  # Of descriptors.
        self.unchanged: set[ir.Buffer] = set()  # Tiles that HBM has too, and that need no store to spill.
        self.stored: dict[ir.Buffer, float] = {}  # By DMA, since the last barrier.
        engines = run.chip.engines
        self.clocks = {TENSOR: engines.tensor_hz, VECTOR: engines.vector_hz}
        self.clocks |= dict.fromkeys((SCALAR, GPSIMD), engines.scalar_hz)
        self.pools = {
            SBUF: TileAllocator(partition_bytes(engines) - RESERVED_SBUF_BYTES, 1),
            PSUM: TileAllocator(PSUM_BYTES, PSUM_BANK_BYTES),
        }
        self.is_optimized = run.is_optimized
        self.placed = {SBUF: AccessTimes(), PSUM: AccessTimes()}
        self.recent: OrderedDict[tuple, float] = OrderedDict()  # When each result was ready.
        self._costs: dict[tuple, Any] = {}  # A loop repeats a few forms of instruction many times.

    def _spill(self, buffer: ir.Buffer, ready: float, source: Source | None, is_store: bool) -> float:
        """Schedule a spill or a reload, and return its end. PSUM spills to SBUF, and SBUF to HBM."""
        if buffer.space == PSUM:
            lane, seconds, nbytes = VECTOR, buffer.row / self.clocks[VECTOR], 0
        else:
            row_bytes = min(buffer.row_bytes, self.pools[SBUF].capacity // 2)
            lane, nbytes = DMA, buffer.partitions * row_bytes
            seconds = costs.stream_seconds(PARTITIONS * row_bytes, PARTITIONS, self.rates)
        start = self.lanes[lane].reserve(ready, seconds)
        op = "spill" if is_store else "reload"
        self.timeline.slots.append(Slot(op, lane, self.number, start, seconds, source, nbytes, 0, is_store))
        self.timeline.spilled_bytes += nbytes
        return start + seconds

    def _evict(self, pool: TileAllocator, size: int, source: Source | None) -> None:
        """Make room. Of the tiles that have rested longest, that whose next use is last goes first."""
        next_use = self.program.next_use
        while pool.available < size:
            others = [x for x in pool.resident if next_use(x) > self.program.position]
            if not others:
                return
            victim = max(others[: len(others) // 2 + 1], key=next_use)
            saved = self.regions[victim].last
            if victim not in self.unchanged:
                saved = self.regions[victim].last = self._spill(victim, saved, source, True)
            pool.release(victim, saved)

    def _make_resident(self, buffer: ir.Buffer, source: Source | None) -> AccessTimes:
        pool = self.pools[buffer.space]
        if pool.available < (size := pool.size(buffer)):
            self._evict(pool, size, source)
        ready = pool.take(buffer, size)
        if self.is_optimized and buffer.space == PSUM:
            ready = 0.0  # The compiler overlaps a loop's trips before it hands out the few banks.
        if earlier := self.regions.get(buffer):
            if size > pool.capacity * _LARGE_TILE:  # No hole for it opens ahead of its use.
                ready = max(ready, *(lane.end for lane in self.lanes.values()))
            ready = self._spill(buffer, max(ready, earlier.last), source, False)
            if buffer.space == SBUF:
                self.unchanged.add(buffer)
        times = self.regions[buffer] = AccessTimes(ready)
        times.version = earlier.version if earlier else 0
        return times

    def _locate(self, access: ir.Access, source: Source | None) -> tuple[AccessTimes, tuple[int, int], bool]:
        """Return the times of an access's memory, its bytes there, and whether those are all."""
        buffer = access.buffer
        if buffer.space == HBM:
            if buffer not in self.regions:
                self.regions[buffer] = AccessTimes()
            return self.regions[buffer], access.flat_range(), False
        low, high = span = access.byte_range()
        if buffer.address:
            return self.placed[buffer.space], (buffer.address[1] + low, buffer.address[1] + high), False
        if buffer in (resident := self.pools[buffer.space].resident):
            resident.move_to_end(buffer)
            times = self.regions[buffer]
        else:
            times = self._make_resident(buffer, source)
        return times, span, high - low == buffer.row_bytes

    def _is_renamed(self, buffer: ir.Buffer) -> bool:
        """Whether the compiler gives each load into a tile fresh memory, so that loads run ahead."""
        return self.is_optimized and not buffer.address and self.pools[SBUF].available >= 2 * buffer.row_bytes

    def _meet(self, barrier: ir.Instruction) -> None:
        time = max(self.stored.values(), default=0.0)
        if barrier.engine != FREE:
            time = self._occupy(barrier, COLLECTIVES, time, _SIGNAL_SECONDS)
            self.timeline.seconds = max(self.timeline.seconds, time)
        self.meetings.arrive(time, list(self.stored))
        self.stored.clear()

    def run(self, instruction: ir.Instruction, sources: list[ir.Access]) -> None:
        ready, engine, source = 0.0, instruction.engine, instruction.source
        if instruction.op == ir.BARRIER:
            return self._meet(instruction)
        first = instruction.dsts[0] if instruction.dsts else None
        is_new = self.is_optimized and first and not first.buffer.address and first.buffer not in self.regions
        reads, writes, is_load = [], [], False
        for access in sources:
            if access.buffer.space == HBM:
                ready, is_load = max(ready, self.meetings.visible.get(access.buffer, 0.0)), engine == DMA
                if access.buffer not in self.regions:
                    continue
            regions, span, _ = found = self._locate(access, source)
            reads.append(found)
            ready = max(ready, regions.ready(span, False))
        for written in instruction.dsts:
            if written:
                regions, span, _ = found = self._locate(written, source)
                writes.append(found)
                if (buffer := written.buffer).space == HBM:
                    continue
                (self.unchanged.add if is_load and not regions.version else self.unchanged.discard)(buffer)
                is_pipelined = engine == TENSOR and instruction.combine
                if not regions.version or not (is_pipelined or (is_load and self._is_renamed(buffer))):
                    ready = max(ready, regions.ready(span, True))
        end = ready
        if engine != FREE and is_new and len(writes) == 1 and instruction.op not in _STATEFUL:
            # The compiler hoists what a loop computes again from the same inputs.
            key = (
                source,
                instruction.op,
                instruction.srcs,
                instruction.params,
                *[r.version for r, _, _ in reads],
            )
            earlier = self.recent.pop(key, None)
            end = self.recent[key] = (
                self._issue(instruction, ready) if earlier is None else max(ready, earlier)
            )
            if len(self.recent) > _MOST_RECENT:
                self.recent.popitem(last=False)
        elif engine != FREE:
            end = self._issue(instruction, ready)
        for regions, span, is_whole in reads:
            regions.note(span, end, False, is_whole)
        for regions, span, is_whole in writes:
            regions.note(span, end, True, is_whole)
        if engine == DMA and first and first.buffer.space == HBM:
            self.stored[first.buffer] = max(end, self.stored.get(first.buffer, 0.0))
        if end > self.timeline.seconds:
            self.timeline.seconds = end

    def _occupy(
        self, instruction: ir.Instruction, lane: str, ready: float, seconds: float, *work: Any
    ) -> float:
        start = self.lanes[lane].reserve(ready, seconds)
        slot = Slot(instruction.op, lane, self.number, start, seconds, instruction.source, *work)
        self.timeline.slots.append(slot)
        return start + seconds

    def _cost(self, instruction: ir.Instruction, engine: str) -> Any:
        """Return a DMA's `Transfer`, or another instruction's seconds and FLOPs."""
        operands = [
            (x.buffer.space, x.dtype, x.shape, x.strides, not x.gathers) if type(x) is ir.Access else not x
            for x in (*instruction.dsts, *instruction.srcs)
        ]
        key = instruction.op, engine, instruction.params, instruction.combine, *operands
        if (cost := self._costs.get(key)) is None:
            if engine == DMA:
                cost = costs.transfer(instruction, self.chip, self.rates)
            else:
                cycles = costs.cycles(instruction, engine, self.rates)
                cost = cycles / self.clocks[engine], costs.flops(instruction)
            self._costs[key] = cost
        return cost

    def _issue(self, instruction: ir.Instruction, ready: float) -> float:
        """Schedule the instruction on its engine, and return when its result can be used."""
        engine = instruction.engine
        if instruction.op == ir.COLLECTIVE:
            seconds = costs.collective(instruction, self.chip, self.cores)
            return self._occupy(instruction, COLLECTIVES, ready, seconds) + _SIGNAL_SECONDS
        if engine == DMA:
            return self._transfer(instruction, ready)
        if engine == EITHER:
            engine = VECTOR if self.lanes[VECTOR].busy < self.lanes[SCALAR].busy else SCALAR
        seconds, flops = self._cost(instruction, engine)
        end = self._occupy(instruction, engine, ready, seconds, 0, flops)
        return max(end, end - seconds + _LATENCY_CYCLES / self.clocks[engine])

    def _transfer(self, instruction: ir.Instruction, ready: float) -> float:
        seconds, lasts, nbytes = self._cost(instruction, DMA)
        # A transfer within the chip has its descriptors from the compiler, unless it names their generator.
        generator = instruction.params[1] if instruction.params[1:] else "sync" if nbytes else None
        generating, latency = self.rates.descriptor_seconds, _SIGNAL_SECONDS + lasts - seconds
        if generator == GPSIMD:
            ready = self._occupy(instruction, GPSIMD, ready, generating) - generating
        elif generator:
            ready = self.generators[generator].reserve(ready, generating)
        is_store = instruction.dsts[0].buffer.space == HBM  # type: ignore[union-attr]
        start, end = self.lanes[DMA].reserve_in_parts(ready, seconds)
        shown = max(seconds, generating) if generator else seconds  # As in the device's profile.
        self.timeline.slots.append(
            Slot(instruction.op, DMA, self.number, start, shown, instruction.source, nbytes, 0, is_store)
        )
        return end + latency

    def release(self, buffer: ir.Buffer) -> None:
        if regions := self.regions.pop(buffer, None):
            self.pools[buffer.space].release(buffer, regions.last)
            self.unchanged.discard(buffer)


def schedule(kernel: ir.Kernel, chip: Chip, lnc_size: int = 1) -> Timeline:
    """Return the kernel's predicted timeline on `chip`."""
    key = "timeline", chip.core_version, lnc_size
    if key not in kernel.memo:
        kernel.memo[key] = schedule_at(kernel, chip, lnc_size, rates_of(chip))
    return kernel.memo[key]


def _without_repeats(instances: list[ir.Instance]) -> list[ir.Instance]:
    """Drop each instance of a grid that stores just where an earlier one did, as the compiler does."""
    kept: dict[Any, ir.Instance] = {}
    for number, instance in enumerate(instances):
        stores = [x for x in instance.instructions if x.op == ir.BARRIER or (x.dsts and x.engine == DMA)]
        places = tuple(x.dsts[0] for x in stores if x.dsts and x.dsts[0] and x.dsts[0].buffer.space == HBM)
        is_plain = places and not any(x.combine or not x.dsts for x in stores)
        kept.setdefault((instance.core, places) if is_plain else number, instance)
    return list(kept.values())


def schedule_at(kernel: ir.Kernel, chip: Chip, lnc_size: int, rates: KernelRates) -> Timeline:
    instances = kernel.instances
    if len(instances) > 1 and not kernel.is_strict:
        instances = _without_repeats(instances)
    timeline, program = Timeline(), _Program(instances)
    run = _Run(chip, lnc_size, rates, not kernel.is_strict, program, _Meetings(len(instances)), timeline)
    cores, dying = [_Core(number, run) for number in range(lnc_size)], defaultdict(list)
    for buffer, uses in program.uses.items():
        dying[uses[-1]].append(buffer)
    for position, (instance, instruction, reads) in enumerate(program.steps):
        program.position = position
        core = cores[instances[instance].core % lnc_size]
        core.run(instruction, reads)
        for buffer in dying.get(position, ()):
            for each in cores:  # The instances of a grid read each other's tiles in a reduction.
                each.release(buffer)
    scale = kernel.sampling
    timeline.seconds *= scale
    timeline.busy = {lane: max(core.lanes[lane].busy for core in cores) * scale for lane in LANES}
    generating = max(queue.busy for core in cores for queue in core.generators.values()) * scale
    timeline.is_bound_by_descriptors = generating > timeline.busy[DMA]
    timeline.busy[DMA] = max(generating, timeline.busy[DMA])
    timeline.flops = round(sum(slot.flops for slot in timeline.slots) * scale)
    timeline.hbm_bytes = round(sum(slot.nbytes for slot in timeline.slots) * scale)
    timeline.spilled_bytes = round(timeline.spilled_bytes * scale)
    timeline.instructions = round(len(timeline.slots) * scale)
    return timeline
