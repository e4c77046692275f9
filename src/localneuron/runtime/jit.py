"""The graphs that a lazy framework has cut in this process: each is compiled once, and stays loaded.

Callers take turns: nothing here locks.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from localneuron import events, settings
from localneuron.compiler.program import Program
from localneuron.errors import Source
from localneuron.graph import printer
from localneuron.runtime import cached, recompiles
from localneuron.runtime.buffers import DeviceBuffer, own_core
from localneuron.runtime.model import Model, Weights, rounding_seeds

# The device keeps every graph. For older ones the host keeps the booking alone, and goes back to the cache.
_MOST_READY = 256


@dataclass(eq=False)
class _Ready:
    """What it takes to run a graph. A trial run has no model."""

    program: Program
    model: Model | None = None
    positions: Mapping[Source, int] = field(default_factory=dict)
    weights: dict[bool, Weights] = field(default_factory=dict)  # By whether rounding is stochastic.
    signatures: list[Hashable] = field(default_factory=list)


@dataclass(eq=False)
class JitGraph:
    name: str
    fingerprint: str
    executions: int = 0


_by_fingerprint: dict[Hashable, JitGraph] = {}
_by_signature: dict[Hashable, JitGraph] = {}
_ready: OrderedDict[JitGraph, _Ready] = OrderedDict()  # The least recently used comes first.
_loaded: OrderedDict[JitGraph, object] = OrderedDict()  # Likewise. Each value keeps its model on the core.
_numbers = itertools.count(1)
# One sequence for all graphs, so that neither a reload nor another graph repeats a step's noise.
_seeds: dict[int, "itertools.count[int]"] = {}


def run(
    signature: Hashable, build: Callable[[], Program], inputs: Sequence[DeviceBuffer]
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
    return _execute(graph, _ready[graph], build, inputs)


def _recognise(program: Program, context: Hashable) -> JitGraph:
    started = time.perf_counter()
    fingerprint = printer.fingerprint(program.graph, program.aliases)
    graph = _by_fingerprint.get((fingerprint, context))
    if graph is not None:
        if graph not in _ready:
            _ready[graph] = _made_ready(program, fingerprint, "")
        events.emit(events.Reuse(graph.name))
        return graph
    reason = recompiles.explain(program)
    ready = _made_ready(program, fingerprint, reason)
    graph = JitGraph(f"SyncTensorsGraph.{next(_numbers)}", fingerprint)
    _by_fingerprint[fingerprint, context], _ready[graph] = graph, ready
    events.emit(events.Compile(graph.name, time.perf_counter() - started, reason))
    return graph


def _made_ready(program: Program, fingerprint: str, reason: str) -> _Ready:
    if settings.EXTRACT_GRAPHS_ONLY.get():
        cached.extract(program, fingerprint, reason)
        return _Ready(program)
    artifact, positions = cached.obtain(program, fingerprint, reason)
    return _Ready(program, Model(artifact), positions)


def _load(graph: JitGraph, model: Model) -> None:
    if not model.cores:
        _loaded.pop(graph, None)
        most = settings.NUM_RECENT_MODELS_TO_KEEP.get()
        while most and len(_loaded) >= most:
            oldest = _loaded.popitem(last=False)[0]
            if oldest in _ready and (unloaded := _ready[oldest].model):
                unloaded.unload()
        model.load(among=[own_core()])
        _loaded[graph] = model.placement
    _loaded.move_to_end(graph)


def _execute(
    graph: JitGraph, ready: _Ready, build: Callable[[], Program], inputs: Sequence[DeviceBuffer]
) -> list[DeviceBuffer]:
    program, model, predicted = ready.program, ready.model, 0.0
    if model:
        _load(graph, model)
    outputs = [
        DeviceBuffer(node.type) if index in program.aliases else DeviceBuffer.allocate(node.type)
        for index, node in enumerate(program.graph.outputs)
    ]
    weights = model and _weights(ready, model)
    graph.executions += 1
    started = time.perf_counter()
    if model and weights:
        seed = settings.RT_STOCHASTIC_ROUNDING_SEED.get()
        arrays = model.execute(
            [buffer.filled() for buffer in inputs],
            weights,
            seeds=_seeds.setdefault(seed, rounding_seeds(seed)),
            relocate=partial(_present_source, ready.positions, build),
        )
        for output, array in zip(outputs, arrays, strict=True):
            output.array = array
        predicted = model.artifact.compiled.schedule.seconds
    for index, position in program.aliases.items():
        outputs[index].inherit(inputs[position])
    seconds = time.perf_counter() - started
    events.emit(events.Execute(graph.name, len(program.graph.nodes), seconds, predicted))
    return outputs


def _weights(ready: _Ready, model: Model) -> Weights:
    stochastic = settings.rounds_stochastically()
    if stochastic not in ready.weights:
        ready.weights[stochastic] = Weights(model.artifact, {}, in_place=True)
    return ready.weights[stochastic]


def _present_source(
    positions: Mapping[Source, int], build: Callable[[], Program], compiled: Source | None
) -> Source | None:
    """An equal graph may have been compiled from other lines, or by another script."""
    return build().graph.nodes[positions[compiled]].source if compiled in positions else None
