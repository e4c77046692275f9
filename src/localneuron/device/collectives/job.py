"""One rank's view of its job.

Ranks synchronise ("meet") before each collective, so data moves only once all have made the same call.
"""

import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

from localneuron import settings
from localneuron.device.collectives import hangs
from localneuron.device.collectives.calls import Call, line_of, named
from localneuron.device.collectives.hangs import Phase, Standing, Verdict
from localneuron.device.collectives.mesh import Mesh, Message
from localneuron.errors import HostError, user_source, warn
from localneuron.targets import releases

_QUIET_SECONDS = 0.5  # A rank that waits longer tells the others, who may be waiting for it.
_ANSWER_SECONDS = 3.0  # Bounds only how complete a report is.
_SHORTEST_SOCKET_TIMEOUT = 10


def notice_seconds() -> int:
    """How long a rank waits for the others between its warnings: the device's socket timeout."""
    chosen = settings.SOCKET_TIMEOUT.get()
    usual = releases.selected().socket_timeout_seconds
    return usual if chosen is None else max(chosen, _SHORTEST_SOCKET_TIMEOUT)


class Arrival(NamedTuple):
    digest: str
    total: int  # Of the collectives that the rank's graph has in this group.
    size: int = 0  # Of the payload that it brings to a rendezvous.
    content: str = ""  # That payload's digest, or else its graph's.
    is_new: bool = False  # Its graph runs for the first time.
    counts: Sequence[int] = ()  # What the other ranks need to check an uneven exchange, or a send.
    payload: bytes = b""  # Of a send. A collective's data takes the transport.


class Job:
    def __init__(self, rank: int, size: int, mesh: Mesh) -> None:
        self.rank, self.size, self.mesh = rank, size, mesh
        self._changed = threading.Condition()
        self._standings = {each: Standing() for each in sorted((rank, *mesh.others))}
        self._arrivals: dict[tuple[str, int], deque[Arrival]] = {}
        self._meetings = Counter[str]()
        self._unanswered: set[int] = set()
        self._notes: dict[str, bytes] = {}
        self._verdict: Verdict | None = None
        self._notice_seconds = notice_seconds()
        mesh.listen(self._receive)

    def running(self, ranks: Sequence[int]) -> list[int]:
        """Return those of `ranks` that have a process, in ascending order. A dry run may leave some out."""
        return sorted(rank for rank in ranks if rank in self._standings)

    def meet(
        self, call: Call, ranks: Sequence[int], graph: Sequence[Call] = (), **brought: Any
    ) -> list[Arrival]:
        """Wait until all of `ranks` have come to the same call. `graph` has this graph's calls among them."""
        own = Arrival(call.digest, len(graph), **brought)
        return self.wait_for(call, ranks, own, self.arrive(call, ranks, own, graph), graph)

    def arrive(
        self, call: Call, ranks: Sequence[int], own: Arrival, graph: Sequence[Call] | None = None
    ) -> int:
        """Tell `ranks` of a call, and return its number in its group. With a `graph`, the wait comes next."""
        with self._changed:
            if self._verdict:
                raise self._verdict.error()
            number = self._meetings[call.group] = self._meetings[call.group] + 1
            self._standings[self.rank] = (
                Standing(Phase.RUNNING, call) if graph is None else self._waiting(call, ranks, number, graph)
            )
        others = [rank for rank in ranks if rank != self.rank]
        self.mesh.send({"arrival": own[:-1], "call": call}, others, own.payload)
        return number

    def _waiting(self, call: Call, ranks: Sequence[int], number: int, graph: Sequence[Call]) -> Standing:
        here = line_of(user_source())
        detail = "" if here == call.line else f", {'in a graph run' if graph else 'awaited'} at {here}"
        return Standing(Phase.WAITING, call, detail, ranks, {**self._meetings, call.group: number}, graph)

    def has_arrived(self, call: Call, rank: int) -> bool:
        """Whether waiting for `rank` would end at once."""
        with self._changed:
            is_over = self._verdict or self._standings[rank].has_ended
            return bool(is_over or self._arrivals.get((call.group, rank)))

    def wait_for(
        self, call: Call, ranks: Sequence[int], own: Arrival, number: int, graph: Sequence[Call] = ()
    ) -> list[Arrival]:
        """Wait until `ranks` have come to the group's oldest call that nobody has waited for."""
        with self._changed:
            if self._standings[self.rank].phase is not Phase.WAITING:
                self._standings[self.rank] = self._waiting(call, ranks, number, graph)
            others = (rank for rank in ranks if rank != self.rank)
            queues = {rank: self._arrivals.setdefault((call.group, rank), deque()) for rank in others}

        def trouble() -> bool:
            """Whether this collective can never complete."""
            return bool(self._verdict) or any(
                queue[0][:2] != own[:2] if queue else self._standings[rank].has_ended
                for rank, queue in queues.items()
            )

        with self._changed:
            self._changed.wait_for(lambda: all(queues.values()) or trouble(), _QUIET_SECONDS)
            is_settled = all(queues.values()) and not trouble()
        if not is_settled:
            self._wait_in_view(call, len(graph), queues, trouble)
        with self._changed:
            self._standings[self.rank] = Standing(Phase.RUNNING, call)
            arrivals = [own if rank == self.rank else queues[rank].popleft() for rank in ranks]
        if not is_settled:
            self._report()
        return arrivals

    def _wait_in_view(
        self, call: Call, total: int, queues: dict[int, deque[Arrival]], trouble: Callable[[], bool]
    ) -> None:
        """Wait, and tell the other ranks so, which lets them detect a deadlock."""
        self._report()

        def is_hopeless() -> bool:
            return trouble() or hangs.is_deadlocked(self.rank, self._standings)

        while True:
            with self._changed:
                self._changed.wait_for(lambda: all(queues.values()) or is_hopeless(), self._notice_seconds)
                absent, has_failed = [rank for rank, queue in queues.items() if not queue], is_hopeless()
            if has_failed:
                self.fail(lambda standings: _explain(call, total, queues, standings))
            if not absent:
                return
            if self.rank < min(set(queues) - set(absent), default=self.size):
                warn(
                    f"{hangs.WAITING_TEXT} (waited {self._notice_seconds} sec) - retrying",
                    cause=f"{named(absent)} may just be slow, so we wait on{hangs.table(self._survey())}",
                )

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Guard a collective. A rank that is interrupted inside it stays out of step with the others."""
        try:
            yield
        except BaseException as error:
            with self._changed:
                call = self._standings[self.rank].call
                verdict = self._verdict = self._verdict or hangs.of_break(self.rank, call, error)
            self.mesh.send({"verdict": verdict})
            raise

    def check_alive(self, ranks: Sequence[int]) -> bool:
        """Return False if a rank has ended in a way that may leave a transfer unfinished."""
        with self._changed:
            return not self._verdict and not self._lost(ranks)

    def _lost(self, ranks: Sequence[int]) -> list[int]:
        ended = [rank for rank in ranks if self._standings[rank].has_ended]
        return [rank for rank in ended if self._standings[rank].phase is not Phase.EXITED]

    def fail_transfer(self, ranks: Sequence[int], why: str) -> NoReturn:
        """Fail a collective whose ranks all arrived, but whose data did not get through."""
        with self._changed:
            self._changed.wait_for(lambda: not self.check_alive(ranks), _ANSWER_SECONDS)
            lost, call = self._lost(ranks), self._standings[self.rank].call
            assert call is not None
            self._standings[self.rank].phase = Phase.WAITING if lost else Phase.RUNNING
        if not lost and not self._verdict:
            raise HostError(f"The transfer for {call.what} failed", cause=why)
        self.fail(lambda standings: hangs.of_loss(lost, call, standings))

    def fail(self, explain: Callable[[dict[int, Standing]], Verdict]) -> NoReturn:
        """Fail the job. Every rank gets the first cause, in its current collective or its next."""
        standings = {} if self._verdict else self._survey()
        with self._changed:
            verdict = self._verdict = self._verdict or explain(standings)
        raise verdict.error()

    def _survey(self) -> dict[int, Standing]:
        with self._changed:
            self._unanswered = {rank for rank, each in self._standings.items() if not each.has_ended} - {
                self.rank
            }
        self.mesh.send({"question": True})
        with self._changed:
            self._changed.wait_for(lambda: not self._unanswered or self._verdict, _ANSWER_SECONDS)
            silent = {rank: Standing(Phase.SILENT, self._standings[rank].call) for rank in self._unanswered}
            return self._standings | silent

    def _report(self, ranks: Sequence[int] | None = None, **more: bool) -> None:
        with self._changed:
            standing = self._standings[self.rank]
            if standing.phase is Phase.RUNNING:
                frame = sys._current_frames().get(threading.main_thread().ident or 0)
                standing = replace(standing, detail=f" at {line_of(user_source(frame))}")
            message = {"standing": asdict(standing), **more}
        self.mesh.send(message, ranks)

    def leave(self, phase: Phase, detail: str = "") -> None:
        """Tell the other ranks that this one will make no more collective calls."""
        with self._changed:
            if self._standings[self.rank].has_ended:
                return
            self._standings[self.rank] = Standing(phase, self._standings[self.rank].call, detail)
        self._report()

    def last_words(self) -> str:
        """Explain why this rank is being stopped, unless an error has said so already."""
        with self._changed:
            dead = {rank: each for rank, each in self._standings.items() if each.phase is Phase.DIED}
            own = self._standings[self.rank]
            if not dead or self._verdict:
                return ""
            own = own if own.phase is Phase.WAITING else replace(own, detail=f" at {line_of(user_source())}")
            return f"The job has lost {named(dead)}.{hangs.table(dead | {self.rank: own})}"

    def publish(self, key: str, value: bytes, ranks: Sequence[int]) -> None:
        """Publish a short message for `ranks`, such as the address of a transport."""
        with self._changed:
            self._notes[key] = value
        self.mesh.send({"note": [key, value.hex()]}, [rank for rank in ranks if rank != self.rank])

    def note(self, key: str, ranks: Sequence[int]) -> bytes:
        """Wait for a published message from one of `ranks`, which have all reached the same collective."""
        with self._changed:
            self._changed.wait_for(lambda: key in self._notes or not self.check_alive(ranks))
            if key in self._notes:
                return self._notes[key]
        raise ConnectionError(f"nobody is left to publish {key}")

    def _receive(self, rank: int, message: Message | None) -> None:
        if message and "question" in message:
            # This thread must go on reading, or two ranks that send each other large payloads would stall.
            return threading.Thread(target=partial(self._report, [rank], answer=True), daemon=True).start()
        with self._changed:
            known = self._standings[rank]
            match message:
                case None if not known.has_ended:
                    self._standings[rank] = Standing(Phase.DIED, known.call)
                case {"arrival": arrival, "call": fields, "payload": payload}:
                    self._standings[rank] = Standing(Phase.RUNNING, call := Call(*fields))
                    self._arrivals.setdefault((call.group, rank), deque()).append(
                        Arrival._make([*arrival, payload])
                    )
                case {"standing": fields} if not known.has_ended:
                    self._standings[rank] = Standing.from_json(fields)
                case {"verdict": fields}:
                    self._verdict = self._verdict or Verdict(*fields)
                case {"note": [key, value]}:
                    self._notes[key] = bytes.fromhex(value)
            if self._standings[rank].has_ended or "answer" in (message or ()):
                self._unanswered.discard(rank)
            self._changed.notify_all()


def _explain(
    call: Call, total: int, queues: dict[int, deque[Arrival]], standings: dict[int, Standing]
) -> Verdict:
    arrived = {rank: queue[0] for rank, queue in queues.items() if queue}
    for rank, arrival in arrived.items():
        if total and arrival.total not in (0, total):  # A rendezvous is in no graph.
            return hangs.of_counts(total, arrival.total, rank, standings)
    if any(arrival.digest != call.digest for arrival in arrived.values()):
        return hangs.of_mismatch(standings)
    absent = [rank for rank in queues if rank not in arrived]
    hopeless = [r for r in absent if standings[r].has_ended or standings[r].phase is Phase.WAITING]
    return hangs.of_absence(hopeless or absent, call, standings)


def wait_until(is_done: Callable[[], bool], job: Job, ranks: Sequence[int]) -> None:
    """Repeat a short wait for a transfer, for as long as it can still end."""
    deadline = None
    while not is_done():
        # A rank may end just after its own part, and then the rest still arrives.
        if not job.check_alive(ranks):
            deadline = deadline or time.monotonic() + 2 * _ANSWER_SECONDS
            if time.monotonic() > deadline:
                job.fail_transfer(ranks, "it did not end")
