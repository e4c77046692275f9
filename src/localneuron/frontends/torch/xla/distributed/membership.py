"""This process as a rank: it joins its job at first need, and says why it leaves."""

import atexit
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import FrameType

from localneuron.device.collectives import exchange, rules
from localneuron.device.collectives.calls import line_of
from localneuron.device.collectives.divergence import Divergence
from localneuron.device.collectives.hangs import Phase
from localneuron.device.collectives.job import Job
from localneuron.errors import HostError, user_source
from localneuron.frontends.jit import GraphCache
from localneuron.frontends.torch.lazy import collectives as recorded
from localneuron.frontends.torch.xla.distributed import joining
from localneuron.frontends.torch.xla.distributed.gloo import GlooChannel
from localneuron.graph.ir import Node
from localneuron.settings import RANK
from localneuron.simulations import current_events, current_simulation

_LONGEST_REASON = 200


def _fingerprint_of(graph: str) -> str:
    found = current_simulation().cache(GraphCache).find(graph)
    return found.fingerprint if found else ""


class Member:
    def __init__(self) -> None:
        joined = joining.join()
        self.store, self._cards, self.is_proven = joined.store, joined.cards, joined.is_proven
        self.job = Job(RANK.get(), len(joined.cards), joined.mesh)
        self._channels: dict[tuple[int, ...], GlooChannel] = {}
        self._is_legal, self._divergence = False, Divergence(current_events(), _fingerprint_of)

    def check_rules(self) -> None:
        """Workers that never exchange anything may be any number."""
        if not self._is_legal:
            here = self._cards[self.job.rank].instance
            rules.check(
                current_simulation().instance,
                [card.core for card in self._cards if card.instance == here],
                self.job.size,
            )
            self._is_legal = True

    def _channel(self, ranks: tuple[int, ...]) -> GlooChannel:
        if ranks not in self._channels:
            self._channels[ranks] = GlooChannel(self.job, self._cards[self.job.rank].host, ranks)
        return self._channels[ranks]

    def exchange_for(self, collectives: Sequence[Node]) -> exchange.GraphExchange:
        return exchange.GraphExchange(
            self.job, self._channel, collectives, self._divergence, current_events()
        )

    def gather(self, tag: str, payload: bytes, ranks: tuple[int, ...]) -> list[bytes]:
        """A rendezvous of `ranks`, which ascend. Gives their payloads."""
        self.check_rules()
        return exchange.gather(self.job, self._channel, tag, payload, ranks)

    def leave(self, error: BaseException | None) -> None:
        if error is None:
            self.job.leave(Phase.EXITED)
        else:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            reason = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(": ")[:_LONGEST_REASON]
            where = f" at {line_of(user_source(frames[-1]))}" if frames else ""
            self.job.leave(Phase.FAILED, f"{where} with {reason}")
        self._channels.clear()  # gloo's threads must not outlive the interpreter.


_member: Member | None = None
_is_forked = False
_lock = threading.Lock()


def member() -> Member:
    global _member
    with _lock:
        if _is_forked:
            raise HostError(
                "A forked process cannot take part in its parent's job",
                cause="each rank is one process",
                fix="Keep collectives out of DataLoader workers and other children.",
            )
        if _member is None:
            _member = Member()
            recorded.serve_with(_member.exchange_for)
            sys.excepthook = partial(_on_error, sys.excepthook)
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                signal.signal(signal.SIGTERM, _on_stop)
        return _member


def _on_error(report: Callable[..., object], kind: type, error: BaseException, trace: object) -> None:
    """Sooner than the exit, which some thread may hold up for ever."""
    report(kind, error, trace)
    if not hasattr(sys, "ps1"):
        leave(error)


def _on_stop(number: int, frame: FrameType | None) -> None:
    """A launcher stops the others as soon as one rank dies, before they would meet it and say so."""
    try:
        if _member is not None:
            if words := _member.job.last_words():
                os.write(2, f"[localneuron] {words}\n".encode(errors="replace"))
            _member.job.leave(Phase.STOPPED)
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def leave(error: BaseException | None = None) -> None:
    if _member is not None:
        _member.leave(error or getattr(sys, "last_value", None))


def _after_fork() -> None:
    global _member, _is_forked, _lock, _abandoned
    _lock = threading.Lock()
    if _member is not None:
        _member.job.mesh.forget()
        if signal.getsignal(signal.SIGTERM) is _on_stop:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # Freeing it would wait for threads that the child does not have.
        _abandoned, _member, _is_forked = _member, None, True


_abandoned: Member | None = None


@cache
def install() -> None:
    joining.announce()
    atexit.register(leave)
    os.register_at_fork(after_in_child=_after_fork)
