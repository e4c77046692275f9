"""This process's membership in a distributed job: joining on first use, and reporting why it leaves."""

import atexit
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import cache, partial
from multiprocessing.util import Finalize
from types import FrameType

from localneuron import events
from localneuron.device.collectives import exchange, rules
from localneuron.device.collectives.calls import line_of
from localneuron.device.collectives.divergence import Divergence
from localneuron.device.collectives.hangs import Phase
from localneuron.device.collectives.job import Job
from localneuron.device.collectives.observed import Joined
from localneuron.device.cores import Core
from localneuron.errors import HostError, user_source
from localneuron.frontends.jit import GraphCache
from localneuron.frontends.torch.distributed import joining, replicas
from localneuron.frontends.torch.distributed.gloo import GlooChannel
from localneuron.frontends.torch.lazy import collectives as recorded
from localneuron.graph.ir import Node
from localneuron.locks import fork_safe
from localneuron.simulations import current_events, current_simulation
from localneuron.targets import stacks

_LONGEST_REASON = 200


def _fingerprint_of(graph: str) -> str:
    found = current_simulation().cache(GraphCache).find(graph)
    return found.fingerprint if found else ""


class Member:
    """A rank that has joined its job, with its channels to the other ranks."""

    def __init__(self, joined: joining.Joined) -> None:
        self.store, self._infos, self.is_authenticated = joined.store, joined.infos, joined.is_authenticated
        self.job = Job(joined.rank, joined.infos[joined.rank].world_size, joined.mesh)
        self._channels: dict[tuple[int, ...], GlooChannel] = {}
        self._is_legal, self._divergence = False, Divergence(current_events(), _fingerprint_of)
        current_events().record(Joined(self.job.rank, self.job.size))

    @classmethod
    def of_runtime(cls, rank: int, size: int, core: Core) -> "Member":
        """Join as a rank of `nrt_load_collectives`, which has no launcher."""
        return cls(joining.join(rank, size, core, joining.is_root_local()))

    def check_rules(self) -> None:
        """Check the world size at the first collective. Workers that exchange nothing may be any number."""
        if not self._is_legal:
            here = self._infos[self.job.rank].instance
            rules.check(
                current_simulation().instance,
                [info.core for info in self._infos.values() if info.instance == here],
                self.job.size,
            )
            self._is_legal = True

    def channel(self, ranks: tuple[int, ...]) -> GlooChannel:
        if ranks not in self._channels:
            self._channels[ranks] = GlooChannel(self.job, self._infos[self.job.rank].host, ranks)
        return self._channels[ranks]

    def exchange_for(self, collectives: Sequence[Node]) -> exchange.GraphExchange:
        return exchange.GraphExchange(self.job, self.channel, collectives, self._divergence, current_events())

    def gather(self, tag: str, payload: bytes, ranks: tuple[int, ...]) -> list[bytes]:
        """Wait for `ranks`, which are in ascending order, and return their payloads."""
        self.check_rules()
        return exchange.gather(self.job, self.channel, tag, payload, ranks)

    def leave(self, error: BaseException | None) -> None:
        if error is None:
            self.job.leave(Phase.EXITED)
        else:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            reason = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(": ")[:_LONGEST_REASON]
            where = f" at {line_of(user_source(frames[-1]))}" if frames else ""
            self.job.leave(Phase.FAILED, f"{where} with {reason}")
        self._channels.clear()  # gloo's threads must not outlive the interpreter.


class _Process:
    """Joins the job on first use, and tells the other ranks how this process ends."""

    def __init__(self) -> None:
        self._member: Member | None = None
        self._is_forked = False
        self._lock = fork_safe(threading.Lock())

    def member(self, join: Callable[[], joining.Joined] = joining.join_as_worker) -> Member:
        """This process's rank in its job. The first call waits for the other ranks."""
        with self._lock:
            if self._is_forked:
                raise HostError(
                    "A forked process cannot take part in its parent's job",
                    cause="each rank is one process",
                    fix="Keep collectives out of DataLoader workers and other children.",
                )
            if self._member is None:
                self._member = Member(join())
                recorded.serve_with(self._member.exchange_for)
                Finalize(None, self.leave, exitpriority=-100)  # A forked worker skips `atexit`.
                sys.excepthook = partial(self._on_error, sys.excepthook)
                is_main = threading.current_thread() is threading.main_thread()
                if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                    signal.signal(signal.SIGTERM, self._on_sigterm)
            return self._member

    def leave(self, error: BaseException | None = None) -> None:
        if self._member and not self._is_forked:
            self._member.leave(error or getattr(sys, "last_value", None))

    def forget(self) -> None:
        """Leave the job, so that the process can join another."""
        self.leave()
        self._member = None

    def _on_error(self, hook: Callable[..., object], kind: type, error: BaseException, trace: object) -> None:
        """Leave now and not at exit, which another thread may block for ever."""
        hook(kind, error, trace)
        if not hasattr(sys, "ps1"):
            self.leave(error)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        """Name the rank that died. A launcher stops the others before their next collective could."""
        try:
            if self._member and not self._is_forked:
                if message := self._member.job.last_words():
                    os.write(2, f"[localneuron] {message}\n".encode(errors="replace"))
                self._member.job.leave(Phase.STOPPED)
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def after_fork(self, _: events.Forked) -> None:
        """The child keeps its parent's `Member`: freeing it would wait for threads that the child lacks."""
        if self._member and not self._is_forked:
            self._is_forked = True
            self._member.job.mesh.forget()
            if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)


_process = _Process()
member, leave, forget = _process.member, _process.leave, _process.forget


@cache
def install() -> None:
    joining.open_beacon()
    if not stacks.uses_native_torch():
        replicas.watch_lazy_optimizers()
    atexit.register(leave)
    current_events().subscribe(_process.after_fork, events.Forked)
