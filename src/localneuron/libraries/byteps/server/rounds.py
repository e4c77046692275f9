"""A server's rules, free of I/O: when a key's round is complete, and what each worker gets back."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from localneuron.libraries.byteps import arithmetic
from localneuron.libraries.byteps.compressors import Feedback
from localneuron.libraries.byteps.net.wire import IN_ROUNDS, Kind, MalformedError, Packet
from localneuron.libraries.byteps.tensors import dispute

Answers = list[tuple[Packet, Sequence[int]]]  # Each with the workers that get it.
Work = Callable[[], Answers]


class DisputeError(Exception):
    """The workers' pushes for a key do not belong together."""


@dataclass
class _Key:
    dtype: np.dtype
    length: int
    feedback: Feedback
    round: int = 0
    pushes: dict[int, Packet] = field(default_factory=dict)
    opened: float = 0.0
    # In asynchronous training:
    seeded_by: set[int] = field(default_factory=set)
    total: np.ndarray | None = None
    stand_in: np.ndarray | None = None  # The seed that the total has until worker 0's comes.


class Rounds:
    """A sum is made in a push's own memory, so between rounds a server holds no tensor at all."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._keys: dict[int, _Key] = {}
        self._open: dict[int, _Key] = {}  # Oldest first.

    def push(self, worker: int, packet: Packet) -> Work | None:
        """The work that this push makes possible. A key's work must be done in order, on any one thread."""
        if packet.kind not in IN_ROUNDS and packet.kind not in (Kind.SEED, Kind.ADD):
            raise MalformedError(f"{packet.kind.name} is no push")
        key = self._keys.get(packet.key)
        if key is None:
            key = self._keys[packet.key] = _Key(packet.dtype, packet.length, Feedback(packet.key, 0))
        if packet.dtype != key.dtype or packet.length != key.length:
            raise MalformedError(f"key {packet.key} has another size or type")
        if packet.kind not in IN_ROUNDS:
            if (packet.kind is Kind.SEED) == (worker in key.seeded_by):
                raise MalformedError(f"key {packet.key} takes one seed from each worker, and then changes")
            key.seeded_by.add(worker)
            return partial(_seed if packet.kind is Kind.SEED else _add, key, worker, packet)
        if packet.round != key.round or worker in key.pushes:
            raise MalformedError(f"key {packet.key} does not wait for that round from worker {worker}")
        if not key.pushes:
            key.opened, self._open[packet.key] = time.monotonic(), key
        key.pushes[worker] = packet
        if len(key.pushes) < self._workers:
            return None
        pushes = [key.pushes[each] for each in range(self._workers)]
        key.pushes, key.round = {}, key.round + 1
        del self._open[packet.key]
        if any(push.kind is not Kind.SUM or push.compressor != packet.compressor for push in pushes):
            senders = ((f"worker {each}", push.kind, push.compressor) for each, push in enumerate(pushes))
            if how := dispute(senders, needs_source=True):
                raise DisputeError(how)
            return partial(_broadcast, pushes)
        return partial(_sum, key, pushes)

    def open_keys(self) -> list[int]:
        """Oldest first."""
        return list(self._open)

    def round(self, key: int) -> int:
        return self._keys[key].round

    def opened(self, key: int) -> float:
        return self._open[key].opened

    def absent(self, key: int) -> list[int]:
        """The workers for which a round of this key waits."""
        if key not in self._open:
            return []
        return [worker for worker in range(self._workers) if worker not in self._open[key].pushes]


def _sum(key: _Key, pushes: list[Packet]) -> Answers:
    first = pushes[0]
    if (compressor := first.compressor) is None:
        total = arithmetic.add_into_first([push.values for push in pushes])
    else:
        total = np.zeros(first.length, np.float32)
        for push in pushes:
            arithmetic.add_into_first(
                [total, compressor.expand(push.values, push.length, push.key, push.round)]
            )
        total = key.feedback.pack(compressor, total, first.round, first.rate)
    return [(first.answer(Kind.RESULT, total), range(len(pushes)))]


def _broadcast(pushes: list[Packet]) -> Answers:
    source = next(worker for worker, push in enumerate(pushes) if push.kind is Kind.OFFER)
    offer, others = pushes[source], [worker for worker in range(len(pushes)) if worker != source]
    return [(offer.answer(Kind.RESULT, offer.values), others), (offer.answer(Kind.DONE), [source])]


@np.errstate(all="ignore")
def _seed(key: _Key, worker: int, packet: Packet) -> Answers:
    """The total starts from worker 0's weights. So that nobody waits for them, the first to come stand in."""
    if key.total is None:
        key.total = packet.values.astype(arithmetic.accumulator(key.dtype))
        key.stand_in = packet.values if worker else None
    elif worker == 0 and key.stand_in is not None:
        differs = packet.values != key.stand_in
        key.total[differs] = key.total[differs] - key.stand_in[differs] + packet.values[differs]
        key.stand_in = None
    return [(packet.answer(Kind.DONE), [worker])]


@np.errstate(all="ignore")
def _add(key: _Key, worker: int, packet: Packet) -> Answers:
    assert key.total is not None
    key.total += packet.values
    packet.values[:] = key.total  # The total may change again while the answer is on its way.
    return [(packet.answer(Kind.RESULT, packet.values), [worker])]
