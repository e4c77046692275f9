"""Compile a jitted function through the cache, run its NEFF on its cores, and book its arrays there."""

import itertools
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from localneuron import differences, events, settings
from localneuron.compiler.cache.entry import Request
from localneuron.compiler.program import Program
from localneuron.device import ledger
from localneuron.device.artifact import Artifact
from localneuron.device.cores import Core
from localneuron.device.executions import Merged
from localneuron.device.ledger import Booking, Category
from localneuron.device.model import Model, rounding_seeds
from localneuron.device.simulation import Simulation
from localneuron.errors import Source
from localneuron.frontends import cached
from localneuron.frontends.jax import private, processes, programs, rules
from localneuron.frontends.jax.programs import RANK
from localneuron.graph import hlo, ops, printer
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import simplify
from localneuron.graph.types import NUMPY_TYPES
from localneuron.host import checks, xla
from localneuron.host.checks import Check
from localneuron.host.executors import Executor
from localneuron.host.merge import merge
from localneuron.host.program import HostProgram, Weight
from localneuron.locks import fork_safe
from localneuron.observe import dumps, journal, snapshots
from localneuron.observe.recompiles import Recompiles
from localneuron.settings import frameworks
from localneuron.simulations import current_events, current_simulation
from localneuron.status import NrtError

differences.Matched(
    "An array takes device memory from when it is put on a core or computed, until it is dropped."
)


class ArrayLedger:
    """Accounts for JAX's arrays in device memory, from when they are copied there or computed."""

    def __init__(self) -> None:
        self._booked: dict[int, tuple[weakref.ref, list[Booking]]] = {}  # By the array's id.

    def reserve(self, nbytes: int, cores: Sequence[Core]) -> list[Booking]:
        """Book `nbytes` on each of `cores`, for one shard of an array."""
        try:
            return self._book(nbytes, cores)
        except NrtError:
            if not self._forget_deleted():
                raise
        return self._book(nbytes, cores)

    def _book(self, nbytes: int, cores: Sequence[Core]) -> list[Booking]:
        bookings: list[Booking] = []
        try:
            for core in cores:
                bookings.append(ledger.book(core, "Device tensors", {Category.TENSORS: nbytes}))
        except BaseException:
            release(bookings)
            raise
        return bookings

    def _forget_deleted(self) -> bool:
        """Free the arrays on which `Array.delete` was called, which JAX has no callback for."""
        alive = ((key, reference()) for key, (reference, _) in list(self._booked.items()))
        deleted = [key for key, array in alive if array is not None and array.is_deleted()]
        for key in deleted:
            self._forget(key)
        return bool(deleted)

    def _forget(self, key: int) -> None:
        release(self._booked.pop(key, (None, []))[1])

    def hold(self, array: Any, bookings: list[Booking]) -> None:
        """Keep `bookings` for as long as `array` lives."""
        key = id(array)
        self._booked[key] = weakref.ref(array, lambda _: self._forget(key)), bookings

    def note(self, array: Any, nbytes: int, cores: Sequence[Core]) -> None:
        if id(array) not in self._booked:
            self.hold(array, self.reserve(nbytes, cores))

    def take(self, array: Any) -> list[Booking]:
        """Take over the bookings of an array that has been donated."""
        return self._booked.pop(id(array), (None, []))[1]

    def statistics(self, core: Core) -> dict[str, int]:
        self._forget_deleted()
        bookings = (booking for _, own in list(self._booked.values()) for booking in own)
        used = sum(sum(booking.sizes.values()) for booking in bookings if booking.core is core)
        return {"bytes_in_use": used, "bytes_limit": current_simulation().instance.chip.bank_bytes}


def release(bookings: Sequence[Booking]) -> None:
    for booking in bookings:
        booking.release()


differences.Harmless("A snapshot of a function on several cores holds the first core's tensors.")


class Computation:
    """The host program for one NEFF on the cores of `ranks`. Their copies are merged into one graph."""

    def __init__(
        self,
        executor: Executor,
        artifact: Artifact,
        ranks: Sequence[int],
        shared: Sequence[bool],
        takes_rank: bool,
    ) -> None:
        """A `shared` input is the same on every core, so what depends only on those is computed once."""
        self.takes_rank, count = takes_rank, len(ranks)
        graph = artifact.compiled.program.graph
        weights = artifact.weights({})  # Large constants, which the compiler has made into last parameters.
        self.shared = shared or [False] * (len(graph.inputs) - takes_rank - len(weights))
        constants = [graph.inputs[position] for position in weights]
        # To write to a sharded array, each core subtracts its offset, so that some writes miss on purpose.
        varying = graph.dependents([graph.inputs[len(self.shared)]]) if takes_rank else set()
        scatters = (node for node in graph.nodes if node.op == "scatter")
        self.may_miss = {x.source for x in scatters if x.operands[len(x.result_types)] in varying}
        copies = [
            [ops.parameter(x.type) for _ in range(1 if is_shared else count)]
            for x, is_shared in zip(graph.inputs, self.shared, strict=False)
        ]
        arguments = [
            [own[position % len(own)] for own in copies]
            + [ops.full((), rank, RANK.dtype)] * takes_rank
            + constants
            for position, rank in enumerate(ranks)
        ]
        outputs = [x for shards in zip(*merge([graph] * count, arguments), strict=True) for x in shards]
        inputs = [own[0] for own in copies] + [x for own in copies for x in own[1:]]
        merged = simplify(Graph(inputs + constants, outputs))
        distinct: dict[Node, int] = {}
        places = [distinct.setdefault(x, len(distinct)) for x in merged.outputs]
        self.places = [places[start : start + count] for start in range(0, len(places), count)]
        merged = self.graph = Graph(merged.inputs, distinct)
        self.constants = list(weights.values())
        fixed = dict(enumerate(weights.values(), len(inputs)))

        def build() -> HostProgram:
            # JAX's own functions count on writes out of range being dropped.
            nan = artifact.compiled.chip.infinities_become_nan
            checked = checks.with_checks(merged, nan, False, checks.Finding.DROPPED_WRITE)
            return HostProgram(checked, list(fixed), settings.rounds_stochastically(), aliases={})

        self.program = executor.program(merged, build)
        self.prepared = executor.prepare(self.program, lambda: fixed)
        self.stochastic = self.program.stochastic

    @staticmethod
    def shared_inputs(shardings: Sequence[Any] | None, inputs: list[list[np.ndarray]]) -> tuple[bool, ...]:
        """Which inputs are the same on every core.

        The values are compared too, since under `check_vma=False` a replicated array's copies may differ.
        """
        pairs = zip(shardings or (), inputs, strict=False)
        return tuple(private.is_replicated(each) and _are_equal(shards) for each, shards in pairs)


class Execution:
    """One run on all the cores.

    The runtime, its checks and its snapshots see only the first core's tensors.
    """

    def __init__(self, computation: Computation, inputs: list[list[np.ndarray]]) -> None:
        self._computation, self.stochastic = computation, computation.stochastic
        self.separated: Mapping[int, Weight] = {}
        self.inputs = [xla.from_numpy(shards[0]) for shards in inputs]
        if computation.takes_rank:
            self.inputs.append(xla.from_numpy(np.zeros((), np.uint32)))
        apart = (
            shards for shards, is_shared in zip(inputs, computation.shared, strict=True) if not is_shared
        )
        self._others = [xla.from_numpy(x) for shards in apart for x in shards[1:]]
        self._outputs: list[xla.Buffer] = []
        self.stray_writes: set[Source | None] = set()

    def run(self, arguments: list[xla.Buffer], exchange: Any) -> tuple[list[xla.Buffer], Sequence[Check]]:
        computation, seed = self._computation, arguments[len(self.inputs) :]
        given = [*arguments[: len(computation.shared)], *self._others, *seed, *computation.prepared]
        self._outputs, fired = computation.program.run(given)
        stray = [check for check in fired if check.finding is checks.Finding.DROPPED_WRITE]
        self.stray_writes = {check.source for check in stray} - computation.may_miss
        computation.may_miss |= self.stray_writes  # One warning is enough.
        outputs = [self._outputs[places[0]] for places in computation.places]
        return outputs, [check for check in fired if check not in stray]

    def merged(self, inputs: list[xla.Buffer], outputs: list[xla.Buffer]) -> Merged | None:
        """The merged graph and its tensors, for observers. None on one core, where nothing is merged."""
        computation = self._computation
        if all(len(places) == 1 for places in computation.places):
            return None
        given = [*inputs[: len(computation.shared)], *self._others]
        constants = (xla.from_numpy(x.array) for x in computation.constants)
        return Merged(computation.graph, lambda: [*given, *constants], self._outputs)

    def shards(self) -> list[list[np.ndarray]]:
        """For each of the NEFF's outputs, its value on each core."""
        arrays = [private.view_of(buffer) for buffer in self._outputs]
        return [[arrays[place] for place in places] for places in self._computation.places]


def _are_equal(shards: list[np.ndarray]) -> bool:
    first, *others = shards
    apart = (x for x in others if x.__array_interface__["data"] != first.__array_interface__["data"])
    return all(x.tobytes() == first.tobytes() for x in apart)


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
    request: private.Request, cores: Sequence[Core], arrays: ArrayLedger
) -> "Executable | None":
    """Compile what JAX asks for, or return None if it is to run on the CPU."""
    used = [cores[i] for i in map(private.local_position, request.devices) if i is not None]
    if not used:  # Only other processes run it.
        return None
    with _compiling:
        started = time.perf_counter()
        rules.check_types(request)
        lowered = programs.lower(request)
        if (
            lowered.is_trivial
            and frameworks.TRIVIAL_ON_CPU.get()
            and not rules.has_decomposition(lowered.program.graph)
        ):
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
        arrays: ArrayLedger,
    ) -> None:
        """In a trial run `neff` is None, and every result is zero."""
        super().__init__(request, lowered.partitioned)
        self._name, self._lowered, self._neff = request.name, lowered, neff
        self._cores, self._arrays = cores, arrays
        self._models = [Model(neff.artifact) for _ in cores] if neff else []
        self._computations: dict[tuple[bool, tuple[bool, ...]], Computation] = {}
        self._has_run, self._is_step = False, _is_model(lowered.program)
        self._fingerprint, self._number, self._snapshotted = fingerprint, next(_numbers), itertools.count()
        owners = [device.process_index for device in request.devices]
        self._ranks = [rank for rank, owner in enumerate(owners) if owner == private.process_index()]
        self._peers, self._computed = None, self._ranks
        if len(cores) < len(owners) and any(x.op in ops.COLLECTIVES for x in lowered.program.graph.nodes):
            self._peers, self._computed = (
                processes.Peers(owners, request.name, fingerprint),
                [*range(len(owners))],
            )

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
            release([booking for room in rooms.values() for booking in room])
            raise
        results = [make(own) for make, own in zip(assemble, shards, strict=True)]
        for index, result in enumerate(results):
            ledger.hold(result, rooms.get(index) or ledger.take(arrays[program.aliases[index]]))
        for position in self._lowered.donated:
            release(ledger.take(arrays[position]))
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
        seeds, agreed = current_simulation().cache(_RoundingSeeds), None
        if self._peers and (partitioned := self._lowered.partitioned):
            replicated = [private.is_replicated(x) for x in partitioned.inputs or ()]
            inputs, agreed = self._peers.gather(inputs, replicated, seeds.next())
        with _compiling:
            for model, core in zip(self._models, self._cores, strict=True):
                if not model.cores:
                    model.load(current_simulation(), among=[core])
            computation = self._computation(self._neff, inputs)
        first, *others = self._models
        for model in others:
            model.execute([], None)
        seed = (seeds.next() if agreed is None else agreed) if computation.stochastic else None
        relocate = partial(self._neff.current_source, lambda: self._lowered.program.graph)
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
        shards = execution.shards()
        return [[each[rank] for rank in self._ranks] for each in shards] if self._peers else shards

    def _computation(self, neff: cached.CachedNeff, inputs: list[list[np.ndarray]]) -> Computation:
        partitioned = self._lowered.partitioned
        shared = Computation.shared_inputs(partitioned.inputs, inputs) if partitioned else ()
        key = settings.rounds_stochastically(), shared
        if key not in self._computations:
            with xla.using_cache(neff.executables):
                executor = current_simulation().executor
                made = Computation(executor, neff.artifact, self._computed, shared, self._lowered.takes_rank)
            self._computations[key] = made
        return self._computations[key]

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
