"""Compile a jitted function through the cache, and run its NEFF on each of its cores."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from localneuron import events, settings
from localneuron.compiler.cache.request import Request
from localneuron.compiler.program import Program
from localneuron.device.cores import Core
from localneuron.device.ledger import Booking
from localneuron.device.model import Model, rounding_seeds
from localneuron.device.simulation import Simulation
from localneuron.errors import Source
from localneuron.frontends import cached
from localneuron.frontends.jax import memory, private, programs, rules
from localneuron.frontends.jax.computation import Computation, Execution
from localneuron.graph import hlo, ops, printer
from localneuron.graph.types import NUMPY_TYPES
from localneuron.host import xla
from localneuron.locks import fork_safe
from localneuron.observe import dumps, journal, snapshots
from localneuron.observe.recompiles import Recompiles
from localneuron.settings import frameworks
from localneuron.simulations import current_events, current_simulation

_compiling = fork_safe(threading.RLock())
_numbers = itertools.count(1)


class _RoundingSeeds:
    """The seeds for stochastic rounding. All graphs share one sequence, so none repeats another's noise."""

    def __init__(self, simulation: Simulation) -> None:
        self._sequences: dict[int, itertools.count[int]] = {}

    def next(self) -> int:
        chosen = settings.RT_STOCHASTIC_ROUNDING_SEED.get()
        return next(self._sequences.setdefault(chosen, rounding_seeds(chosen)))


def _is_model(program: Program) -> bool:
    """Whether a graph looks like a model's step and not a lone operator: it has two or more matmuls."""
    return sum(node.op in ops.MATRIX for node in program.graph.walk()) > 1


def compile_request(
    request: private.Request, cores: Sequence[Core], arrays: memory.ArrayLedger
) -> "Executable | None":
    """Compile what JAX asks for, or return None if it is to run on the CPU."""
    with _compiling:
        started = time.perf_counter()
        rules.check_types(request)
        lowered = programs.lower(request)
        if lowered.is_trivial and frameworks.TRIVIAL_ON_CPU.get():
            return None
        rules.note_ignored_options()
        rules.warn_of_random_numbers([request.name, *lowered.functions])
        program = lowered.program.with_graph(journal.runnable(rules.apply(lowered.program.graph)))
        name, fingerprint = request.name, printer.fingerprint(program.graph, program.aliases)
        # Outside jit each operator is a graph, and a line that meets many shapes is no mistake.
        reason = current_events().observer(Recompiles).explain(program, name) if _is_model(program) else ""
        dumped = dumps.dump_graph(name, fingerprint, program)
        neff = cached.neff_for(name, program, fingerprint, reason)
        if dumped and neff:
            dumps.dump_neff(dumped, neff.artifact)
        current_events().emit(events.Compile(name, time.perf_counter() - started, reason))
    used = [cores[device.id] for device in request.devices]
    rules.check_mesh(current_simulation().instance.type, used, program.graph)
    return Executable(request, lowered._replace(program=program), fingerprint, neff, used, arrays)


class Executable(private.Loaded):
    def __init__(
        self,
        request: private.Request,
        lowered: programs.Lowered,
        fingerprint: str,
        neff: cached.CachedNeff | None,
        cores: Sequence[Core],
        arrays: memory.ArrayLedger,
    ) -> None:
        """In a trial run `neff` is None, and every result is zero."""
        super().__init__(request, lowered.partitioned)
        self._name, self._lowered, self._neff = request.name, lowered, neff
        self._cores, self._arrays = cores, arrays
        self._models = [Model(neff.artifact) for _ in cores] if neff else []
        self._computations: dict[tuple[bool, tuple[bool, ...]], Computation] = {}
        self._has_run, self._is_step = False, _is_model(lowered.program)
        self._fingerprint, self._number, self._snapshotted = fingerprint, next(_numbers), itertools.count()

    def run(self, arrays: Sequence[Any], assemble: Sequence[Callable[[list[np.ndarray]], Any]]) -> list[Any]:
        program, ledger = self._lowered.program, self._arrays
        if self._has_run:
            current_events().emit(events.Reuse(self._name))
        self._has_run = True
        if self._is_step:
            current_events().emit(events.Step())
        for array, parameter in zip(arrays, program.parameters, strict=False):
            ledger.note(array, parameter.type.nbytes, self._cores)
        rooms: dict[int, list[Booking]] = {}
        started = time.perf_counter()
        try:
            for index, output in enumerate(program.graph.outputs):
                if index not in program.aliases:
                    rooms[index] = ledger.reserve(output.type.nbytes, self._cores)
            shards = self._execute([private.shards_of(array) for array in arrays])
        except BaseException:
            memory.release([booking for room in rooms.values() for booking in room])
            raise
        results = [make(own) for make, own in zip(assemble, shards, strict=True)]
        for index, result in enumerate(results):
            ledger.hold(result, rooms.get(index) or ledger.take(arrays[program.aliases[index]]))
        for position in self._lowered.donated:
            memory.release(ledger.take(arrays[position]))
            arrays[position].delete()
        predicted = self._neff.artifact.compiled.schedule.seconds if self._neff else 0.0
        seconds = time.perf_counter() - started
        current_events().emit(events.Execute(self._name, len(program.graph.nodes), seconds, predicted))
        return results

    def _execute(self, inputs: list[list[np.ndarray]]) -> list[list[np.ndarray]]:
        """Run the NEFF. Each input and each output is a list of shards, one for each core."""
        if self._neff is None:
            zeros = (np.zeros(x.shape, NUMPY_TYPES[x.dtype]) for x in self._lowered.program.graph.outputs)
            return [[array] * len(self._cores) for array in zeros]
        with _compiling:
            for model, core in zip(self._models, self._cores, strict=True):
                if not model.cores:
                    model.load(current_simulation(), among=[core])
            computation = self._computation(self._neff, inputs)
        first, *others = self._models
        for model in others:
            model.execute([], None)
        seed = current_simulation().cache(_RoundingSeeds).next() if computation.stochastic else None
        relocate = partial(self._current_source, self._neff)
        execution = Execution(computation, inputs)
        execute = partial(first.execute, execution.inputs, execution, iter([seed or 0]), relocate)
        if snapshots.are_enabled():
            request = partial(Request.of, self._lowered.program, self._fingerprint, self._neff.flags)
            subject = snapshots.PendingExecution(
                self._name, self._number, self._snapshotted, request, first, seed
            )
            snapshots.capture_around(execute, execution.inputs, subject)
        else:
            execute()
        for source in execution.stray_writes:
            rules.warn_of_stray_write(relocate(source))
        return execution.shards()

    def _computation(self, neff: cached.CachedNeff, inputs: list[list[np.ndarray]]) -> Computation:
        partitioned = self._lowered.partitioned
        shared = Computation.shared_inputs(partitioned.inputs, inputs) if partitioned else ()
        key = settings.rounds_stochastically(), shared
        if key not in self._computations:
            with xla.using_cache(neff.executables):
                executor = current_simulation().executor
                made = Computation(
                    executor, neff.artifact, len(self._cores), shared, self._lowered.takes_rank
                )
            self._computations[key] = made
        return self._computations[key]

    def _current_source(self, neff: cached.CachedNeff, compiled: Source | None) -> Source | None:
        """Map a line in a cached NEFF to this run's line. Another script may have compiled the graph."""
        position = neff.positions.get(compiled) if compiled else None
        return None if position is None else self._lowered.program.graph.nodes[position].source

    # What `jax.stages.Compiled` shows. The figures are one core's, and predicted.

    @property
    def _compiled(self) -> Program:
        return self._neff.artifact.compiled.program if self._neff else self._lowered.program

    def hlo_modules(self) -> list[Any]:
        return [private.hlo_module(hlo.write(self._compiled.graph))]

    def get_hlo_text(self) -> str:
        return self.hlo_modules()[0].to_string()

    def cost_analysis(self) -> dict[str, float] | None:
        if self._neff is None:
            return None
        schedule = self._neff.artifact.compiled.schedule
        return {"flops": float(schedule.flops), "predicted_seconds": schedule.seconds}

    def get_compiled_memory_stats(self) -> SimpleNamespace | None:
        if self._neff is None:
            return None
        plan, program = self._neff.artifact.compiled.memory, self._lowered.program
        return SimpleNamespace(
            argument_size_in_bytes=sum(x.type.nbytes for x in program.graph.inputs),
            output_size_in_bytes=sum(x.type.nbytes for x in program.graph.outputs),
            alias_size_in_bytes=sum(program.graph.outputs[i].type.nbytes for i in program.aliases),
            temp_size_in_bytes=plan.scratchpad,
            generated_code_size_in_bytes=plan.code,
        )
