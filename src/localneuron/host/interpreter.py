"""Run a graph operator by operator on a library's prebuilt kernels, so that nothing has to be built first.

XLA builds only what the library has no kernel for, and the regions that are large enough to repay it.
"""

import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Protocol, TypeVar

from localneuron.errors import HostError
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.types import TensorType
from localneuron.host import cpu, regions, xla
from localneuron.host.regions import Region
from localneuron.host.workers import in_parallel

Value = Any  # One of the library's tensors.
Kernel = Callable[..., Value]  # From an operator's operands to its result, or to a list of several.
Run = Callable[[Sequence[xla.Buffer]], list[xla.Buffer]]
_T = TypeVar("_T")

_FEWEST_WRITES_OF_A_SCAN = 128
_UPDATES = frozenset({"dynamic_update_slice", "scatter"})


class Library(Protocol):
    """Prebuilt kernels that compute as the device does. A front end supplies its framework's."""

    def kernel(self, node: Node) -> Kernel | None:
        """Return the kernel for `node`, if there is one.

        It may return a view of an operand. That of an operator in `_UPDATES` overwrites its first.
        """

    def copy(self, value: Value) -> Value: ...

    def from_buffer(self, buffer: xla.Buffer, type: TensorType) -> Value: ...

    def to_buffer(self, value: Value, type: TensorType) -> xla.Buffer:
        """Return a buffer with `value`, which may share its memory."""

    def origin(self, value: Value) -> xla.Buffer | None:
        """Return the buffer for which `from_buffer` gave this very value, if there is one."""

    def changes_settings(self) -> bool:
        """Whether `run` must change the process's settings for a while, which the program could see."""

    def run(self, compute: Callable[[], _T]) -> _T:
        """Call `compute`, which uses the library, apart from all that the program has set for it."""


# A region's code lasts as long as some graph that has the region.
_built: weakref.WeakValueDictionary[Hashable, Run] = weakref.WeakValueDictionary()


def _build_all(wanted: Collection[Region], build: Callable[[Graph], Run]) -> dict[Hashable, Run]:
    """Return the code of each region by its signature, and build what is missing on all threads."""
    host = cpu.processor(), cpu.has_bf16_instructions()
    distinct = {region.signature: region for region in wanted}
    found = {signature: run for signature in distinct if (run := _built.get((signature, host)))}
    missing = {key: partial(build, region.graph()) for key, region in distinct.items() if key not in found}
    for signature, run in zip(missing, in_parallel(missing.values(), xla.build_thread_count()), strict=True):
        found[signature] = _built[signature, host] = run
    return found


def _region_kernel(region: Region, run: Run, library: Library) -> Kernel:
    inputs, root = [x.type for x in region.inputs], region.root
    outputs, is_tuple = root.result_types, root.is_tuple

    def kernel(*values: Value) -> Value:
        results = list(map(library.from_buffer, run(list(map(library.to_buffer, values, inputs))), outputs))
        return results if is_tuple else results[0]

    return kernel


_scans = weakref.WeakKeyDictionary[Graph, bool]()


def is_unrolled_scan(graph: Graph) -> bool:
    """Whether a graph writes so many slices that a kernel for each would take longer than any use of it."""
    if graph not in _scans:
        writes = sum(node.op == "dynamic_update_slice" for node in graph.nodes)
        _scans[graph] = writes >= _FEWEST_WRITES_OF_A_SCAN and not any(map(ops.is_runtime_op, graph.nodes))
    return _scans[graph]


class _Plan:
    """A graph as a list of kernel calls, which free each value after its last use."""

    def __init__(
        self, graph: Graph, library: Library, build: Callable[[Graph], Run], owned: Collection[Node] = ()
    ) -> None:
        """`owned` are the inputs that nobody else refers to, and that may thus be overwritten."""
        self._graph, self._library, self._build, self._owned = graph, library, build, owned
        chosen = regions.worth_building(graph)
        kernels: dict[Node, Kernel] = {}
        calls, needed = [], set(graph.outputs)
        for node in reversed(graph.nodes):
            if node not in needed:
                continue
            if node not in chosen:
                if kernel := self._kernel(node, needed):
                    kernels[node] = kernel
                else:
                    chosen[node] = regions.alone(node)
            operands = chosen[node].inputs if node in chosen else node.operands
            calls.append((node, operands, [x for x in operands if x not in needed]))
            needed.update(operands)
        built = _build_all([chosen[node] for node, _, _ in calls if node in chosen], build) if chosen else {}
        slots = {node: slot for slot, node in enumerate([*graph.inputs, *graph.nodes])}
        self._calls = [
            (
                kernels.get(node) or _region_kernel(chosen[node], built[chosen[node].signature], library),
                [slots[x] for x in operands],
                slots[node],
                [slots[x] for x in spent],
            )
            for node, operands, spent in reversed(calls)
        ]
        self._results, self._temporaries = [slots[x] for x in graph.outputs], len(graph.nodes)

    def _kernel(self, node: Node, needed_later: Collection[Node]) -> Kernel | None:
        if node.op == "result":
            return itemgetter(node.attrs["index"])
        if node.op == "while":
            return self._loop(node)
        kernel = self._library.kernel(node)
        if kernel is None or node.op not in (*_UPDATES, "slice"):
            return kernel
        target, copy = node.operands[0], self._library.copy
        is_own = target.op in _UPDATES or target in self._owned
        if node.op == "slice":
            # A scan reads a part of the buffer that it goes on to overwrite. And as a view, a small output
            # would keep a whole tensor until the end.
            return (lambda x: copy(kernel(x))) if is_own or node in self._graph.output_set else kernel
        if (
            is_own
            and target not in needed_later
            and sum(x.op != "slice" for x in self._graph.users[target]) == 1
        ):
            return kernel
        return lambda x, *rest: kernel(copy(x), *rest)

    def _loop(self, node: Node) -> Kernel:
        (condition, body), library, carried = node.regions, self._library, len(node.result_types)
        # A buffer that each iteration only updates is copied once, and then written in place.
        updated = [
            slot
            for slot, x in enumerate(body.outputs)
            if x.op in _UPDATES and x.operands[0] is body.inputs[slot] and _is_used_once(body, x)
        ]
        test = _Plan(condition, library, self._build)
        step = _Plan(body, library, self._build, {body.inputs[slot] for slot in updated})

        def kernel(*operands: Value) -> list[Value]:
            state = [library.copy(x) if slot in updated else x for slot, x in enumerate(operands)]
            while test(state[:])[0]:
                state[:carried] = step(state[:])
            return state[:carried]

        return kernel

    def __call__(self, values: list[Value]) -> list[Value]:
        """Compute the outputs. This takes over the list of inputs."""
        values += [None] * self._temporaries
        for kernel, operands, result, spent in self._calls:
            values[result] = kernel(*[values[slot] for slot in operands])
            for slot in spent:
                values[slot] = None
        return [values[slot] for slot in self._results]


def _is_used_once(graph: Graph, node: Node) -> bool:
    return len(graph.users[node]) + (node in graph.output_set and graph.outputs.count(node)) == 1


class Interpreted:
    """Runs a graph that has no runtime operators, as an `xla.Executable` does."""

    def __init__(
        self, graph: Graph, aliases: Mapping[int, int] | None, library: Library, build: Callable[[Graph], Run]
    ) -> None:
        """A call consumes the inputs in `aliases`. `build` makes machine code for a region."""
        self._library, self._consumed = library, sorted((aliases or {}).values())
        self._inputs, self._outputs = ([x.type for x in nodes] for nodes in (graph.inputs, graph.outputs))
        self._plan, self._is_handed_over = _Plan(graph, library, build), False
        # A graph with no operators, by which XLA takes those buffers from the caller as built code would.
        same = [ops.parameter(self._inputs[position]) for position in self._consumed]
        self._take = xla.Executable(Graph(same, same), {i: i for i in range(len(same))}) if same else list

    def __call__(self, arguments: Sequence[xla.Buffer]) -> list[xla.Buffer]:
        try:
            return self._library.run(lambda: self._compute(arguments))
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, HostError):
                raise
            raise xla.compute_error(error) from error

    def _compute(self, arguments: Sequence[xla.Buffer]) -> list[xla.Buffer]:
        library = self._library
        spares, self._is_handed_over = self._is_handed_over, False
        values = self._plan(
            list(map(library.from_buffer, arguments if spares else self._taken(arguments), self._inputs))
        )
        # A later step may overwrite an output, so each has memory of its own, which XLA owns.
        outputs, shared = [], set(map(id, arguments))
        for index, type in enumerate(self._outputs):
            value, values[index] = values[index], None
            buffer = library.origin(value)
            if buffer is None or id(buffer) in shared:
                buffer = library.to_buffer(value, type)
                buffer = xla.owned_copy(xla.memory_of(buffer, type))
            shared.add(id(buffer))
            outputs.append(buffer)
        return outputs

    def _taken(self, arguments: Sequence[xla.Buffer]) -> list[xla.Buffer]:
        """Nothing else refers to a consumed input, so its memory goes after its last use."""
        taken = dict(zip(self._consumed, self._take([arguments[i] for i in self._consumed]), strict=True))
        return [taken.get(position, buffer) for position, buffer in enumerate(arguments)]

    def hand_over(self, inputs: Sequence[xla.Buffer]) -> list[xla.Buffer]:
        """Consume `inputs` now, and return the buffers to give to the next call, which will spare them."""
        spared, self._is_handed_over = self._taken(inputs), True
        return spared
