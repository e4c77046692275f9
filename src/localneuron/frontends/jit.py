"""The in-memory cache of a lazy framework's graphs. Each is compiled once, and stays loaded.

This module is not thread-safe: its callers hold a lock.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from localneuron import events, settings
from localneuron.compiler.cache.entry import Request
from localneuron.compiler.program import Program
from localneuron.device import executions
from localneuron.device.artifact import Artifact
from localneuron.device.buffers import DeviceBuffer, awaited
from localneuron.device.executions import Tags
from localneuron.device.model import Computation, Model, Weights, rounding_seeds
from localneuron.device.simulation import Simulation
from localneuron.frontends import cached
from localneuron.frontends.products import Products
from localneuron.graph import printer
from localneuron.graph.ir import Graph
from localneuron.host import xla
from localneuron.host.checks import Check
from localneuron.host.interpreter import Library
from localneuron.host.program import IndexPrecheck
from localneuron.host.segments import Exchange
from localneuron.observe import dumps, journal, snapshots
from localneuron.observe.recompiles import Recompiles

# Every graph stays booked in device memory. The host keeps only this many ready, and fetches older ones
# from the compile cache again.
_MAX_READY = 256
_SEEDS_IN_ROUND = 2**32
_EXECUTIONS_BEFORE_OVERLAP = 2  # A graph that runs less often is not worth an `IndexPrecheck`.
_SHORTEST_OVERLAPPED_SECONDS = 2e-3  # For a shorter execution, changing threads costs more than it saves.


@dataclass(eq=False)
class _ReadyGraph:
    """A graph's compiled state on the host. In a trial run it has no model."""

    program: Program
    model: Model | None = None
    neff: cached.CachedNeff | None = None
    request: Request | None = None  # Made for the first snapshot.
    # By whether rounding is stochastic, and the library that interprets it.
    weights: dict[tuple[bool, Library | None], Weights] = field(default_factory=dict)
    signatures: list[Hashable] = field(default_factory=list)
    executions: int = 0
    host_seconds: float = 0.0  # Of the last one.
    index_precheck: IndexPrecheck | None = None
    roles: Mapping[int, str] | None = None  # Of its inputs, once an observer has wanted them.


@dataclass(eq=False)
class JitGraph:
    number: int
    fingerprint: str
    snapshotted: Iterator[int] = field(default_factory=itertools.count)

    @property
    def name(self) -> str:
        return f"SyncTensorsGraph.{self.number}"


_numbers = itertools.count(1)  # Observers know a graph by its name, across simulations.


class GraphInfo(NamedTuple):
    fingerprint: str
    program: Program
    artifact: Artifact | None  # A trial run has none.


def _runnable(program: Program) -> Program:
    return program.with_graph(journal.runnable(program.graph))


class GraphCache:
    """Compiles, loads and runs the graphs of one simulation."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation, self._events = simulation, simulation.events
        self.keeps_one_loaded = False
        self._by_fingerprint: dict[Hashable, JitGraph] = {}
        self._by_signature: dict[Hashable, JitGraph] = {}
        self._ready: OrderedDict[JitGraph, _ReadyGraph] = (
            OrderedDict()
        )  # The least recently used comes first.
        # In the same order. A value keeps its model loaded.
        self._loaded: OrderedDict[JitGraph, object] = OrderedDict()
        # One sequence for all graphs, so that neither a reload nor another graph repeats a step's noise.
        self._seeds: dict[tuple[int, bool], itertools.count[int]] = {}

    def find(self, name: str) -> GraphInfo | None:
        """Look up a recent graph by the name that an event gives it."""
        for graph, ready in reversed(self._ready.items()):
            if graph.name == name:
                return GraphInfo(
                    graph.fingerprint, ready.program, ready.model.artifact if ready.model else None
                )
        return None

    def graph_count(self) -> int:
        return len(self._by_fingerprint)

    def run(
        self,
        signature: Hashable,
        build: Callable[[], Program],
        inputs: Sequence[DeviceBuffer],
        exchange: Exchange | None = None,
        may_overlap: bool = False,
        tags: Callable[[], Tags] = lambda: Tags({}, {}),
        library_for: Callable[[Graph], Library | None] = lambda _: None,
    ) -> list[DeviceBuffer]:
        """Execute the program that `build` makes. Its aliased inputs are overwritten.

        Equal signatures must mean equal programs, so `build` is called only for a new one. With
        `may_overlap`, the execution may go on after the return, until a result is read. `tags` says what
        the tensors are, if an observer asks. `library_for` chooses the tier: it gives the library that
        interprets a graph, or None for built code.
        """
        self.simulation.background.wait()
        context = settings.compile_context()
        graph = self._by_signature.get((signature, context))
        if graph is None:
            graph = self._find_or_compile(build(), context, tags)
            self._by_signature[signature, context] = graph
            self._ready[graph].signatures.append((signature, context))
        else:
            self._events.emit(events.Reuse(graph.name))
        self._ready.move_to_end(graph)
        while len(self._ready) > _MAX_READY:
            for stale in self._ready.popitem(last=False)[1].signatures:
                del self._by_signature[stale]
        ready = self._ready[graph]
        library = library_for(ready.program.graph)
        # A snapshot is replayed on built code, and must give the same bits there.
        library = None if library and snapshots.are_enabled() else library
        execute = partial(self._execute, graph, ready, build, inputs, exchange, may_overlap, library)
        if not self._events.journal:
            return execute()
        ready.roles = tags().roles if ready.roles is None else ready.roles
        token = executions.recording.set(executions.Recording(lambda: _runnable(build()), tags, ready.roles))
        try:
            return execute()
        finally:
            executions.recording.reset(token)

    def _find_or_compile(self, program: Program, context: Hashable, tags: Callable[[], Tags]) -> JitGraph:
        started = time.perf_counter()
        program = _runnable(program)
        fingerprint = printer.fingerprint(program.graph, program.aliases)
        graph = self._by_fingerprint.get((fingerprint, context))
        if graph is not None:
            if graph not in self._ready:
                self._ready[graph] = self._prepare(graph, program, "", tags)
            self._events.emit(events.Reuse(graph.name))
            return graph
        graph = JitGraph(next(_numbers), fingerprint)
        reason = self._events.observer(Recompiles).explain(program, graph.name)
        dumped = dumps.dump_graph(graph.name, fingerprint, program)
        ready = self._prepare(graph, program, reason, tags)
        if dumped and ready.model:
            dumps.dump_neff(dumped, ready.model.artifact)
        self._by_fingerprint[fingerprint, context], self._ready[graph] = graph, ready
        self._events.emit(events.Compile(graph.name, time.perf_counter() - started, reason))
        return graph

    def _prepare(
        self, graph: JitGraph, program: Program, reason: str, tags: Callable[[], Tags]
    ) -> _ReadyGraph:
        roles = tags().roles if self._events.journal else None
        neff = cached.neff_for(graph.name, program, graph.fingerprint, reason, roles)
        return _ReadyGraph(program, Model(neff.artifact) if neff else None, neff, roles=roles)

    def _load(self, graph: JitGraph, model: Model) -> None:
        if not model.cores:
            self._loaded.pop(graph, None)
            most = 1 if self.keeps_one_loaded else settings.NUM_RECENT_MODELS_TO_KEEP.get()
            while most and len(self._loaded) >= most:
                oldest = self._loaded.popitem(last=False)[0]
                if oldest in self._ready and (unloaded := self._ready[oldest].model):
                    unloaded.unload()
            model.load(self.simulation, among=[self.simulation.worker_core()])
            self._loaded[graph] = model.placement
        self._loaded.move_to_end(graph)

    def _execute(
        self,
        graph: JitGraph,
        ready: _ReadyGraph,
        build: Callable[[], Program],
        inputs: Sequence[DeviceBuffer],
        exchange: Exchange | None,
        may_overlap: bool,
        library: Library | None,
    ) -> list[DeviceBuffer]:
        program = ready.program
        if ready.model:
            self._load(graph, ready.model)
        outputs = [
            DeviceBuffer(node.type)
            if index in program.aliases
            else DeviceBuffer.allocate(self.simulation.worker_core(), node.type)
            for index, node in enumerate(program.graph.outputs)
        ]
        if path := settings.SAVE_TENSORS_FILE.get():
            dumps.append_execution(path, graph.name, graph.fingerprint, program)
        if ready.model and ready.neff:
            execution = _Execution(self, graph, ready, ready.model, ready.neff, inputs, exchange, library)
            if may_overlap and execution.can_overlap():
                background = self.simulation.background
                background.start(execution.in_background, awaited(background, outputs))
            else:
                for output, array in zip(outputs, execution.in_foreground(build), strict=True):
                    output.array = array
        else:  # A trial run.
            self._events.emit(events.Execute(graph.name, len(program.graph.nodes), 0.0, 0.0))
        for index, position in program.aliases.items():
            outputs[index].inherit(inputs[position])
        return outputs

    def next_seed(self, is_collective: bool, updates_in_place: bool) -> int:
        """The next seed for stochastic rounding.

        Graphs that update in place have a sequence of their own. So reading a value on one rank does not
        change how that rank rounds its weights.
        """
        chosen = settings.RT_STOCHASTIC_ROUNDING_SEED.get()
        if (chosen, True) not in self._seeds:
            self._start_round(chosen, next(rounding_seeds(chosen)))
        seed = next(self._seeds[chosen, updates_in_place])
        if is_collective:
            # Bring the ranks' sequences back in step, whatever each has executed by itself.
            seed += _SEEDS_IN_ROUND - seed % _SEEDS_IN_ROUND
            self._start_round(chosen, seed + 1)
        return seed

    def _start_round(self, chosen: int, first: int) -> None:
        self._seeds[chosen, False] = itertools.count(first)
        self._seeds[chosen, True] = itertools.count(first + _SEEDS_IN_ROUND // 2)


class _Execution:
    """One execution of a graph.

    It holds no `DeviceBuffer`, so device memory is freed at the same points however long it takes.
    """

    def __init__(
        self,
        cache: GraphCache,
        graph: JitGraph,
        ready: _ReadyGraph,
        model: Model,
        neff: cached.CachedNeff,
        inputs: Sequence[DeviceBuffer],
        exchange: Exchange | None,
        library: Library | None,
    ) -> None:
        self._graph, self._ready, self._model, self._neff = graph, ready, model, neff
        self._simulation, self._library = cache.simulation, library
        stochastic = settings.rounds_stochastically()
        self._arrays, self._exchange = [buffer.filled() for buffer in inputs], exchange
        with xla.using_cache(neff.executables):
            self._weights = self._computation(stochastic)
        self._seed = (
            cache.next_seed(exchange is not None, bool(ready.program.aliases)) if stochastic else None
        )

    def _computation(self, stochastic: bool) -> Computation:
        simulation, artifact, library = self._simulation, self._model.artifact, self._library
        # The device rounds anew in each graph, and a snapshot is replayed by itself.
        is_plain = not stochastic and not snapshots.are_enabled()
        if is_plain and (reusing := simulation.cache(Products).computation(artifact, self._arrays, library)):
            return reusing
        if (stochastic, library) not in (weights := self._ready.weights):
            weights[stochastic, library] = Weights(simulation.executor, artifact, {}, True, library)
        return weights[stochastic, library]

    def can_overlap(self) -> bool:
        """Whether this may run in the background: only if it cannot fail and no observer could tell."""
        ready = self._ready
        if ready.executions < _EXECUTIONS_BEFORE_OVERLAP or ready.host_seconds < _SHORTEST_OVERLAPPED_SECONDS:
            return False
        bus = self._simulation.events
        if (
            bus.journal
            or bus.has_listeners(events.Finished)
            or self._simulation.faults.are_armed()
            or snapshots.are_enabled()
            or (self._library and self._library.changes_settings())
        ):
            return False
        if ready.index_precheck is None:
            with xla.using_cache(self._neff.executables):
                ready.index_precheck = IndexPrecheck(
                    self._model.artifact.compiled.program.graph, self._library
                )
        return ready.index_precheck.is_safe(self._arrays)

    def in_background(self, announce: Callable[[], None]) -> list[xla.Buffer]:
        return self._execute(_NotifyingWeights(self._weights, announce), lambda: self._ready.program)

    def in_foreground(self, build: Callable[[], Program]) -> list[xla.Buffer]:
        execute, graph = partial(self._execute, self._weights, build), self._graph
        if not snapshots.are_enabled():
            return execute()
        subject = snapshots.PendingExecution(
            graph.name, graph.number, graph.snapshotted, self._request, self._model, self._seed
        )
        return snapshots.capture_around(execute, self._arrays, subject)

    def _request(self) -> Request:
        ready = self._ready
        ready.request = ready.request or Request.of(ready.program, self._graph.fingerprint, self._neff.flags)
        return ready.request

    def _execute(self, computation: Computation, build: Callable[[], Program]) -> list[xla.Buffer]:
        ready, relocate = (
            self._ready,
            partial(self._neff.current_source, lambda: journal.runnable(build().graph)),
        )
        started, seeds = time.perf_counter(), iter([self._seed or 0])
        results = self._model.execute(self._arrays, computation, seeds, relocate, self._exchange)
        ready.executions, ready.host_seconds = ready.executions + 1, time.perf_counter() - started
        predicted = self._model.artifact.compiled.schedule.seconds
        self._simulation.events.emit(
            events.Execute(self._graph.name, len(ready.program.graph.nodes), ready.host_seconds, predicted)
        )
        return results


class _NotifyingWeights:
    """Calls `announce` once the runtime has accepted the execution and only the computing is left."""

    def __init__(self, weights: Computation, announce: Callable[[], None]) -> None:
        self.separated, self.stochastic = weights.separated, weights.stochastic
        self._weights, self._announce = weights, announce

    def run(
        self, arguments: list[xla.Buffer], exchange: Exchange | None
    ) -> tuple[list[xla.Buffer], Sequence[Check]]:
        self._announce()
        return self._weights.run(arguments, exchange)
