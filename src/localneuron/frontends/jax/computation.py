"""Compute a NEFF that runs on several cores, by merging all the cores' copies into one host graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from localneuron import differences, settings
from localneuron.device.artifact import Artifact
from localneuron.device.executions import Merged
from localneuron.errors import Source
from localneuron.frontends.jax import private
from localneuron.frontends.jax.programs import RANK, depending_on
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import simplify
from localneuron.host import checks, xla
from localneuron.host.checks import Check
from localneuron.host.executors import Executor
from localneuron.host.merge import merge
from localneuron.host.program import HostProgram, Weight

differences.Harmless("A snapshot of a function on several cores holds the first core's tensors.")


class Computation:
    """The host program for one NEFF on `ranks` cores."""

    def __init__(
        self, executor: Executor, artifact: Artifact, ranks: int, shared: Sequence[bool], takes_rank: bool
    ) -> None:
        """A `shared` input is the same on every core, so what depends only on those is computed once."""
        self.takes_rank = takes_rank
        graph = artifact.compiled.program.graph
        weights = artifact.weights({})  # Large constants, which the compiler has made into last parameters.
        self.shared = shared or [False] * (len(graph.inputs) - takes_rank - len(weights))
        constants = [graph.inputs[position] for position in weights]
        # To write to a sharded array, each core subtracts its offset, so that some writes miss on purpose.
        varying = depending_on(graph.inputs[len(self.shared)], graph) if takes_rank else set()
        scatters = (node for node in graph.nodes if node.op == "scatter")
        self.may_miss = {x.source for x in scatters if x.operands[len(x.result_types)] in varying}
        copies = [
            [ops.parameter(x.type) for _ in range(1 if is_shared else ranks)]
            for x, is_shared in zip(graph.inputs, self.shared, strict=False)
        ]
        arguments = [
            [own[rank % len(own)] for own in copies]
            + [ops.full((), rank, RANK.dtype)] * takes_rank
            + constants
            for rank in range(ranks)
        ]
        outputs = [x for shards in zip(*merge([graph] * ranks, arguments), strict=True) for x in shards]
        inputs = [own[0] for own in copies] + [x for own in copies for x in own[1:]]
        merged = simplify(Graph(inputs + constants, outputs))
        distinct: dict[Node, int] = {}
        places = [distinct.setdefault(x, len(distinct)) for x in merged.outputs]
        self.places = [places[start : start + ranks] for start in range(0, len(places), ranks)]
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
