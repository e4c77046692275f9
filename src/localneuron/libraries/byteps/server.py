"""The parameter server, which sums what the workers push and sends the result back."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import zmq

from localneuron import differences
from localneuron.libraries.byteps import arithmetic, logs, tensors
from localneuron.libraries.byteps.compressors import ErrorFeedback
from localneuron.libraries.byteps.job import Job, invalid
from localneuron.libraries.byteps.logs import log, requested
from localneuron.libraries.byteps.net import addresses, security, wire
from localneuron.libraries.byteps.net.loop import Loop
from localneuron.libraries.byteps.net.membership import Handlers, Link
from localneuron.libraries.byteps.net.wire import IN_ROUNDS, Kind, MalformedError, Packet
from localneuron.libraries.byteps.tensors import find_mismatch
from localneuron.libraries.byteps.threads import ThreadPool
from localneuron.settings import byteps

Answers = list[tuple[Packet, Sequence[int]]]  # Each with the workers that get it.
Work = Callable[[], Answers]


class MismatchError(Exception):
    """The workers pushed different operations for one key."""


@dataclass
class _Key:
    dtype: np.dtype
    length: int
    feedback: ErrorFeedback
    round: int = 0
    pushes: dict[int, Packet] = field(default_factory=dict)
    opened: float = 0.0
    # In asynchronous training:
    seeded_by: set[int] = field(default_factory=set)
    total: np.ndarray | None = None
    stand_in: np.ndarray | None = None  # The seed that the total has until worker 0's comes.


class Rounds:
    """Collects each key's pushes, with no I/O. It sums in place, and holds no tensor between rounds."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._keys: dict[int, _Key] = {}
        self._open: dict[int, _Key] = {}  # Oldest first.

    def push(self, worker: int, packet: Packet) -> Work | None:
        """Accept a push, and return any work that it completes. A key's work must run in order."""
        if packet.kind not in IN_ROUNDS and packet.kind not in (Kind.SEED, Kind.ADD):
            raise MalformedError(f"{packet.kind.name} is no push")
        key = self._keys.get(packet.key)
        if key is None:
            key = self._keys[packet.key] = _Key(packet.dtype, packet.length, ErrorFeedback(packet.key, 0))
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
            if how := find_mismatch(senders, needs_source=True):
                raise MismatchError(how)
            return partial(_broadcast, pushes)
        return partial(_sum, key, pushes)

    def open_keys(self) -> list[int]:
        """Return the keys whose round is incomplete, oldest first."""
        return list(self._open)

    def round(self, key: int) -> int:
        return self._keys[key].round

    def opened(self, key: int) -> float:
        return self._open[key].opened

    def absent(self, key: int) -> list[int]:
        """Return the workers that have not pushed this key's open round."""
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
    """Start an asynchronous total from worker 0's weights. Until they come, the first seed stands in."""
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


differences.Matched("A server's scheduling follows the tensors' priority.", "manual")

_SMALL_BYTES = 65536  # Adding this much takes less time than handing it to a thread.


class Server:
    def __init__(self, loop: Loop, job: Job) -> None:
        self._loop, self._job, self._address = loop, job, addresses.own_address(job)
        if self._address in ("0.0.0.0", "::"):
            raise invalid(byteps.DMLC_NODE_HOST, "workers are told this address, so it must be a real one")
        scheduler = addresses.scheduler_address(job)
        secret = security.job_secret(scheduler, self._address)
        self._rounds, self._stalls = Rounds(job.workers), tensors.StallDetector()
        self._workers: dict[bytes, int] = {}
        self._peers: dict[int, bytes] = {}
        self._windowed: set[int] = set()
        self._left: set[int] = set()
        self._partition_bytes = self._received = self._sent = 0
        self._verbosity = byteps.PS_VERBOSE.get()
        self._logs_keys = byteps.PS_KEY_LOG.get() or self._verbosity >= 2
        self._watched = byteps.BYTEPS_SERVER_DEBUG_KEY.get() if byteps.BYTEPS_SERVER_DEBUG.get() else None
        self._socket = loop.socket(zmq.ROUTER, self._receive)
        handlers: Handlers = {"listen": self._listen, "left": self._on_left}
        self._link = Link(loop, "the scheduler", addresses.endpoint(scheduler, job.port), secret, handlers)
        count = 0 if byteps.BYTEPS_SERVER_BLOCKING.get() else byteps.BYTEPS_SERVER_THREADS.get()
        self._threads = ThreadPool(count, loop.call_soon, byteps.BYTEPS_SERVER_SCHEDULE.get())
        log.info("Summing on %d threads beside the receiving one", count)
        loop.tickers.append(self._report_stall)

    @property
    def has_ended(self) -> bool:
        return self._link.has_ended

    def start(self) -> None:
        self._link.join("server", 0, self._address, self._job.terms(byteps.BYTEPS_ASYNC))

    def fail(self, text: str) -> None:
        self._link.fail(text)

    def close(self) -> None:
        self._threads.close()
        log.info("Received %d bytes of values, and sent %d", self._received, self._sent)

    def _listen(self, number: int, partition_bytes: int) -> None:
        logs.configure(f"server {number}")
        self._partition_bytes = partition_bytes
        token, encrypted = security.new_secret(), security.encrypts_tensors(self._address)
        self._socket.maxmsgsize, self._socket.router_mandatory = wire.largest_frame(partition_bytes), True
        security.guard(self._loop, self._socket, token.encode(), encrypted)
        endpoint = addresses.bind(
            self._socket,
            addresses.endpoint(self._address, byteps.DMLC_PORT.get()),
            f"Server {number}",
            f"Check {byteps.DMLC_NODE_HOST.name} and {byteps.DMLC_PORT.name}",
        )
        log.info("Listening on %s, %s", endpoint, "encrypted" if encrypted else "in the clear")
        self._link.send("listening", endpoint=endpoint, token=token, encrypted=encrypted)

    def _receive(self, frames: list[zmq.Frame]) -> None:
        peer = frames[0].bytes
        try:
            packet = wire.decode(frames[1:], self._partition_bytes)
            if peer in self._workers:
                self._push(self._workers[peer], packet)
            else:
                self._on_hello(peer, packet)
        except MalformedError as error:
            log.warning("Dropped a message: %s", error)
        except MismatchError as error:
            self._link.send("disputed", key=packet.key, how=str(error))

    def _on_hello(self, peer: bytes, packet: Packet) -> None:
        worker = packet.key
        if packet.kind is not Kind.HELLO or worker >= self._job.workers or worker in self._peers:
            raise MalformedError("it comes from no worker")
        self._workers[peer], self._peers[worker] = worker, peer
        if self._verbosity:
            requested.info("Connected: worker %d", worker)
        self._send(packet, worker)
        if packet.priority:
            self._windowed.add(worker)
            for key in self._rounds.open_keys():
                self._send(Packet(Kind.WANTED, key, self._rounds.round(key)), worker)

    def _push(self, worker: int, packet: Packet) -> None:
        self._received += packet.values.nbytes
        if self._logs_keys or packet.key == self._watched:
            self._log(f"Push from worker {worker}", packet)
        work = self._rounds.push(worker, packet)
        if work is None:
            if self._windowed or self._left:
                self._request_missing_pushes(packet)
        elif (nbytes := packet.length * packet.dtype.itemsize) <= _SMALL_BYTES:
            self._answer(work())
        else:
            self._threads.run(packet.key, nbytes, packet.priority, work, self._answer)

    def _request_missing_pushes(self, packet: Packet) -> None:
        """Ask for this key, since workers with their credit spent on different keys would deadlock."""
        absent = self._rounds.absent(packet.key)
        if len(absent) == self._job.workers - 1:
            self._send(packet.answer(Kind.WANTED), *self._windowed.intersection(absent))
        self._report_abandoned(packet.key)

    def _answer(self, answers: Answers) -> None:
        for packet, workers in answers:
            self._send(packet, *workers)
            self._sent += packet.values.nbytes * len(workers)
            if self._logs_keys or packet.key == self._watched:
                for worker in workers:
                    self._log(f"Pull by worker {worker}", packet)

    def _send(self, packet: Packet, *workers: int) -> None:
        frames = wire.encode(packet)
        for worker in workers:  # If one has gone, either it or the scheduler says so.
            self._loop.send(self._socket, [self._peers[worker], *frames])

    def _log(self, event: str, packet: Packet) -> None:
        shows_values = packet.key == self._watched and packet.compressor is None
        requested.info("%s: %s%s", event, packet, f", {logs.ends_of(packet.values)}" if shows_values else "")

    def _on_left(self, worker: int) -> None:
        self._left.add(worker)
        for key in self._rounds.open_keys():
            self._report_abandoned(key)

    def _report_abandoned(self, key: int) -> None:
        if gone := self._left.intersection(self._rounds.absent(key)):
            self._link.send("abandoned", key=key, worker=min(gone))

    def _report_stall(self) -> None:
        for key in self._rounds.open_keys()[:1]:
            if seconds := self._stalls.overdue(self._rounds.opened(key)):
                self._link.send("stalled", key=key, workers=self._rounds.absent(key), seconds=seconds)
