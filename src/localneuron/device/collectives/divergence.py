"""Detect ranks that ran the same graph and now run different ones, because only some recompiled."""

from collections.abc import Callable, Mapping

from localneuron import differences, events
from localneuron.device.collectives.calls import named
from localneuron.device.collectives.job import Arrival

_SOME_RECOMPILE = differences.PossibleRefusal(
    "Ranks may run different graphs whose collectives agree, as a pipeline's stages do. But the runtime has "
    "been seen to fail when ranks that ran one graph part ways.",
    "public log",
    fix="Let every rank compute the same, and keep what one rank logs or saves out of the step's graph.",
)


class Divergence:
    def __init__(self, bus: events.EventBus, fingerprint_of: Callable[[str], str]) -> None:
        """`fingerprint_of` takes the name of a graph."""
        self._fingerprint_of = fingerprint_of
        self._graph, self._is_new = "", False
        self._shared: set[tuple[str, tuple[int, ...]]] = set()  # Graphs, with the ranks that all ran them.
        bus.subscribe(self._on_event, events.Compile, events.Reuse)

    def _on_event(self, event: events.Compile | events.Reuse) -> None:
        self._graph, self._is_new = event.name, isinstance(event, events.Compile)

    def own(self) -> dict[str, str | bool]:
        """Describe this rank's current graph for the other ranks."""
        return {"content": self._fingerprint_of(self._graph)[:16], "is_new": self._is_new}

    def check(self, arrivals: Mapping[int, Arrival]) -> None:
        ranks, graphs = tuple(arrivals), {arrival.content for arrival in arrivals.values()}
        new = [rank for rank, arrival in arrivals.items() if arrival.is_new]
        if len(graphs) == 1:
            self._shared.add((graphs.pop(), ranks))
        elif new and any((graph, ranks) in self._shared for graph in graphs):
            text = "MPMD execution is not supported"
            _SOME_RECOMPILE.warn(text, cause=f"only {named(new)} came to this collective with a new graph")
