"""Keep a graph break's matmuls and convolutions, so that the host computes each only once in a step.

After a CPU fallback, the device computes all that led up to it again in each later graph of the step. Its
graphs, time and memory stay as they are. Only the host takes a product from the graph that first had it.
"""

import itertools
import operator
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from localneuron.compiler.program import Role
from localneuron.device.artifact import Artifact
from localneuron.device.model import Computation
from localneuron.device.simulation import Simulation
from localneuron.graph import ops, printer, rewrite
from localneuron.graph.ir import Graph, Node
from localneuron.host import checks, xla
from localneuron.host.checks import Check
from localneuron.host.interpreter import Library
from localneuron.host.program import HostProgram, Weight
from localneuron.host.segments import Exchange

_MOST_BYTES = 2**31  # Of one step. Later products are computed again.
_MOST_PLANS = 256


class _Plan(NamedTuple):
    """A graph's host program, with the products that it takes. Those that it gives follow its outputs."""

    host: HostProgram
    weights: list[xla.Buffer]
    taken: list[Node]


def _plan(artifact: Artifact, taken: Sequence[Node], given: Sequence[Node], library: Library | None) -> _Plan:
    program = artifact.compiled.program
    # The checks come first, so that they see the whole graph.
    checked = checks.with_checks(program.graph, artifact.compiled.chip.infinities_become_nan, False)
    outputs, count = checked.graph.outputs, len(program.graph.outputs)
    whole = Graph(checked.graph.inputs, [*outputs[:count], *given, *outputs[count:]])
    inputs = {node: ops.parameter(node.type) for node in taken}
    graph = rewrite.substitute(whole, [*whole.inputs, *inputs.values()], inputs)
    read = [node for node in taken if graph.users[inputs[node]] or inputs[node] in graph.output_set]
    graph = Graph([*whole.inputs, *(inputs[node] for node in read)], graph.outputs)
    fixed = program.indices(Role.WEIGHT)
    host = HostProgram(checked._replace(graph=graph), fixed, aliases=program.aliases, library=library)
    return _Plan(host, host.prepare(artifact.weights({})), read)


@dataclass
class _Reusing:
    """One execution of a plan."""

    plan: _Plan
    taken: list[xla.Buffer]
    given: list[int]  # Value numbers.
    kept: dict[int, xla.Buffer]
    stochastic = False

    @property
    def separated(self) -> Mapping[int, Weight]:
        return {}

    def run(
        self, arguments: list[xla.Buffer], exchange: Exchange | None
    ) -> tuple[list[xla.Buffer], Sequence[Check]]:
        plan = self.plan
        outputs, fired = plan.host.run([*arguments, *self.taken, *plan.weights], exchange)
        count = len(outputs) - len(self.given)
        self.kept.update(zip(self.given, outputs[count:], strict=True))
        return outputs[:count], fired


class Products:
    """The products that the current step has kept, by value number. Equal numbers mean equal values."""

    def __init__(self, simulation: Simulation) -> None:
        self._is_possible, self._is_keeping = not simulation.shapes_only, False
        self._kept: dict[int, xla.Buffer] = {}
        self._inputs: dict[int, tuple[int, weakref.ref]] = {}  # By `id`, with the array's slot.
        self._numbers: dict[Hashable, int] = {}
        self._slots: dict[int, int] = {}  # By value number, a bit for each input that it depends on.
        self._products: dict[Hashable, dict[Node, int]] = {}
        self._plans: dict[tuple, _Plan] = {}

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Keep the products of the graphs that this block executes, until `end_step`."""
        self._is_keeping = self._is_possible
        try:
            yield
        finally:
            self._is_keeping = False

    def end_step(self) -> None:
        self._kept, self._inputs = {}, {}
        if len(self._products) + len(self._plans) > _MOST_PLANS:
            self._numbers, self._slots, self._products, self._plans = {}, {}, {}, {}

    def computation(
        self, artifact: Artifact, arrays: Sequence[xla.Buffer], library: Library | None
    ) -> Computation | None:
        """Return how to execute a graph on these inputs, or None if it takes and keeps nothing."""
        if not self._kept and not self._is_keeping:
            return None
        self._forget_freed_inputs()
        room = _MOST_BYTES - sum(x.nbytes for x in self._kept.values()) if self._is_keeping else 0
        if room:
            self._give_slots(arrays)
        inputs = tuple([self._inputs.get(id(array), (None,))[0] for array in arrays])
        if (products := self._products.get((artifact, inputs))) is None:
            products = self._products[artifact, inputs] = self._numbered(artifact, inputs)
        taken, given = {}, {}
        for node, number in products.items():
            if number in self._kept:
                taken[node] = self._kept[number]
            elif (room := room - node.type.nbytes) > 0:
                given[node] = number
        if not taken and not given:
            return None
        key = artifact, tuple(taken), tuple(given), library
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = _plan(*key)
        return _Reusing(plan, [taken[node] for node in plan.taken], list(given.values()), self._kept)

    def _forget_freed_inputs(self) -> None:
        """No later graph can take a product of a freed array, and a program may never end its step."""
        freed = [key for key, (_, array) in self._inputs.items() if array() is None]
        if slots := sum(1 << self._inputs.pop(key)[0] for key in freed):
            self._kept = {number: x for number, x in self._kept.items() if not self._slots[number] & slots}

    def _give_slots(self, arrays: Sequence[xla.Buffer]) -> None:
        """The lowest free slot comes first, so that a loop meets the same numbers again."""
        used = {slot for slot, _ in self._inputs.values()}
        free = (slot for slot in itertools.count() if slot not in used)
        for array in arrays:
            if id(array) not in self._inputs:
                self._inputs[id(array)] = next(free), weakref.ref(array)

    def _numbered(self, artifact: Artifact, inputs: Sequence[int | None]) -> dict[Node, int]:
        """Number the products that depend only on inputs with a slot."""
        program, numbers = artifact.compiled.program, dict[Node, int]()

        def number(node: Node, key: Hashable, slots: int) -> None:
            numbers[node] = self._numbers.setdefault(key, len(self._numbers))
            self._slots[numbers[node]] = slots

        constants = (artifact.neff.digests[each.name] for each in program.parameters[len(inputs) :])
        for node, name in zip(program.graph.inputs, [*inputs, *constants], strict=True):
            if name is not None:
                number(node, (name, node.type), 1 << name if isinstance(name, int) else 0)
        for node in program.graph.nodes:
            if node.op == "rng" or ops.is_runtime_op(node) or not all(x in numbers for x in node.operands):
                continue
            operands, regions = [numbers[x] for x in node.operands], map(printer.fingerprint, node.regions)
            slots = reduce(operator.or_, map(self._slots.__getitem__, operands), 0)
            number(node, (node.op, node.type, *node.attrs.items(), *regions, *operands), slots)
        return {node: each for node, each in numbers.items() if node.op in ops.MATRIX and node.size}
