"""A tensor-parallel model in one process: a NEFF on each of several cores, executed together."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

from localneuron import differences, settings
from localneuron.compiler.program import Role
from localneuron.device.cores import Core
from localneuron.device.executions import Merged
from localneuron.device.model import Model
from localneuron.device.simulation import Simulation
from localneuron.errors import DeviceValueError
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.types import TensorType
from localneuron.host import checks, xla
from localneuron.host.executors import Executor
from localneuron.host.merge import merge
from localneuron.host.precision import as_type, bits_type
from localneuron.host.program import HostProgram, Weight
from localneuron.runtime_log import log
from localneuron.status import NrtError, Status
from localneuron.targets.instances import Topology, largest_of

_DEGREE = differences.Refusal(
    "Trn1 serves a model only on 1, 2, 8, 16 or 32 cores, Trn2 on a power of two, and Inf2 on one or an even "
    "number. The device refuses another degree at load, and we already do when compiling.",
    "public log",
    raises=DeviceValueError,
)
_UNLISTED_DEGREE = differences.PossibleRefusal(
    "Inf2 is known to serve at degrees 1, 2, 4, 8, 12, 16 and 24. The runtime's own message says that it "
    "takes multiples of 2, which the manual does not list.",
    "public log",
)


def check_degree(degree: Any, target: str, lnc_size: int) -> None:
    largest = largest_of(target)
    legal = largest.tensor_parallel_degrees
    if (most := largest.physical_cores // lnc_size) > largest.cores:
        legal += (most,)
    is_whole = isinstance(degree, int) and not isinstance(degree, bool)
    if is_whole and degree in legal:
        return
    cause = f"on {target} the runtime serves a model at degree {', '.join(map(str, legal))}"
    fix = f"Choose one of those, or another instance type with {settings.INSTANCE.name}."
    if is_whole and largest.topology is Topology.RING and degree in range(2, largest.cores, 2):
        return _UNLISTED_DEGREE.warn(
            f"Tensor-parallel degree {degree} may be unsupported", cause=cause, fix=fix
        )
    raise _DEGREE.error(
        f"Unsupported topology. Unsupported tensor-parallel degree: {degree!r}", cause=cause, fix=fix
    )


def cores_for(simulation: Simulation, degree: int) -> Sequence[Core]:
    """Return the cores for such a model, starting at this process's first."""
    xla.check_process()
    held, instance = simulation.acquire_cores(), simulation.instance
    if len(held) < degree:
        text = f"NeuronCore(s) not available - Requested:{degree} Available:{len(held)}"
        log("ERROR", "NRT", "nrt_allocate_neuron_cores", text)
        raise NrtError(
            Status.FAILURE,
            text,
            cause=f"the model spans {degree} cores, and this process has {len(held)} of the "
            f"{len(instance.visible_cores)} on this {instance.type.name}",
            fix=f"Lower the degree, or change {settings.RT_NUM_CORES.name} or {settings.INSTANCE.name}.",
        )
    return held[:degree]


def stored_type(type: TensorType) -> TensorType:
    """Return the type of the buffer that holds state which is overwritten in place."""
    return type._replace(dtype=bits_type(type.dtype))


class Span:
    """A model with one rank on each core. The ranks share inputs, and each has its own state and weights."""

    def __init__(
        self,
        executor: Executor,
        models: Sequence[Model],
        separated: Sequence[Mapping[int, Weight]],
        in_place: bool,
    ) -> None:
        """`separated` has each rank's weights by position. If `in_place`, executing overwrites the state."""
        self._models, self.separated, self._in_place = models, separated[0], in_place
        self._state: list[list[xla.Buffer]] = []
        self._all_separated = separated
        programs = [model.artifact.compiled.program for model in models]
        self._counts: list[int] = []  # Of each rank's new state among the program's outputs.
        self._fixed: dict[int, Weight] = {}
        graph = programs[0].graph
        results = [x for i, x in enumerate(graph.outputs) if i not in programs[0].aliases]
        self._program = executor.program(Graph(graph.inputs, results), self._build)
        self.stochastic = self._program.stochastic
        self._prepared = executor.prepare(self._program, lambda: self._fixed)

    def _build(self) -> HostProgram:
        compiled = [model.artifact.compiled for model in self._models]
        self._counts = [len(each.program.indices(Role.STATE)) for each in compiled]
        graph, weights = self._merged(self._weights())
        states, fixed = sum(self._counts), len(graph.inputs) - len(weights)
        aliases = {len(graph.outputs) - back: fixed - back for back in range(1, states + 1)}
        checked = checks.with_checks(graph, compiled[0].chip.infinities_become_nan, False)
        self._fixed = dict(enumerate(weights, fixed))
        stochastic = settings.rounds_stochastically()
        return HostProgram(checked, list(self._fixed), stochastic, aliases if self._in_place else None)

    def _weights(self) -> list[dict[int, Weight]]:
        return [m.artifact.weights(w) for m, w in zip(self._models, self._all_separated, strict=True)]

    @cached_property
    def _studied(self) -> tuple[Graph, list[Weight]]:
        return self._merged(self._weights())

    def merged(self, inputs: list[xla.Buffer], outputs: list[xla.Buffer]) -> Merged:
        graph, weights = self._studied
        return Merged(graph, lambda: inputs + [xla.from_numpy(x.array) for x in weights], outputs)

    def _held(self, type: TensorType) -> TensorType:
        return stored_type(type) if self._in_place else type

    def _merged(self, weights: Sequence[Mapping[int, Weight]]) -> tuple[Graph, list[Weight]]:
        """Merge the ranks into one graph, from inputs, state and weights to results and new state."""
        programs = [model.artifact.compiled.program for model in self._models]
        inputs = [ops.parameter(programs[0].parameters[i].type) for i in programs[0].indices(Role.INPUT)]
        states: list[Node] = []
        fixed: dict[Hashable, tuple[Node, Weight]] = {}  # A weight that every rank holds is one parameter.
        arguments = []
        for program, held in zip(programs, weights, strict=True):
            types = [program.parameters[i].type for i in program.indices(Role.STATE)]
            own = [ops.parameter(self._held(type)) for type in types]
            states += own
            arguments.append([*inputs, *(as_type(x, type.dtype) for x, type in zip(own, types, strict=True))])
            for position, weight in sorted(held.items()):
                type = program.parameters[position].type
                key = weight.identity or object(), type
                arguments[-1].append(fixed.setdefault(key, (ops.parameter(type), weight))[0])
        outputs = merge([program.graph for program in programs], arguments)
        results = [x for i, x in enumerate(outputs[0]) if i not in programs[0].aliases]
        for program, own in zip(programs, outputs, strict=True):
            new = (own[i] for i in sorted(program.aliases, key=program.aliases.__getitem__))
            results += [as_type(x, self._held(x.type).dtype) for x in new]
        parameters = [*inputs, *states, *(node for node, _ in fixed.values())]
        return Graph(parameters, results), [weight for _, weight in fixed.values()]

    def execute(self, inputs: list[xla.Buffer], state: list[list[xla.Buffer]]) -> list[xla.Buffer]:
        """Return rank 0's results. Each rank's list in `state` gets new buffers, even if a check fails."""
        self._state = state
        first, *others = self._models
        for model in others:
            if model.cores:  # Else the rank is on another node.
                model.execute([], None)
        return first.execute([*inputs, *(x for own in state for x in own)], self)

    def run(self, arguments: list[xla.Buffer], exchange: Any) -> tuple[list[xla.Buffer], Sequence[Any]]:
        outputs, fired = self._program.run(arguments + self._prepared)
        end = len(outputs) - sum(self._counts)
        results = outputs[:end]
        for own, count in zip(self._state, self._counts, strict=False):
            own[:], end = outputs[end : end + count], end + count
        return results, fired
