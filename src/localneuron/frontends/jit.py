"""The graphs that a lazy framework has cut in this process: each is compiled once, and stays loaded.

Callers take turns: nothing here locks.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from localneuron import events, settings
from localneuron.compiler.cache.request import Request
from localneuron.compiler.program import Program
from localneuron.device import executions, faults, overlap
from localneuron.device.artifact import Artifact
from localneuron.device.buffers import DeviceBuffer, awaited, own_core
from localneuron.device.executions import Tags
from localneuron.device.model import Computation, Model, Weights, rounding_seeds
from localneuron.errors import Source
from localneuron.frontends import cached
from localneuron.graph import printer
from localneuron.host import xla
from localneuron.host.checks import Check
from localneuron.host.index_check import Foresight
from localneuron.host.segments import Exchange
from localneuron.observe import dumps, journal, recompiles
from localneuron.observe.profiles import capture
from localneuron.observe.snapshots import taking

# The device keeps every graph. For older ones the host keeps the booking alone, and goes back to the cache.
_MOST_READY = 256
_SEEDS_IN_ROUND = 2**32
_EXECUTIONS_BEFORE_OVERLAP = 2  # A graph that is rarer would not repay the building of its `Foresight`.
_SHORTEST_OVERLAPPED_SECONDS = 2e-3  # Changing threads would cost a shorter one more than it saves.


@dataclass(eq=False)
class _Ready:
    """What it takes to run a graph. A trial run has no model."""

    program: Program
    model: Model | None = None
    obtained: cached.Obtained | None = None
    request: Request | None = None  # Made for the first snapshot.
    weights: dict[bool, Weights] = field(default_factory=dict)  # By whether rounding is stochastic.
    signatures: list[Hashable] = field(default_factory=list)
    executions: int = 0
    host_seconds: float = 0.0  # Of the last one.
    foresight: Foresight | None = None
    roles: Mapping[int, str] | None = None  # Of its inputs, once an observer has wanted them.


@dataclass(eq=False)
class JitGraph:
    number: int
    fingerprint: str
    snapshotted: Iterator[int] = field(default_factory=itertools.count)

    @property
    def name(self) -> str:
        return f"SyncTensorsGraph.{self.number}"


_by_fingerprint: dict[Hashable, JitGraph] = {}
_by_signature: dict[Hashable, JitGraph] = {}
_ready: OrderedDict[JitGraph, _Ready] = OrderedDict()  # The least recently used comes first.
_loaded: OrderedDict[JitGraph, object] = OrderedDict()  # Likewise. Each value keeps its model on the core.
_numbers = itertools.count(1)
# One sequence for all graphs, so that neither a reload nor another graph repeats a step's noise.
_seeds: dict[tuple[int, bool], "itertools.count[int]"] = {}
_keeps_one = False


def keep_one_loaded(enabled: bool) -> None:
    global _keeps_one
    _keeps_one = enabled


class Found(NamedTuple):
    fingerprint: str
    program: Program
    artifact: Artifact | None  # A trial run has none.


def find(name: str) -> Found | None:
    """The graph that an event of this moment names."""
    for graph, ready in reversed(_ready.items()):
        if graph.name == name:
            return Found(graph.fingerprint, ready.program, ready.model.artifact if ready.model else None)
    return None


def graph_count() -> int:
    return len(_by_fingerprint)


def run(
    signature: Hashable,
    build: Callable[[], Program],
    inputs: Sequence[DeviceBuffer],
    exchange: Exchange | None = None,
    may_overlap: bool = False,
    tags: Callable[[], Tags] = lambda: Tags({}, {}),
) -> list[DeviceBuffer]:
    """Execute the program that `build` makes. Its aliased inputs are overwritten.

    Equal signatures must mean equal programs, so `build` is called only for a new one. With `may_overlap`,
    the execution may go on after the return, until a result is read. `tags` says what the tensors are, if
    an observer asks.
    """
    overlap.wait()
    context = settings.compile_context()
    graph = _by_signature.get((signature, context))
    if graph is None:
        graph = _recognise(build(), context, tags)
        _by_signature[signature, context] = graph
        _ready[graph].signatures.append((signature, context))
    else:
        events.emit(events.Reuse(graph.name))
    _ready.move_to_end(graph)
    while len(_ready) > _MOST_READY:
        for stale in _ready.popitem(last=False)[1].signatures:
            del _by_signature[stale]
    ready = _ready[graph]
    if not events.observer:
        return _execute(graph, ready, build, inputs, exchange, may_overlap)
    ready.roles = tags().roles if ready.roles is None else ready.roles
    token = executions.recording.set(executions.Recording(lambda: _runnable(build()), tags, ready.roles))
    try:
        return _execute(graph, ready, build, inputs, exchange, may_overlap)
    finally:
        executions.recording.reset(token)


def _runnable(program: Program) -> Program:
    return program.with_graph(journal.runnable(program.graph))


def _recognise(program: Program, context: Hashable, tags: Callable[[], Tags]) -> JitGraph:
    started = time.perf_counter()
    program = _runnable(program)
    fingerprint = printer.fingerprint(program.graph, program.aliases)
    graph = _by_fingerprint.get((fingerprint, context))
    if graph is not None:
        if graph not in _ready:
            _ready[graph] = _made_ready(graph, program, "", tags)
        events.emit(events.Reuse(graph.name))
        return graph
    graph = JitGraph(next(_numbers), fingerprint)
    reason = recompiles.explain(program, graph.name)
    dumped = dumps.dump_graph(graph.name, fingerprint, program)
    ready = _made_ready(graph, program, reason, tags)
    if dumped and ready.model:
        dumps.dump_neff(dumped, ready.model.artifact)
    _by_fingerprint[fingerprint, context], _ready[graph] = graph, ready
    events.emit(events.Compile(graph.name, time.perf_counter() - started, reason))
    return graph


def _made_ready(graph: JitGraph, program: Program, reason: str, tags: Callable[[], Tags]) -> _Ready:
    if settings.EXTRACT_GRAPHS_ONLY.get():
        cached.extract(program, graph.fingerprint)
        return _Ready(program)
    obtained = cached.obtain(program, graph.fingerprint, reason)
    roles = tags().roles if events.observer else None
    events.observe(events.Built(graph.name, obtained.artifact, program, obtained.positions, roles=roles))
    return _Ready(program, Model(obtained.artifact), obtained, roles=roles)


def _load(graph: JitGraph, model: Model) -> None:
    if not model.cores:
        _loaded.pop(graph, None)
        most = 1 if _keeps_one else settings.NUM_RECENT_MODELS_TO_KEEP.get()
        while most and len(_loaded) >= most:
            oldest = _loaded.popitem(last=False)[0]
            if oldest in _ready and (unloaded := _ready[oldest].model):
                unloaded.unload()
        model.load(among=[own_core()])
        _loaded[graph] = model.placement
    _loaded.move_to_end(graph)


def _execute(
    graph: JitGraph,
    ready: _Ready,
    build: Callable[[], Program],
    inputs: Sequence[DeviceBuffer],
    exchange: Exchange | None,
    may_overlap: bool,
) -> list[DeviceBuffer]:
    program = ready.program
    if ready.model:
        _load(graph, ready.model)
    outputs = [
        DeviceBuffer(node.type) if index in program.aliases else DeviceBuffer.allocate(node.type)
        for index, node in enumerate(program.graph.outputs)
    ]
    if path := settings.SAVE_TENSORS_FILE.get():
        dumps.append_execution(path, graph.name, graph.fingerprint, program)
    if ready.model and ready.obtained:
        execution = _Execution(graph, ready, ready.model, ready.obtained, inputs, exchange)
        if may_overlap and execution.can_overlap():
            overlap.start(execution.in_background, awaited(outputs))
        else:
            for output, array in zip(outputs, execution.at_once(build), strict=True):
                output.array = array
    else:  # A trial run.
        events.emit(events.Execute(graph.name, len(program.graph.nodes), 0.0, 0.0))
    for index, position in program.aliases.items():
        outputs[index].inherit(inputs[position])
    return outputs


class _Execution:
    """It holds no `DeviceBuffer`, so device memory is freed at the same points, however long it takes."""

    def __init__(
        self,
        graph: JitGraph,
        ready: _Ready,
        model: Model,
        obtained: cached.Obtained,
        inputs: Sequence[DeviceBuffer],
        exchange: Exchange | None,
    ) -> None:
        self._graph, self._ready, self._model, self._obtained = graph, ready, model, obtained
        stochastic = settings.rounds_stochastically()
        if stochastic not in ready.weights:
            with xla.building(obtained.shelf):
                ready.weights[stochastic] = prepare(model.artifact)
        self._weights, self._exchange = ready.weights[stochastic], exchange
        self._seed = _next_seed(exchange is not None, bool(ready.program.aliases)) if stochastic else None
        self._arrays = [buffer.filled() for buffer in inputs]

    def can_overlap(self) -> bool:
        """Only where no error and no observer could tell."""
        ready = self._ready
        if ready.executions < _EXECUTIONS_BEFORE_OVERLAP or ready.host_seconds < _SHORTEST_OVERLAPPED_SECONDS:
            return False
        if events.observer or capture.session or faults.are_armed() or taking.are_wanted():
            return False
        if ready.foresight is None:
            with xla.building(self._obtained.shelf):
                ready.foresight = Foresight(self._model.artifact.compiled.program.graph)
        return ready.foresight.is_safe(self._arrays)

    def in_background(self, announce: Callable[[], None]) -> list[xla.Buffer]:
        return self._execute(_Announced(self._weights, announce), lambda: self._ready.program)

    def at_once(self, build: Callable[[], Program]) -> list[xla.Buffer]:
        execute, graph = partial(self._execute, self._weights, build), self._graph
        if not taking.are_wanted():
            return execute()
        subject = taking.Subject(
            graph.name, graph.number, graph.snapshotted, self._request, self._model, self._seed
        )
        return taking.around(execute, self._arrays, subject)

    def _request(self) -> Request:
        ready = self._ready
        ready.request = ready.request or Request.of(
            ready.program, self._graph.fingerprint, self._obtained.flags
        )
        return ready.request

    def _execute(self, computation: Computation, build: Callable[[], Program]) -> list[xla.Buffer]:
        ready, relocate = self._ready, partial(_present_source, self._obtained.positions, build)
        started, seeds = time.perf_counter(), iter([self._seed or 0])
        results = self._model.execute(self._arrays, computation, seeds, relocate, self._exchange)
        ready.executions, ready.host_seconds = ready.executions + 1, time.perf_counter() - started
        predicted = self._model.artifact.compiled.schedule.seconds
        events.emit(
            events.Execute(self._graph.name, len(ready.program.graph.nodes), ready.host_seconds, predicted)
        )
        return results


class _Announced:
    """Says when the runtime has accepted the execution, and only the computing is left."""

    def __init__(self, weights: Weights, announce: Callable[[], None]) -> None:
        self.separated, self.stochastic = weights.separated, weights.stochastic
        self._weights, self._announce = weights, announce

    def run(
        self, arguments: list[xla.Buffer], exchange: Exchange | None
    ) -> tuple[list[xla.Buffer], Sequence[Check]]:
        self._announce()
        return self._weights.run(arguments, exchange)


def _next_seed(is_collective: bool, updates_in_place: bool) -> int:
    """Graphs that update in place count apart, so a value that one rank reads changes no weight."""
    chosen = settings.RT_STOCHASTIC_ROUNDING_SEED.get()
    if (chosen, True) not in _seeds:
        _start_round(chosen, next(rounding_seeds(chosen)))
    seed = next(_seeds[chosen, updates_in_place])
    if is_collective:
        # The ranks' counts meet again here, whatever each has executed by itself.
        seed += _SEEDS_IN_ROUND - seed % _SEEDS_IN_ROUND
        _start_round(chosen, seed + 1)
    return seed


def _start_round(chosen: int, first: int) -> None:
    _seeds[chosen, False] = itertools.count(first)
    _seeds[chosen, True] = itertools.count(first + _SEEDS_IN_ROUND // 2)


def prepare(artifact: Artifact) -> Weights:
    """Build what the host needs to execute a just-in-time graph, under the settings of the moment."""
    return Weights(artifact, {}, in_place=True)


def _present_source(
    positions: Mapping[Source, int], build: Callable[[], Program], compiled: Source | None
) -> Source | None:
    """An equal graph may have been compiled from other lines, or by another script."""
    if not compiled or compiled not in positions:
        return None
    return journal.runnable(build().graph).nodes[positions[compiled]].source
