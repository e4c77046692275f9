"""A server's sockets and threads."""

import zmq

from localneuron import differences
from localneuron.libraries.byteps import logs, tensors
from localneuron.libraries.byteps.job import Job, invalid
from localneuron.libraries.byteps.logs import log, requested
from localneuron.libraries.byteps.net import addresses, security, wire
from localneuron.libraries.byteps.net.loop import Loop
from localneuron.libraries.byteps.net.membership import Handlers, Link
from localneuron.libraries.byteps.net.wire import Kind, MalformedError, Packet
from localneuron.libraries.byteps.server.rounds import Answers, DisputeError, Rounds
from localneuron.libraries.byteps.threads import Threads
from localneuron.settings import byteps

differences.Matched(
    "A server's scheduling follows the tensors' priority.",
    "manual",
)

_SMALL_BYTES = 65536  # Adding this much takes less time than handing it to a thread.


class Server:
    def __init__(self, loop: Loop, job: Job) -> None:
        self._loop, self._job, self._address = loop, job, addresses.own_address(job)
        if self._address in ("0.0.0.0", "::"):
            raise invalid(byteps.DMLC_NODE_HOST, "workers are told this address, so it must be a real one")
        scheduler = addresses.scheduler_address(job)
        secret = security.job_secret(scheduler, self._address)
        self._rounds, self._stalls = Rounds(job.workers), tensors.Stalls()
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
        self._threads = Threads(count, loop.call_soon, byteps.BYTEPS_SERVER_SCHEDULE.get())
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
                self._greet(peer, packet)
        except MalformedError as error:
            log.warning("Dropped a message: %s", error)
        except DisputeError as error:
            self._link.send("disputed", key=packet.key, how=str(error))

    def _greet(self, peer: bytes, packet: Packet) -> None:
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
                self._chase(packet)
        elif (nbytes := packet.length * packet.dtype.itemsize) <= _SMALL_BYTES:
            self._answer(work())
        else:
            self._threads.run(packet.key, nbytes, packet.priority, work, self._answer)

    def _chase(self, packet: Packet) -> None:
        """Workers whose windows are full of different keys would otherwise wait for each other."""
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
