"""Journal the graph breaks of `torch.compile`. An entry has one count, so each amount is an entry."""

from functools import partial

from localneuron import events
from localneuron.observe import stack
from localneuron.observe.journal.entries import Entry, JournalWriter

CALLS, NANOSECONDS, OPERATORS = "graph break", "graph break time", "graph break operators"


def note(journal: JournalWriter, callers: stack.Callers, event: events.GraphBreak) -> None:
    def describe(kind: str) -> Entry:
        return {"kind": kind, "driver": stack.driver(), **dict(zip(event._fields[:4], event, strict=False))}

    key = event.source, event.effect, callers.of(event.source)
    amounts = {CALLS: event.calls, NANOSECONDS: round(event.seconds * 1e9), OPERATORS: event.operators}
    for kind, amount in amounts.items():
        journal.add((kind, key), partial(describe, kind), amount)
