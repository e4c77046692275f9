"""Prove from the ranks' states that a job is deadlocked, and explain why. No timeout is involved."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from localneuron import differences
from localneuron.device.collectives.calls import Call, named
from localneuron.errors import DeviceError

_CALLS_LISTED = 20
WAITING_TEXT = "Timeout waiting for RX"

differences.Matched(
    "Graphs with different numbers of collectives fail with `mismatching number of cc ops`.", "public log"
)
differences.Harmless(
    "A job that cannot go on fails with a report, where the device waits for ever.", "manual"
)


_FIND_OUT = "Find out why"


class HangError(DeviceError):
    verdict = "The job cannot go on, and the device might wait for ever."

    @property
    def follows_lost_rank(self) -> bool:
        return self.fix.startswith(_FIND_OUT)


class Phase(StrEnum):
    RUNNING = "running"
    WAITING = "waiting"
    EXITED = "exited"
    FAILED = "failed"
    STOPPED = "told to stop"
    DIED = "died without a word, as when killed"
    SILENT = "alive but not answering"


@dataclass
class Standing:
    """The state that a rank last reported."""

    phase: Phase = Phase.RUNNING
    call: Call | None = None  # That it waits in, or else the last that it came to.
    detail: str = ""
    ranks: Sequence[int] = ()  # Of that call.
    meetings: dict[str, int] = field(default_factory=dict)  # How many it has come to, by group.
    graph: Sequence[Call] = ()  # The collectives of its graph in that group.

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Standing":
        call = fields["call"] and Call(*fields["call"])
        graph = [Call(*each) for each in fields["graph"]]
        return cls(**{**fields, "phase": Phase(fields["phase"]), "call": call, "graph": graph})

    @property
    def has_ended(self) -> bool:
        return self.phase in (Phase.EXITED, Phase.FAILED, Phase.STOPPED, Phase.DIED)

    def __str__(self) -> str:
        if self.phase is Phase.WAITING:
            return f"waiting in {self.call}{self.detail}"
        last = f"last seen in {self.call}" if self.call else "before any collective"
        return f"{self.phase}{self.detail}, {last}"


class Verdict(NamedTuple):
    text: str
    cause: str
    fix: str

    def error(self) -> HangError:
        return HangError(self.text, cause=self.cause, fix=self.fix)


def is_deadlocked(rank: int, standings: Mapping[int, Standing]) -> bool:
    """Whether a rank waits, perhaps through others, for ranks that wait for each other.

    Old reports cannot mislead: the first of these to go on would need another to have gone on before it.
    """

    def awaited_by(one: Standing) -> list[int]:
        group = one.call.group if one.call else ""
        waiting = (other for other in one.ranks if standings[other].phase is Phase.WAITING)
        return [other for other in waiting if standings[other].meetings.get(group, 0) < one.meetings[group]]

    # Every waiting rank asks this at every message, so it looks only at those that hold it up.
    awaited: dict[int, list[int]] = {}
    unseen = {rank} if standings[rank].phase is Phase.WAITING else set()
    while unseen:
        each = unseen.pop()
        awaited[each] = awaited_by(standings[each])
        unseen.update(other for other in awaited[each] if other not in awaited)
    try:
        TopologicalSorter(awaited).prepare()
    except CycleError:
        return True
    return False


def table(standings: Mapping[int, Standing], with_graphs: bool = False) -> str:
    """Format a line for each state, with the ranks that are in it."""
    alike: dict[str, list[int]] = {}
    for rank, standing in sorted(standings.items()):
        graph = standing.graph if with_graphs and standing.phase is Phase.WAITING else ()
        lines = [f"\n           {number}. {call}" for number, call in enumerate(graph[:_CALLS_LISTED], 1)]
        lines += [f"\n           and {len(graph) - _CALLS_LISTED} more"] * (len(graph) > _CALLS_LISTED)
        alike.setdefault(f"{standing}{''.join(lines)}", []).append(rank)
    return "".join(f"\n         {named(ranks)}: {text}" for text, ranks in alike.items())


_SAME_EVERYWHERE = (
    "Every rank must run the same collectives in the same order. Take this call, and any print or save "
    "that runs one, out of conditions that differ by rank, and give all ranks as many batches."
)
_IN_PAIRS = (
    "Give each send a receive, in the same order. For an exchange, post both with dist.batch_isend_irecv, or "
    "let "
    "one rank send first and the other receive."
)


def of_absence(absent: Collection[int], call: Call, standings: Mapping[int, Standing]) -> Verdict:
    lost = [rank for rank in absent if standings[rank].phase in (Phase.FAILED, Phase.DIED, Phase.STOPPED)]
    fix = f"{_FIND_OUT} {named(lost)} ended; if it left no error, the host may be out of memory."
    cause = f"{named(absent)} never arrived at {call.what}{table(standings)}"
    return Verdict(
        WAITING_TEXT, cause, fix if lost else _IN_PAIRS if call.is_point_to_point else _SAME_EVERYWHERE
    )


def of_loss(lost: Collection[int], call: Call, standings: Mapping[int, Standing]) -> Verdict:
    cause = f"{named(lost)} left in the middle of {call.what}{table(standings)}"
    return Verdict(WAITING_TEXT, cause, f"{_FIND_OUT} {named(lost)} ended.")


def of_break(rank: int, call: Call | None, error: BaseException) -> Verdict:
    return Verdict(WAITING_TEXT, f"{type(error).__name__} made rank {rank} leave {call}", "Restart the job.")


def of_counts(expected: int, received: int, other: int, standings: Mapping[int, Standing]) -> Verdict:
    text = f"mismatching number of cc ops, expected {expected} received {received}"
    cause = (
        f"the graph of rank {other} holds another number of collectives{table(standings, with_graphs=True)}"
    )
    return Verdict(text, cause, _SAME_EVERYWHERE)


def of_order(call: Call, pair: Sequence[int], standings: Mapping[int, Standing]) -> Verdict:
    cause = (
        f"{call.what} at {call.line} cannot start: the device takes two ranks' sends and receives in order, "
        f"and {named(pair)} each wait for one that the other has posted later{table(standings)}"
    )
    return Verdict(WAITING_TEXT, cause, _IN_PAIRS)


def of_mismatch(standings: Mapping[int, Standing], detail: str = "") -> Verdict:
    cause = (detail or "the ranks meet in collectives that differ in kind, shape or type") + table(standings)
    fix = f"Pad the tensors to one shape. {_SAME_EVERYWHERE}"
    return Verdict("mismatched collectives between peers", cause, fix)
