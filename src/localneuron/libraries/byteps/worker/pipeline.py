"""The stages of each partition at a worker's root: reduce, compress, push, pull and distribute."""

import heapq
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from localneuron import differences
from localneuron.libraries.byteps import arithmetic
from localneuron.libraries.byteps.compressors import ErrorFeedback
from localneuron.libraries.byteps.job import RankInfo
from localneuron.libraries.byteps.logs import log
from localneuron.libraries.byteps.net.loop import Loop
from localneuron.libraries.byteps.net.wire import IN_ROUNDS, Kind, MalformedError, Packet
from localneuron.libraries.byteps.tensors import Placement, key_of
from localneuron.libraries.byteps.threads import ThreadPool
from localneuron.libraries.byteps.worker.connections import Connections
from localneuron.libraries.byteps.worker.observer import Observer
from localneuron.libraries.byteps.worker.transfer import Transfer
from localneuron.settings import byteps

differences.Harmless(
    "Credit returns with the pull, and a part that other workers wait for needs none.", "real library"
)

T = TypeVar("T")


class CreditWindow(Generic[T]):
    """Credit-based scheduling: partitions go by priority, while the bytes in flight fit the credit."""

    def __init__(self, credit_bytes: int) -> None:
        self._credit = credit_bytes
        self._waiting: dict[int, tuple[int, int, T]] = {}
        self._order: list[tuple[int, int, int]] = []
        self._wanted: dict[int, int] = {}
        self._urgent: list[int] = []

    def add(self, key: int, round: int, priority: int, nbytes: int, part: T) -> None:
        self._waiting[key] = round, nbytes, part
        heapq.heappush(self._order, (-priority, key, round))
        if self._wanted.pop(key, None) == round:
            self._urgent.append(key)

    def want(self, key: int, round: int) -> None:
        """Send this partition as soon as it is ready, whatever the credit, since other workers wait."""
        if self._holds(key, round):
            self._urgent.append(key)
        else:
            self._wanted[key] = round

    def release(self, nbytes: int) -> None:
        self._credit += nbytes

    def take(self) -> T | None:
        while self._urgent:
            if (key := self._urgent.pop()) in self._waiting:
                return self._admit(key)
        while self._order and not self._holds(*self._order[0][1:]):
            heapq.heappop(self._order)  # It was already sent, ahead of its priority.
        if self._order and self._waiting[self._order[0][1]][1] <= self._credit:
            return self._admit(heapq.heappop(self._order)[1])
        return None

    def _holds(self, key: int, round: int) -> bool:
        return key in self._waiting and self._waiting[key][0] == round

    def _admit(self, key: int) -> T:
        _, nbytes, part = self._waiting.pop(key)
        self._credit -= nbytes
        return part


@dataclass(slots=True)
class Exchange:
    """One transfer from each of the worker's ranks, in rank order."""

    transfers: Sequence[Transfer]
    kind: Kind
    source: Transfer | None  # Whose values are sent, where they are not the sum of all.
    on_done: Callable[[], None]
    parts_left: int = 0


@dataclass(slots=True)
class Part:
    """A partition of a tensor. Its key and its server never change."""

    key: int
    span: slice
    length: int
    nbytes: int
    server: int
    feedback: ErrorFeedback
    round: int = 0
    since: float = 0.0


class Pipeline:
    def __init__(self, loop: Loop, place: RankInfo, observer: Observer) -> None:
        self._loop, self._place, self._observer = loop, place, observer
        self._is_observed = observer.watches_stages
        self._placement = Placement.from_environment(place.job)
        self._loads = [0] * place.job.servers
        credit = byteps.BYTEPS_CREDIT.get() * place.partition_bytes if place.job.servers else 0
        self._window: CreditWindow[tuple[Exchange, Part]] | None = CreditWindow(credit) if credit else None
        self._threads = ThreadPool(byteps.BYTEPS_COMPRESSOR_THREADS.get(), loop.call_soon, by_priority=True)
        self._connections: Connections | None = None
        self._in_flight: dict[int, tuple[Exchange, Part]] = {}

    @property
    def is_ready(self) -> bool:
        return self._connections is not None or not self._place.job.servers

    def connect(self, servers: list[dict[str, Any]]) -> None:
        self._connections = Connections(self._loop, self._place, servers, bool(self._window), self._on_packet)

    def close(self) -> None:
        self._threads.close()

    def cut(self, name: str, number: int, values: np.ndarray) -> list[Part]:
        most, parts = self._place.partition_bytes // values.itemsize, []
        for index, start in enumerate(range(0, max(values.size, 1), most)):
            key, length = key_of(number, index), min(most, values.size - start)
            server = self._placement.server_of(key) if self._loads else 0
            feedback = ErrorFeedback(key, self._place.worker + 1)
            parts.append(
                Part(key, slice(start, start + length), length, length * values.itemsize, server, feedback)
            )
        if log.isEnabledFor(logging.DEBUG):
            self._describe(name, parts)
        return parts

    def _describe(self, name: str, parts: list[Part]) -> None:
        for part in parts:
            where = f", on server {part.server}" if self._loads else ""
            log.debug("Tensor %r: key %d, %d bytes%s", name, part.key, part.nbytes, where)
            if self._loads:
                self._loads[part.server] += part.nbytes
        if total := sum(self._loads):
            log.debug("The servers' shares: %s", ", ".join(f"{load / total:.1%}" for load in self._loads))

    def run(self, exchange: Exchange, parts: Sequence[Part]) -> None:
        exchange.parts_left = len(parts)
        for part in parts:
            if self._window is None:
                self._reduce(exchange, part)
            else:
                self._window.add(
                    part.key, part.round, exchange.transfers[-1].priority, part.nbytes, (exchange, part)
                )
        self._fill_window()

    def _fill_window(self) -> None:
        while self._window is not None and (admitted := self._window.take()):
            self._reduce(*admitted)

    def _note(self, exchange: Exchange, part: Part, stage: str, output: np.ndarray | None) -> None:
        part.since = self._observer.stage(exchange.transfers[-1], part.key, stage, part.since, output)

    def _reduce(self, exchange: Exchange, part: Part) -> None:
        transfers, own = exchange.transfers, exchange.transfers[-1]
        if self._is_observed:
            part.since = time.time()
            self._note(exchange, part, "COPYD2H", own.values[part.span])
        if exchange.kind is Kind.TAKE:
            values = own.values[:0]
        elif exchange.source is not None or len(transfers) == 1:
            values = (exchange.source or own).values[part.span]
        else:  # The first is a copy in shared memory, and so ours to overwrite.
            values = arithmetic.add_into_first([transfer.values[part.span] for transfer in transfers])
        if self._is_observed:
            self._note(exchange, part, "REDUCE", values)
        if self._connections is None:
            self._distribute(exchange, part, values)
        elif own.compressor is None:
            self._push(exchange, part, values)
        else:
            work = partial(part.feedback.pack, own.compressor, values, part.round, own.rate)
            self._threads.run(part.key, part.nbytes, own.priority, work, partial(self._push, exchange, part))

    def _push(self, exchange: Exchange, part: Part, values: np.ndarray) -> None:
        assert self._connections is not None
        own = exchange.transfers[-1]
        if self._is_observed and own.compressor:
            self._note(exchange, part, "COMPRESS", None)
        self._in_flight[part.key] = exchange, part
        form = own.values.dtype, part.length
        packet = Packet(
            exchange.kind, part.key, part.round, *form, own.priority, own.rate, values, own.compressor
        )
        self._connections.send(part.server, packet)
        if self._is_observed:
            self._note(exchange, part, "PUSH", None if own.compressor else values)

    def _on_packet(self, packet: Packet) -> None:
        if packet.kind is Kind.WANTED and self._window is not None:
            self._window.want(packet.key, packet.round)
        else:
            self._pull(packet)
        self._fill_window()

    def _pull(self, packet: Packet) -> None:
        if packet.key not in self._in_flight:
            raise MalformedError(f"key {packet.key} was not pushed")
        exchange, part = self._in_flight[packet.key]
        own = exchange.transfers[-1]
        expected = Kind.RESULT if exchange.source is None else Kind.DONE
        form = part.round, own.values.dtype, part.length
        if packet.kind != expected or (packet.round, packet.dtype, packet.length) != form:
            raise MalformedError(f"it does not answer the push of key {packet.key}")
        del self._in_flight[packet.key]
        if self._window is not None:
            self._window.release(part.nbytes)
        if self._is_observed:
            self._note(exchange, part, "PULL", None if packet.compressor else packet.values)
        if packet.compressor is not None:
            work = partial(packet.compressor.expand, packet.values, part.length, part.key, part.round)
            self._threads.run(
                part.key, part.nbytes, own.priority, work, partial(self._expanded, exchange, part)
            )
        else:
            self._distribute(
                exchange,
                part,
                packet.values if exchange.source is None else exchange.source.values[part.span],
            )

    def _expanded(self, exchange: Exchange, part: Part, total: np.ndarray) -> None:
        if self._is_observed:
            self._note(exchange, part, "DECOMPRESS", total)
        self._distribute(exchange, part, total)

    def _distribute(self, exchange: Exchange, part: Part, total: np.ndarray) -> None:
        if exchange.kind is not Kind.SEED:
            for transfer in reversed(exchange.transfers):  # The total may lie in the first.
                if transfer is not exchange.source:
                    arithmetic.divide(total, transfer.divisor, transfer.result[part.span])
        if self._is_observed:
            self._note(exchange, part, "BROADCAST", exchange.transfers[-1].result[part.span])
        part.round += exchange.kind in IN_ROUNDS
        exchange.parts_left -= 1
        if not exchange.parts_left:
            exchange.on_done()
