"""Split a graph at its collectives, NKI kernels and custom operators, and let XLA build the segments between.

XLA cannot run those operators, so they are called runtime operators.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from localneuron.errors import NotBuiltError
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node, reachable
from localneuron.graph.types import NUMPY_TYPES
from localneuron.host import cpu, xla
from localneuron.host.fusion_barriers import add_fusion_barriers
from localneuron.host.interpreter import Run
from localneuron.host.offsets import with_shared_slices
from localneuron.host.precision import with_fast_roundings
from localneuron.status import NrtError, Status

Runner = Callable[[list[np.ndarray]], list[np.ndarray]]


def _out_of_bounds(text: str, **note: Any) -> NrtError:
    what = "failed to run scatter/gather (indirect memory copy), due to out-of-bound access"
    return NrtError(Status.OOB, f"Failed to execute the model status={Status.OOB}: {what}: {text}", **note)


def _runner(node: Node, infinities_become_nan: bool) -> Runner:
    """Return a function that computes an NKI kernel or a custom operator, and only reads its arguments.

    Passes may have changed the node's types, so the results are converted to them.
    """
    compute: Runner
    if node.attrs["call_target_name"] == ops.KERNEL:
        from localneuron.kernels.node import kernel_runner

        compute = kernel_runner(
            node, transposes_spread_nan=infinities_become_nan, out_of_bounds=_out_of_bounds
        )
    else:
        from localneuron.host.cpp.library import run_node

        compute = partial(run_node, node)

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        results = zip(compute(arrays), node.result_types, strict=True)
        return [np.asarray(x, NUMPY_TYPES[type.dtype], order="C") for x, type in results]

    return run


OVERWRITING = frozenset({"all_reduce", "collective_broadcast", "reduce_scatter"})
_VIEWS = frozenset({"broadcast_in_dim", "reshape", "transpose"})


class Exchange(Protocol):
    """Performs the collectives of one execution."""

    def begin(self, count: int) -> None:
        """Announce that `count` collectives follow."""

    def perform(self, node: Node, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Run one collective. One that is in `OVERWRITING` may overwrite `arrays`."""


@dataclass
class _Step:
    inputs: list[Node]
    outputs: list[Node]
    runtime_op: Node | None = None  # A collective or a kernel. Any other step has an executable.
    aliases: dict[int, int] = field(default_factory=dict)
    executable: Run | None = None
    spent: set[Node] = field(default_factory=set)  # The inputs that no later step needs.


def _levels(graph: Graph) -> dict[Node, int]:
    """Number the segment that computes each node. A runtime operator counts with the segment before it.

    Runtime operators are grouped unless one needs another's result. Other nodes stay in program order if they
    can: moved earlier, an optimizer's first operators would each leave a copy of the model behind.
    """
    needs = dict.fromkeys(graph.inputs, 0)
    levels, runtime_op = dict[Node, int](), -1
    for node in graph.nodes:
        needs[node] = max((needs[x] for x in node.operands), default=0)
        levels[node] = runtime_op + 1
        if ops.is_runtime_op(node):
            levels[node] = runtime_op = max(runtime_op, needs[node])
            needs[node] = runtime_op + 1
    for node in reversed(graph.nodes):
        if not ops.is_runtime_op(node):
            levels[node] = min([levels[node], *(levels[user] for user in graph.users[node])])
    return {node: levels[node.producer] for node in graph.nodes}


def _repeated(graph: Graph) -> set[Node]:
    """Find the constants and views, which each segment recomputes because storing them costs more."""
    constant: set[Node] = set()
    for node in graph.nodes:
        if not ops.is_runtime_op(node) and node.op != "rng" and constant.issuperset(node.operands):
            constant.add(node)
    return constant | {node for node in graph.nodes if node.op in _VIEWS}


def _plan(graph: Graph) -> list[_Step]:
    levels, repeated = _levels(graph), _repeated(graph)
    runtime_ops = list(filter(ops.is_runtime_op, graph.nodes))
    last = levels[runtime_ops[-1]] + 1
    given = {*graph.inputs, *(node for node in graph.nodes if ops.is_runtime_op(node.producer))}
    wanted: list[dict[Node, None]] = [{} for _ in range(last + 1)]

    def want(nodes: Sequence[Node], level: int) -> None:
        for node in nodes:
            if node not in given:
                wanted[level if node in repeated else levels[node]][node] = None

    def is_stored(node: Node, level: int) -> bool:
        return node in given or (node not in repeated and levels[node] < level)

    want(graph.outputs, last)
    steps = []
    for level in range(last, -1, -1):
        while runtime_ops and levels[runtime_ops[-1]] == level:
            node = runtime_ops.pop()
            steps.append(_Step(list(node.operands), graph.users[node] if node.is_tuple else [node], node))
            want(node.operands, level)
        if outputs := sorted(wanted[level], key=lambda node: node.serial):
            behind = reachable(outputs, lambda node, at=level: is_stored(node, at))  # type: ignore[misc]
            steps.append(_Step([node for node in behind if is_stored(node, level)], outputs))
            want(steps[-1].inputs, level)
    return steps[::-1]


def _graph_of(step: _Step) -> Graph:
    new = {node: ops.parameter(node.type) for node in step.inputs}
    inputs = list(new.values())
    for node in reachable(step.outputs, new.__contains__):
        if node not in new:
            new[node] = node.clone([new[x] for x in node.operands])
    return Graph(inputs, [new[node] for node in step.outputs])


def build_executable(graph: Graph, aliases: Mapping[int, int] | None) -> xla.Executable:
    """Build a graph that has no runtime operators. The executable may give extra outputs."""
    graph, processor = with_fast_roundings(add_fusion_barriers(graph)), cpu.processor()
    executable = xla.Executable(with_shared_slices(graph, processor) if processor else graph, aliases)
    executable.keep_memory_between_calls()
    return executable


class SegmentedExecutable:
    """Runs a graph that has runtime operators, as an `xla.Executable` runs one that has none."""

    def __init__(
        self,
        graph: Graph,
        aliases: Mapping[int, int],
        infinities_become_nan: bool,
        build: Callable[[Graph, Mapping[int, int]], Run],
    ) -> None:
        self._graph, self._steps = graph, _plan(graph)
        self._collectives = sum(node.op in ops.COLLECTIVES for node in graph.nodes)
        self._kernels = {
            node: _runner(node, infinities_become_nan) for node in graph.nodes if ops.is_kernel(node)
        }
        self._borrowed = set(graph.inputs) - {graph.inputs[position] for position in aliases.values()}
        made_by = {node: number for number, step in enumerate(self._steps) for node in step.outputs}
        last_use = {node: number for number, step in enumerate(self._steps) for node in step.inputs}
        last_use |= dict.fromkeys(graph.outputs, len(self._steps))
        for index, position in aliases.items():
            new, old = graph.outputs[index], graph.inputs[position]
            if new in made_by and last_use.get(old, 0) <= made_by[new]:
                step = self._steps[made_by[new]]
                if step.runtime_op is None:
                    step.inputs += [] if last_use.get(old) == made_by[new] else [old]
                    step.aliases[step.outputs.index(new)] = step.inputs.index(old)
                    last_use[old] = made_by[new]
        for number, step in enumerate(self._steps):
            step.spent = {node for node in step.inputs if last_use[node] == number}
            if step.runtime_op is None:
                step.executable = build(_graph_of(step), step.aliases)

    def __call__(self, arguments: Sequence[xla.Buffer], exchange: Exchange | None) -> list[xla.Buffer]:
        if exchange is None and self._collectives:
            raise NotBuiltError(
                "A graph with collectives runs only as a step of a torch_xla job",
                cause="here it has no other ranks to exchange data with",
            )
        if exchange is not None and self._collectives:
            exchange.begin(self._collectives)
        values = dict(zip(self._graph.inputs, arguments, strict=True))
        for step in self._steps:
            if step.executable:
                values.update(
                    zip(step.outputs, step.executable([values[x] for x in step.inputs]), strict=False)
                )
            elif step.runtime_op in self._kernels:
                values.update(self._computed(step, values))
            else:
                assert exchange is not None
                values.update(self._exchanged(step, values, exchange))
            for node in step.spent:
                del values[node]
        # Each output is a buffer of its own, since a later step may overwrite it.
        taken, outputs = set(self._graph.inputs), []
        for node in self._graph.outputs:
            outputs.append(_copy(values[node], node) if node in taken else values[node])
            taken.add(node)
        return outputs

    def _computed(self, step: _Step, values: Mapping[Node, xla.Buffer]) -> dict[Node, xla.Buffer]:
        node = step.runtime_op
        assert node is not None
        results = self._kernels[node]([xla.memory_of(values[x], x.type) for x in step.inputs])
        return {x: xla.owned_copy(results[x.attrs["index"] if node.is_tuple else 0]) for x in step.outputs}

    def _exchanged(
        self, step: _Step, values: Mapping[Node, xla.Buffer], exchange: Exchange
    ) -> dict[Node, xla.Buffer]:
        node, free = step.runtime_op, step.spent - self._borrowed
        assert node is not None
        buffers = []
        for x in step.inputs:
            buffers.append(_copy(values[x], x) if node.op in OVERWRITING and x not in free else values[x])
            free.discard(x)
        arrays = [xla.memory_of(buffer, x.type) for buffer, x in zip(buffers, step.inputs, strict=True)]
        results = exchange.perform(node, arrays)

        def result(index: int) -> xla.Buffer:
            is_in_place = node.op in OVERWRITING and results[index] is arrays[index]
            return buffers[index] if is_in_place else xla.owned_copy(results[index])

        return {output: result(output.attrs["index"] if node.is_tuple else 0) for output in step.outputs}


def _copy(buffer: xla.Buffer, node: Node) -> xla.Buffer:
    return xla.owned_copy(xla.memory_of(buffer, node.type))
