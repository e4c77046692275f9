"""The caching allocator's blocks on one device. They only count memory: a tensor's bytes are the host's."""

import time
from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Any, NamedTuple

MiB = 2**20
_FIRST_ADDRESS = 2**32


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


class Sizes(NamedTuple):
    """In bytes, under the keys of `TORCH_NEURONX_SEGMENT_ALLOCATOR_CONFIG`."""

    kPoolBoundary: int = MiB
    kSmallSegmentSize: int = 2 * MiB
    kMediumSegmentSize: int = 64 * MiB
    kMediumThreshold: int = 16 * MiB
    kSegmentAlignment: int = 2 * MiB
    kMinRoundedSize: int = 256
    kRoundupPower2Divisions: int = 4
    kMaxSplitSizeBytes: int = 2**62

    def block(self, requested: int) -> int:
        if requested >= self.kMediumThreshold:
            return requested
        step = (1 << requested.bit_length() - 1) // self.kRoundupPower2Divisions
        return max(_rounded_up(requested, step or 1), self.kMinRoundedSize)

    def segment(self, requested: int) -> int:
        if requested >= self.kMediumThreshold:
            return max(_rounded_up(requested, self.kSegmentAlignment), self.block(requested))
        usual = self.kSmallSegmentSize if requested < self.kPoolBoundary else self.kMediumSegmentSize
        return max(usual, self.block(requested))


class Block:
    """A part of a segment. A free one has nothing requested."""

    __slots__ = ("address", "after", "before", "pool", "requested", "rounded", "size")

    def __init__(
        self, pool: "Pool", address: int, size: int, before: "Block | None", after: "Block | None"
    ) -> None:
        self.pool, self.address, self.size, self.before, self.after = pool, address, size, before, after
        self.requested = self.rounded = 0


class Stat:
    """A quantity that rises and falls, with its peak and the sum of its rises."""

    __slots__ = ("current", "peak", "risen", "start")

    def __init__(self) -> None:
        self.current = self.peak = self.risen = self.start = 0

    def rise(self, amount: int) -> None:
        self.risen += amount
        self.current = now = self.current + amount
        if now > self.peak:
            self.peak = now

    def report(self) -> dict[str, int]:
        freed = self.start + self.risen - self.current
        return {"current": self.current, "peak": self.peak, "allocated": self.risen, "freed": freed}


class Pool:
    """The free blocks and the statistics of small or of large tensors, or the statistics of both."""

    def __init__(self) -> None:
        self.free: list[tuple[int, int, Block]] = []  # By size, and then by address.
        self.count, self.allocated, self.requested, self.segments, self.reserved = (Stat() for _ in range(5))

    def stats(self) -> dict[str, Stat]:
        """Under PyTorch's keys."""
        return {
            **dict.fromkeys(("allocation", "active"), self.count),
            **dict.fromkeys(("active_bytes", "requested_bytes"), self.requested),
            "allocated_bytes": self.allocated,
            "segment": self.segments,
            "reserved_bytes": self.reserved,
        }

    def report(self) -> dict[str, dict[str, int]]:
        return {key: stat.report() for key, stat in self.stats().items()}

    def unlist(self, block: Block) -> None:
        del self.free[bisect_left(self.free, (block.size, block.address))]


class Heap:
    """The segments of one device. It is not thread-safe."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.small, self.large, self.all = Pool(), Pool(), Pool()
        self.segments: dict[int, Block] = {}  # The first block of each, by its address.
        self.retries = self.failures = 0
        self.highest = 0  # Of the allocated bytes. No reset changes it.
        self.at_highest = 0, self.all.report()  # With the time.
        self._end = _FIRST_ADDRESS
        self._classes: dict[int, tuple[Pool, int]] = {}

    def _classify(self, requested: int) -> tuple[Pool, int]:
        if len(self._classes) > 2**16:
            self._classes.clear()
        pool = self.small if requested < self.sizes.kPoolBoundary else self.large
        return self._classes.setdefault(requested, (pool, self.sizes.block(requested)))

    def take(self, requested: int) -> Block | None:
        """Return the best fit, or None if no segment has room."""
        pool, size = self._classes.get(requested) or self._classify(requested)
        free, sizes = pool.free, self.sizes
        position = bisect_left(free, (size,))
        if position == len(free):
            return None
        available, address, block = free[position]
        is_oversize = available >= sizes.kMaxSplitSizeBytes
        if is_oversize and available > sizes.segment(requested):
            return None
        del free[position]
        if available - size >= sizes.kMinRoundedSize and not is_oversize:
            rest = Block(pool, address + size, available - size, block, block.after)
            if block.after:
                block.after.before = rest
            block.after, block.size = rest, size
            insort(free, (rest.size, rest.address, rest))
        block.requested, block.rounded = requested, size
        for each in (pool, self.all):
            each.count.rise(1)
            each.allocated.rise(size)
            each.requested.rise(requested)
        if self.all.allocated.current > self.highest:
            self.highest, self.at_highest = (
                self.all.allocated.current,
                (time.monotonic_ns(), self.all.report()),
            )
        return block

    def give_back(self, block: Block) -> None:
        pool = block.pool
        for each in (pool, self.all):
            each.count.current -= 1
            each.allocated.current -= block.rounded
            each.requested.current -= block.requested
        block.requested = block.rounded = 0
        if (after := block.after) and not after.requested:
            pool.unlist(after)
            self._absorb(block, after)
        if (before := block.before) and not before.requested:
            pool.unlist(before)
            self._absorb(before, block)
            block = before
        insort(pool.free, (block.size, block.address, block))

    @staticmethod
    def _absorb(block: Block, after: Block) -> None:
        block.size, block.after = block.size + after.size, after.after
        if after.after:
            after.after.before = block

    def add_segment(self, requested: int) -> Block:
        pool, size = self._classify(requested)[0], self.sizes.segment(requested)
        block = self.segments[self._end] = Block(pool, self._end, size, None, None)
        self._end += size
        insort(pool.free, (size, block.address, block))
        for each in (pool, self.all):
            each.segments.rise(1)
            each.reserved.rise(size)
        return block

    def drop_free_segments(self) -> Iterator[Block]:
        for block in [each for each in self.segments.values() if not each.requested and not each.after]:
            block.pool.unlist(self.segments.pop(block.address))
            for each in (block.pool, self.all):
                each.segments.current -= 1
                each.reserved.current -= block.size
            yield block

    def every_stat(self) -> list[Stat]:
        return [stat for pool in (self.all, self.small, self.large) for stat in pool.stats().values()]

    def report(self) -> dict[str, Any]:
        """The statistics, nested as PyTorch's allocators give them."""
        pools = {
            "all": self.all.report(),
            "small_pool": self.small.report(),
            "large_pool": self.large.report(),
        }
        segments = self.all.segments.report()
        return {key: {name: pool[key] for name, pool in pools.items()} for key in pools["all"]} | {
            "num_alloc_retries": self.retries,
            "num_ooms": self.failures,
            "allocation_requests": self.all.count.risen,
            "num_tensor_frees": self.all.count.report()["freed"],
            "num_device_alloc": segments["allocated"],
            "num_device_free": segments["freed"],
        }


def blocks_of(first: Block | None) -> Iterator[Block]:
    while first:
        yield first
        first = first.after
