"""Load a compiled program on a device's core, and execute it on device tensors."""

import time
from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor, nn

from localneuron import events, overlay, settings
from localneuron.compiler.cost.timing import host_seconds, queued_seconds
from localneuron.device import executions, ledger
from localneuron.device.counters import Cost
from localneuron.device.executions import ACTIVATION, WEIGHT, Tag, Tags
from localneuron.device.model import Computation, Model, Weights
from localneuron.device.simulation import Simulation
from localneuron.frontends.torch import dtypes
from localneuron.frontends.torch.lazy import collectives
from localneuron.frontends.torch.native import backend, generators, memory, operators, profile_events, runtime
from localneuron.frontends.torch.native.compile.errors import NEFFExecutionError
from localneuron.frontends.torch.native.compile.fx_lowering import Lowered
from localneuron.frontends.torch.native.compile.in_place import Update
from localneuron.frontends.torch.native.compile.neffs import Neff
from localneuron.graph import ops
from localneuron.host import xla
from localneuron.status import NrtError


class _Models:
    """One simulation's loaded graphs. Equal graphs share a model, and none is ever unloaded."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._by_key: dict[tuple[str, int], Model] = {}

    def loaded(self, neff: Neff, index: int) -> Model:
        model = self._by_key.get((neff.key, index)) or Model(neff.compiled.artifact)
        if not model.cores:
            core, plan = runtime.current().core(index), model.artifact.compiled.memory
            if plan.total - plan.io > ledger.free_bytes(core):
                memory.empty_cache()
            model.load(self._simulation, among=[core])
        self._by_key[neff.key, index] = model
        return model


class Executable:
    """A program on one device."""

    def __init__(self, name: str, lowered: Lowered, neff: Neff, index: int) -> None:
        self.name, self.index, self._lowered, self._neff = name, index, lowered, neff.compiled
        self._state = state = runtime.current()
        try:
            self._model = state.simulation.cache(_Models).loaded(neff, index)
        except NrtError as error:
            raise NEFFExecutionError.of(error) from None
        self._weights: dict[bool, Weights] = {}  # By whether rounding is stochastic.
        self._collectives = [node for node in lowered.program.graph.nodes if node.op in ops.COLLECTIVES]
        self._has_runtime_operators = any(map(ops.is_runtime_op, lowered.program.graph.nodes))
        schedule = self._model.artifact.compiled.schedule
        self.launch_seconds = host_seconds(0, operators.machine_of(state.simulation.instance))
        # `Model.execute` counts the device's time for the monitors, and journals the execution.
        cost = Cost(0.0, queued_seconds(schedule.seconds, self.launch_seconds), float(schedule.flops))
        self._plan = runtime.Plan(runtime.Work("graph", name, "", cost), state.core(index), device=index)

    @property
    def is_loaded(self) -> bool:
        return self._state is runtime.current() and bool(self._model.cores)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """Update the tensors that the program overwrites, and return its other outputs in host memory.

        `tensors` are the program's inputs. A dry run has no outputs, and gets None.
        """
        with profile_events.scope(self.name):
            return self._call(tensors)

    def _call(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        lowered, simulation = self._lowered, self._state.simulation
        seed = [generators.draw_seed(self.index)] if lowered.is_random else []
        self._state.launch(self._plan)
        if simulation.shapes_only:
            self._execute([], tensors, ())
            overlay.note_zeros()
            return None
        views = [
            backend.host_view(x) if order is None else backend.host_view(x).permute(order)
            for x, (_, order) in zip(tensors, lowered.inputs, strict=True)
        ]
        buffers = [*map(dtypes.to_buffer, views), *(xla.from_numpy(np.array(x, np.uint32)) for x in seed)]
        outputs = self._execute(buffers, tensors, views)
        return list(map(dtypes.from_buffer, outputs[len(lowered.program.aliases) :]))

    def _execute(
        self, buffers: list[xla.Buffer], tensors: Sequence[Tensor], views: Sequence[Tensor]
    ) -> list[xla.Buffer]:
        simulation, model, program = self._state.simulation, self._model, self._lowered.program
        if (stochastic := settings.rounds_stochastically()) not in self._weights:
            with xla.using_cache(self._neff.executables):
                self._weights[stochastic] = Weights(simulation.executor, model.artifact, {}, in_place=True)
        computation: Computation = self._weights[stochastic]
        if views and program.aliases:
            # The studies of `check` go on reading an execution's inputs.
            must_copy = self._has_runtime_operators or simulation.events.journal is not None
            computation = Update(self._weights[stochastic], program.aliases, tensors, views, must_copy)
        recording = None
        if simulation.events.journal:
            weights = {i: Tag(WEIGHT) for i, x in enumerate(tensors) if isinstance(x, nn.Parameter)}
            tags = Tags(weights, dict.fromkeys(self._lowered.activations, Tag(ACTIVATION)))
            recording = executions.Recording(lambda: program, lambda: tags, tags.roles)
        token, started = executions.recording.set(recording), time.perf_counter()
        try:
            relocate = partial(self._neff.current_source, lambda: program.graph)
            exchange = collectives.exchange_for(self._collectives)
            outputs = model.execute(buffers, computation, None, relocate, exchange)
        except NrtError as error:
            raise NEFFExecutionError.of(error) from None
        finally:
            executions.recording.reset(token)
        seconds = time.perf_counter() - started, model.artifact.compiled.schedule.seconds
        simulation.events.emit(events.Execute(self.name, len(program.graph.nodes), *seconds))
        return outputs
