"""A model on NeuronCores: placing a NEFF, allocating its memory, and executing it by the device's rules."""

import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from localneuron import differences, events, settings
from localneuron.compiler.cost import Machine
from localneuron.compiler.cost.timing import host_seconds
from localneuron.compiler.passes import hazards
from localneuron.compiler.passes.demote import warn_of_truncation
from localneuron.device import faults, ledger, nans
from localneuron.device.artifact import Artifact
from localneuron.device.collectives.exchange import GraphExchange
from localneuron.device.cores import Core
from localneuron.device.counters import Cost
from localneuron.device.executions import run_observed
from localneuron.device.instance import Instance
from localneuron.device.ledger import Booking, Category
from localneuron.device.simulation import Simulation
from localneuron.device.tuning import note_tuning
from localneuron.errors import DeviceValueError, Source
from localneuron.host import xla
from localneuron.host.checks import Check, Finding, report_infinity
from localneuron.host.executors import Executor
from localneuron.host.interpreter import Library
from localneuron.host.program import Weight
from localneuron.host.rounding import scrambled
from localneuron.host.segments import Exchange
from localneuron.runtime_log import log
from localneuron.status import NrtError, Status
from localneuron.targets import releases

NEAR_TIMEOUT = differences.PossibleRefusal(
    "An execution whose predicted time is within the prediction's error of the timeout. It runs.",
    "manual",
    fix=f"Raise {settings.RT_EXEC_TIMEOUT.name}, or split the graph.",
)
differences.Matched(
    "An execution times out if even the low end of its predicted time is too long. The error comes at once.",
    "manual",
)
differences.Matched("A gather or scatter index out of range fails the execution with status 1006.", "manual")
differences.Matched("Inf2 and Trn1 run each other's NEFFs.", "inferred")
differences.Matched("A NEFF for another logical core size is refused. The wording is ours.", "manual")
differences.Matched(
    "A NEFF for another core version is refused: it holds that core's machine code.", "inferred"
)
differences.NotBuilt(
    "The check of a NEFF's chip revision at load, from 2.30",
    "Each chip has one revision here, so every NEFF for it loads.",
)
_TOO_MANY_GROUPS = differences.Refusal(
    "A NEFF with more than 12 different replica groups, or 16 from 2.32, fails to load. The wording is ours.",
    "manual",
    fix="Split the graph with a graph break, or use fewer process groups in one step.",
)
_MANY_GROUPS = differences.PossibleRefusal(
    "A NEFF with more than 12 different replica groups, with no release named.", fix=_TOO_MANY_GROUPS.fix
)
differences.Harmless(
    "On a later chip, a call of an Inf1 model raises, where it would return a constant.", "manual"
)

AUTOMATIC = -1
_SEED_SPACING = 2**64  # Executions count up from a seed's start, so neighbouring seeds start far apart.
_INFINITY_SEARCHES = 3  # Each costs an execution, and some models' outputs always hold infinities.

_ids = itertools.count(1001)


def rounding_seeds(seed: int) -> "itertools.count[int]":
    """Return a stochastic-rounding seed for each execution."""
    return itertools.count(seed * _SEED_SPACING)


class Computation(Protocol):
    """How the host gets the results of an execution."""

    @property
    def separated(self) -> Mapping[int, Weight]: ...

    @property
    def stochastic(self) -> bool: ...

    def run(
        self, arguments: list[xla.Buffer], exchange: Exchange | None
    ) -> tuple[list[xla.Buffer], Sequence[Check]]:
        """Return the outputs and the checks that fired. Stochastic rounding takes a seed as last argument."""


class Weights:
    """A model's separated weights, by parameter position, and the host's prepared form of all its weights."""

    def __init__(
        self,
        executor: Executor,
        artifact: Artifact,
        separated: Mapping[int, Weight],
        in_place: bool = False,
        library: Library | None = None,
    ) -> None:
        self.separated = separated
        self.host = artifact.host(executor, in_place, library)
        self.stochastic = self.host.stochastic
        self.prepared = artifact.prepared(executor, self.host, separated)

    def run(
        self, arguments: list[xla.Buffer], exchange: Exchange | None
    ) -> tuple[list[xla.Buffer], Sequence[Check]]:
        return self.host.run(arguments + self.prepared, exchange)


class _Placement:
    """The cores that a model is loaded on. They are given up when the last execution there has ended."""

    def __init__(self, replicas: Sequence[Core], bookings: list[Booking]) -> None:
        self.cores, self.bookings = tuple(replicas), bookings
        self.rotation = itertools.cycle(self.cores)
        for core in replicas:
            core.models += 1
        weakref.finalize(self, _vacate, self.cores, bookings).atexit = False


def _vacate(replicas: Sequence[Core], bookings: list[Booking]) -> None:
    for core in replicas:
        core.models -= 1
    for booking in bookings:
        booking.release()


class Model:
    """A NEFF that can be loaded on cores and executed."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self.name = artifact.neff.name
        self.id = next(_ids)
        self._placement: _Placement | None = None
        self._timeout, self._is_too_slow = 0.0, False
        self._seeds = itertools.count()
        self._warned: set[Check] = set()
        self._searches_left = _INFINITY_SEARCHES
        self._nan_watch: nans.NanWatch | None = None
        self._is_dry = False

    @property
    def cores(self) -> tuple[Core, ...]:
        """The cores that it is loaded on: none before loading, after a fork, or after `nrt_close`."""
        placement = self._placement
        return placement.cores if placement and not placement.cores[0].claim.has_ended else ()

    @property
    def placement(self) -> object:
        """A handle that keeps the model's cores and memory reserved, even after the model is gone."""
        return self._placement

    def load(
        self,
        simulation: Simulation,
        start_nc: int = AUTOMATIC,
        nc_count: int = AUTOMATIC,
        *,
        with_tensors: bool = False,
        among: Sequence[Core] = (),
    ) -> None:
        """Load a replica on each of `nc_count` cores, in place of any earlier ones.

        `with_tensors` also books the inputs, outputs, state and separated weights, which a framework
        allocates for its user. `among` are the cores that `start_nc` counts through, if not all.
        """
        xla.check_process()
        self.check_instance(instance := simulation.instance)
        self._check_replica_groups(simulation.release)
        began = time.time_ns()
        with simulation.cores.lock:
            chosen = _choose(among or simulation.acquire_cores(), start_nc, nc_count, leaving=self.cores)
            self.unload()
            placement = _Placement(chosen, self._book(chosen, with_tensors))
            for core in chosen:
                core.meter.loaded()
            self._faults, self._cost = simulation.faults, self._cost_on(instance)
            simulation.events.announce(events.Loaded(self, placement, began))
            self._placement = placement
        self._seeds = rounding_seeds(settings.RT_STOCHASTIC_ROUNDING_SEED.get())
        self._timeout = settings.RT_EXEC_TIMEOUT.get() or instance.chip.exec_timeout_seconds
        self._judge_time(instance)
        self._is_dry, self._nan_watch = simulation.shapes_only, None
        if nans.are_asked_for(simulation.release):
            self.fail_on_nan(simulation)
        note_tuning(simulation)
        log(
            "INFO",
            "NMGR",
            "kmgr_load_nn_post_metrics",
            f"Loaded NN: {self.name}, h_nn={self.id}, on {_span(chosen)}",
        )

    def fail_on_nan(self, simulation: Simulation) -> None:
        """Make executions of the loaded model fail with status 1003 if an output holds a NaN."""
        self._nan_watch = None if simulation.shapes_only else simulation.cache(nans.NanWatch)

    def _check_replica_groups(self, release: releases.Release) -> None:
        if (count := self.artifact.replica_groups) > (most := release.most_replica_groups):
            text = f"Failed to load NN: {self.name}. It has too many replica groups"
            cause = f"its collectives use {count} different ones, and Neuron {release.name} allows {most}"
            (_TOO_MANY_GROUPS.refuse if releases.named() else _MANY_GROUPS.warn)(text, cause=cause)

    def _cost_on(self, instance: Instance) -> Cost:
        """What each execution adds to a core's counters."""
        compiled = self.artifact.compiled
        seconds, machine = compiled.schedule.seconds, Machine(instance.type, compiled.lnc_size)
        return Cost(
            seconds, seconds + host_seconds(compiled.memory.io, machine), float(compiled.schedule.flops)
        )

    def _judge_time(self, instance: Instance) -> None:
        compiled = self.artifact.compiled
        spread = Machine(instance.type, compiled.lnc_size).calibration.spread
        seconds = compiled.schedule.seconds
        least = max(seconds / spread, compiled.schedule.tensor)  # No engine beats its published rate.
        self._is_too_slow = least > self._timeout
        if not self._is_too_slow and seconds * spread > self._timeout:
            NEAR_TIMEOUT.warn(
                f"An execution may exceed the runtime's timeout of {self._timeout:g} s",
                cause=f"{self.name} is predicted to take {least:.3g} to {seconds * spread:.3g} s",
            )

    def unload(self) -> None:
        self._placement = None

    def matches_instance(self, instance: Instance) -> bool:
        return self._mismatch(instance) is None

    def check_instance(self, instance: Instance) -> None:
        if mismatch := self._mismatch(instance):
            text, cause, fix = mismatch
            failed = f"Failed to load NN: {self.name}, err: {Status.INVALID}"
            log("ERROR", "NMGR", "kmgr_load_nn_post_metrics", f"{text}\n{failed}")
            raise NrtError(Status.INVALID, f"{text}\n{failed}", cause=cause, fix=fix)

    def _mismatch(self, instance: Instance) -> tuple[str, str, str] | None:
        compiled, here = self.artifact.compiled, instance.type
        # Inf2 and Trn1 have one core design, and run each other's NEFFs.
        if not here.chip.runs_neffs_of(compiled.chip):
            retarget = f"Compile with --target {here.target}, or set" if here.target else "Set"
            return (
                f"NEFF arch: v{compiled.chip.core_version}, instance arch: v{here.chip.core_version}",
                f"the model was compiled for {compiled.target}, and this instance is a {here.name}",
                f"{retarget} {settings.INSTANCE.name} to a {compiled.target} instance.",
            )
        if compiled.lnc_size != (size := instance.lnc_size):
            return (
                f"Logical NeuronCore size mismatch: runtime {size}, NEFF {compiled.lnc_size}",
                "a model must run with the logical core size that it was compiled for",
                f"Set {settings.LOGICAL_NC_CONFIG.name}={compiled.lnc_size}, or compile with -lnc {size}.",
            )
        return None

    def _book(self, replicas: Sequence[Core], with_tensors: bool) -> list[Booking]:
        plan = self.artifact.compiled.memory
        own = {Category.MODEL_CODE: plan.code, Category.SCRATCHPAD: plan.scratchpad}
        own |= {Category.DMA_RINGS: plan.dma_rings, Category.COLLECTIVES: plan.collectives}
        own[Category.TENSORS] = plan.io + plan.resident if with_tensors else 0
        shared_key = (
            self.artifact.neff.header.hash if settings.RT_MULTI_INSTANCE_SHARED_WEIGHTS.get() else None
        )
        bookings: list[Booking] = []
        try:
            for core in replicas:
                constants = {Category.CONSTANTS: plan.constants}
                bookings.append(
                    ledger.book(core, self.name, constants, model_id=self.id, shared_key=shared_key)
                )
                bookings.append(ledger.book(core, self.name, own, model_id=self.id))
        except BaseException:
            _vacate((), bookings)
            raise
        return bookings

    def execute(
        self,
        inputs: list[xla.Buffer],
        weights: Computation | None,
        seeds: Iterator[int] | None = None,
        relocate: Callable[[Source | None], Source | None] | None = None,
        exchange: Exchange | None = None,
        deliver: Callable[[list[xla.Buffer]], None] | None = None,
    ) -> list[xla.Buffer]:
        """Run on the next replica. `inputs` are the inputs and the state, in the order of the parameters.

        `seeds` replace the model's own, and `relocate` corrects the NEFF's source lines. A graph with
        collectives needs an `exchange`. Without `weights` the core only spends its time, as it does for
        a rank whose share is computed with another's. `deliver` gets the outputs, even those with a NaN.
        """
        placement = self._placement
        if placement is None or (core := next(placement.rotation)).claim.has_ended:
            raise NrtError(
                Status.INVALID_HANDLE,
                f"Model {self.name} is not loaded",
                cause="it has been unloaded, or the runtime was closed, or this is a forked process",
                fix="Load it again.",
            )
        outputs: list[xla.Buffer] = []
        bus = core.events
        began = time.time_ns() if bus.has_listeners(events.Finished) else 0
        try:
            with core.turn:
                self._faults.check(core, self.name, self.id)
                if self._is_too_slow:
                    raise self._timed_out(core)
                if weights:
                    if self._is_dry and isinstance(exchange, GraphExchange):
                        exchange.compare(len(self.artifact.collectives))
                    seed = [_as_seed(next(seeds or self._seeds))] if weights.stochastic else []
                    if bus.journal:
                        outputs, fired = run_observed(bus, self.artifact, weights, inputs, seed, exchange)
                    else:
                        outputs, fired = weights.run(inputs + seed, exchange)
            if weights and fired:
                self._report(fired, core, inputs, weights, relocate or (lambda source: source))
            if deliver:
                deliver(outputs)
            if self._nan_watch and weights and (nan := self._nan_watch.error_in(outputs, core, self.id)):
                raise nan
        except NrtError as error:
            core.meter.failed(error.status)
            if began:
                bus.announce(events.Finished(self, core, began, error.status))
            if error.status == settings.RT_DUMP_INPUTS_ON_ERR.get():
                # Inputs that were updated in place are gone, and are written as empty files.
                arrays = [np.empty(0) if x.is_deleted() else xla.to_numpy(x) for x in inputs]
                faults.dump_inputs(arrays, self.name, self.id)
            raise
        core.meter.executed(self._cost)
        if began:
            bus.announce(events.Finished(self, core, began, Status.SUCCESS))
        return outputs

    def _timed_out(self, core: Core) -> NrtError:
        seconds = self.artifact.compiled.schedule.seconds
        cause = f"the predicted device time of {self.name} is about {seconds:.3g} s"
        fix = NEAR_TIMEOUT.fix
        return faults.failure("timeout", core, self.id, cause=cause, fix=fix, timeout_seconds=self._timeout)

    def _report(
        self,
        fired: Sequence[Check],
        core: Core,
        inputs: list[xla.Buffer],
        weights: Computation,
        locate: Callable[[Source | None], Source | None],
    ) -> None:
        for check in fired:
            if check in self._warned:
                continue
            match check.finding:
                case Finding.OUT_OF_BOUNDS:
                    raise self._out_of_bounds(core, locate(check.source))
                case Finding.TRUNCATED:
                    self._warned.add(check)
                    warn_of_truncation("An int64 value", locate(check.source))
                case hazards.Hazard() as hazard:
                    self._warned.add(check)
                    hazards.report(hazard, locate(check.source))
                case Finding.INFINITY_IN_MATMUL:
                    self._warned.update(c for c in fired if c.finding is check.finding)
                    self._searches_left = 0
                    report_infinity(locate(check.source))
                case Finding.OUTPUT_NOT_FINITE if self._searches_left:
                    self._searches_left -= 1
                    search = self.artifact.infinity_search()
                    _, found = search.run(inputs + search.prepare(self.artifact.weights(weights.separated)))
                    self._report(found, core, inputs, weights, locate)

    def _out_of_bounds(self, core: Core, source: Source | None) -> NrtError:
        what = "failed to run scatter/gather (indirect memory copy), due to out-of-bound access"
        notification = (
            f"nd{core.device}:nc{core.nc}:h_model.id{self.id}: Received notification generated at runtime"
        )
        outcome = f"Inference completed with err: {Status.OOB}"
        log(
            "ERROR",
            "TDRV",
            "generate_custom_notification_msg",
            f"{notification}: {what}. model name = {self.name}",
        )
        log(
            "ERROR",
            "NMGR",
            "dlr_infer",
            f"{outcome}. mode->h_nn={self.id}, start_nc={core.index}, nc_count=1",
        )
        return NrtError(
            Status.OOB,
            f"Failed to execute the model status={Status.OOB}: {what}",
            cause=f"an index of {(source and source.operator) or 'a gather'} is out of range",
            fix="Check the inputs, such as token ids against the vocabulary's size, or clamp the index.",
            source=source,
        )


def _as_seed(number: int) -> xla.Buffer:
    return xla.from_numpy(np.array(scrambled(number), np.uint32))


def _span(replicas: Sequence[Core]) -> str:
    return f"start_nc={replicas[0].index}, nc_count={len(replicas)}"


def _choose(visible: Sequence[Core], start: int, count: int, leaving: Sequence[Core]) -> Sequence[Core]:
    """Pick the cores for a model. Automatic placement takes the first of the least used ones."""
    count = 1 if count == AUTOMATIC else count
    if count < 1 or start < AUTOMATIC or max(start, 0) + count > len(visible):
        raise DeviceValueError(
            f"Invalid NeuronCore placement: start_nc={start}, nc_count={count}",
            cause=f"this process has {len(visible)} NeuronCores, numbered from 0",
            fix=f"Stay within them, or change {settings.RT_NUM_CORES.name} or {settings.INSTANCE.name}.",
        )
    if start == AUTOMATIC:
        use = [core.models - (core in leaving) for core in visible]
        start = min(range(len(visible) - count + 1), key=lambda first: sum(use[first : first + count]))
    return visible[start : start + count]
