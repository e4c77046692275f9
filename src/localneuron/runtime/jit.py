"""The graphs that a lazy framework has cut in this process: each is compiled once, and stays loaded.

Callers take turns: nothing here locks.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from localneuron import events, settings
from localneuron.compiler.cache.request import Request
from localneuron.compiler.program import Program
from localneuron.errors import Source
from localneuron.graph import printer
from localneuron.runtime import cached, dumps, journal, recompiles
from localneuron.runtime.artifact import Artifact
from localneuron.runtime.buffers import DeviceBuffer, own_core
from localneuron.runtime.host import xla
from localneuron.runtime.host.segments import Exchange
from localneuron.runtime.model import Model, Weights, rounding_seeds
from localneuron.runtime.snapshots import taking

# The device keeps every graph. For older ones the host keeps the booking alone, and goes back to the cache.
_MOST_READY = 256
_SEEDS_IN_ROUND = 2**32


@dataclass(eq=False)
class _Ready:
    """What it takes to run a graph. A trial run has no model."""

    program: Program
    model: Model | None = None
    obtained: cached.Obtained | None = None
    request: Request | None = None  # Made for the first snapshot.
    weights: dict[bool, Weights] = field(default_factory=dict)  # By whether rounding is stochastic.
    signatures: list[Hashable] = field(default_factory=list)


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
_seeds: dict[int, "itertools.count[int]"] = {}
_keeps_one = False


def keep_one_loaded(enabled: bool) -> None:
    global _keeps_one
    _keeps_one = enabled


def run(
    signature: Hashable,
    build: Callable[[], Program],
    inputs: Sequence[DeviceBuffer],
    exchange: Exchange | None = None,
) -> list[DeviceBuffer]:
    """Execute the program that `build` makes. Its aliased inputs are overwritten.

    Equal signatures must mean equal programs, so `build` is called only for a new one.
    """
    context = settings.compile_context()
    graph = _by_signature.get((signature, context))
    if graph is None:
        graph = _recognise(build(), context)
        _by_signature[signature, context] = graph
        _ready[graph].signatures.append((signature, context))
    else:
        events.emit(events.Reuse(graph.name))
    _ready.move_to_end(graph)
    while len(_ready) > _MOST_READY:
        for stale in _ready.popitem(last=False)[1].signatures:
            del _by_signature[stale]
    return _execute(graph, _ready[graph], build, inputs, exchange)


def _recognise(program: Program, context: Hashable) -> JitGraph:
    started = time.perf_counter()
    program = program.with_graph(journal.runnable(program.graph))
    fingerprint = printer.fingerprint(program.graph, program.aliases)
    graph = _by_fingerprint.get((fingerprint, context))
    if graph is not None:
        if graph not in _ready:
            _ready[graph] = _made_ready(graph, program, "")
        events.emit(events.Reuse(graph.name))
        return graph
    graph = JitGraph(next(_numbers), fingerprint)
    reason = recompiles.explain(program, graph.name)
    dumped = dumps.dump_graph(graph.name, fingerprint, program)
    ready = _made_ready(graph, program, reason)
    if dumped and ready.model:
        dumps.dump_neff(dumped, ready.model.artifact)
    _by_fingerprint[fingerprint, context], _ready[graph] = graph, ready
    events.emit(events.Compile(graph.name, time.perf_counter() - started, reason))
    return graph


def _made_ready(graph: JitGraph, program: Program, reason: str) -> _Ready:
    if settings.EXTRACT_GRAPHS_ONLY.get():
        cached.extract(program, graph.fingerprint)
        return _Ready(program)
    obtained = cached.obtain(program, graph.fingerprint, reason)
    events.observe(events.Built(graph.name, obtained.artifact, program, obtained.positions))
    return _Ready(program, Model(obtained.artifact), obtained)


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
) -> list[DeviceBuffer]:
    program, model, predicted = ready.program, ready.model, 0.0
    if model:
        _load(graph, model)
    outputs = [
        DeviceBuffer(node.type) if index in program.aliases else DeviceBuffer.allocate(node.type)
        for index, node in enumerate(program.graph.outputs)
    ]
    if path := settings.SAVE_TENSORS_FILE.get():
        dumps.append_execution(path, graph.name, graph.fingerprint, program)
    compute = _computation(graph, ready, build, inputs, exchange)
    started = time.perf_counter()
    if model and compute:
        arrays = compute()
        for output, array in zip(outputs, arrays, strict=True):
            output.array = array
        predicted = model.artifact.compiled.schedule.seconds
    for index, position in program.aliases.items():
        outputs[index].inherit(inputs[position])
    seconds = time.perf_counter() - started
    events.emit(events.Execute(graph.name, len(program.graph.nodes), seconds, predicted))
    return outputs


def _computation(
    graph: JitGraph,
    ready: _Ready,
    build: Callable[[], Program],
    inputs: Sequence[DeviceBuffer],
    exchange: Exchange | None,
) -> Callable[[], list[xla.Buffer]] | None:
    """The call that executes the graph, with all that it needs built. A trial run has none."""
    model, obtained = ready.model, ready.obtained
    if model is None or obtained is None:
        return None
    stochastic, seed = settings.rounds_stochastically(), None
    if stochastic not in ready.weights:
        with xla.building(obtained.shelf):
            ready.weights[stochastic] = prepare(model.artifact)
    if stochastic:
        chosen = settings.RT_STOCHASTIC_ROUNDING_SEED.get()
        seed = next(_seeds.setdefault(chosen, rounding_seeds(chosen)))
        if exchange:
            # The ranks' counts meet again here, whatever each has executed by itself.
            seed += _SEEDS_IN_ROUND - seed % _SEEDS_IN_ROUND
            _seeds[chosen] = itertools.count(seed + 1)
    arrays = [buffer.filled() for buffer in inputs]
    relocate = partial(_present_source, obtained.positions, build)
    execute = partial(model.execute, arrays, ready.weights[stochastic], iter([seed or 0]), relocate, exchange)
    if not taking.are_wanted():
        return execute

    def request() -> Request:
        ready.request = ready.request or Request.of(ready.program, graph.fingerprint, obtained.flags)
        return ready.request

    subject = taking.Subject(graph.name, graph.number, graph.snapshotted, request, model, seed)
    return partial(taking.around, execute, arrays, subject)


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
