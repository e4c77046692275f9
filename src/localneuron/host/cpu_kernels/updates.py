"""A CPU kernel for an optimizer's update of one weight, and the pass that fuses it.

XLA makes one pass over memory for each of the weight and its states, and does not vectorize a short last
dimension, such as a convolution's taps. This kernel makes a single flat pass, in place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.host.cpu_kernels.base import CpuKernel, cpu_kernel_of
from localneuron.host.cpu_kernels.formula import Formula, VectorWriter
from localneuron.host.cpu_kernels.fusion import FLOATS, Region, is_elementwise, merged
from localneuron.host.cpu_kernels.llvm import Function, Value
from localneuron.host.cpu_kernels.packing import Pack, PackTaps
from localneuron.host.cpu_kernels.vectors import Processor

_FEWEST_ELEMENTS = 2
_FEWEST_NODES = 2
_MOST_IN_ONE_TASK, _TASKS_OF_A_THREAD = 2**13, 8
_MOST_NODES = 40  # With two operands each, they stay within a kernel's number of buffers.


@dataclass(frozen=True)
class Update(CpuKernel):
    """Computes a formula of one row, in place. The row's length is an operand, so weights share the code.

    The formula's operands come first, then the length, and then those that are `unread`.
    """

    formula: Formula
    unread: int  # They only make the kernel wait.
    is_parallel: bool

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        formula, lanes, zero = self.formula, self.processor.lanes, code.constant(0)
        inputs, tasks = len(formula.inputs), threads * _TASKS_OF_A_THREAD if self.is_parallel else 1
        length = buffers[inputs].load("i64")
        buffers = [*buffers[:inputs], *buffers[inputs + 1 + self.unread :]]
        scalars = VectorWriter(formula, buffers, self.processor, zero, zero, None)
        for number in (n for n, term in enumerate(formula.terms) if not term.varies_along_rows):
            scalars.value(number)

        def store(column: Value, count: Value | None) -> None:
            place = VectorWriter(formula, buffers, self.processor, zero, column, count)
            place.known = dict(scalars.known)
            place.store_all()

        vectors = length // lanes
        first, end = (vectors * number // tasks * lanes for number in (task, task + 1))
        with code.when(first < end):
            for step in code.range(end - first, lanes):
                store(first + step, None)
        with code.when(task.equals(tasks - 1) & (end < length)):
            store(end, length - end)
        return tasks


@dataclass(frozen=True)
class _Overwrites:
    """The attribute that tells XLA which operand's memory each result takes."""

    operands: tuple[int | None, ...]

    def __str__(self) -> str:
        indices = range(len(self.operands)) if len(self.operands) > 1 else [""]
        aliases = (
            f"#stablehlo.output_operand_alias<output_tuple_indices = [{index}], operand_index = {operand}, "
            "operand_tuple_indices = []>"
            for index, operand in zip(indices, self.operands, strict=True)
            if operand is not None
        )
        return f"[{', '.join(aliases)}]"


def _is_flat(node: Node) -> bool:
    """Whether `node` is elementwise, and each of its operands is whole or a single number."""
    if node.is_tuple or node.size < _FEWEST_ELEMENTS or not is_elementwise(node):
        return False
    return all(x.op != "broadcast_in_dim" or x.operands[0].size == 1 for x in node.operands)


def _last_operators(graph: Graph) -> list[list[Node]]:
    """Find the connected sets of flat operators whose values nothing else uses but the graph's outputs."""
    sets: dict[Node, list[Node]] = {}
    for node in reversed(graph.nodes):
        if _is_flat(node) and all(user in sets for user in graph.users[node]):
            others = {id(sets[user]): sets[user] for user in graph.users[node]}.values()
            if len(joined := [node, *(x for other in others for x in other)]) <= _MOST_NODES:
                sets.update(dict.fromkeys(joined, joined))
    return [sorted(nodes, key=lambda x: x.serial) for nodes in {id(x): x for x in sets.values()}.values()]


def fuse_updates(graph: Graph, processor: Processor, aliases: Mapping[int, int]) -> Graph:
    """Fuse the operators that compute the outputs in `aliases`, each of which overwrites an input."""
    old = {graph.outputs[output]: graph.inputs[position] for output, position in aliases.items()}
    regions = {}
    for nodes in _last_operators(graph):
        region = Region(graph, nodes, 1, nodes[0].size)
        is_update = len(nodes) >= _FEWEST_NODES and any(x in old for x in nodes)
        if is_update and all(x.dtype in FLOATS for x in region.exits):
            regions[nodes[-1]] = region

    def build(region: Region, new: Mapping[Node, Node]) -> dict[Node, Node]:
        formula, inputs, exits = region.formula(new, None)
        overwritten = [old[x] if x in old and old[x] in inputs else None for x in exits]
        # XLA copies a weight first, unless it can tell that the backward pass has already read it.
        readers = [user for x in overwritten if x is not None for user in graph.users[x] if user in new]
        after = [new[x] for x in readers if isinstance(cpu_kernel_of(x), Pack | PackTaps)][1:][-1:]
        of_any_length = Formula(0, tuple(term._replace(rows=()) for term in formula.terms), formula.results)
        kernel = Update(processor, of_any_length, len(after), region.columns > _MOST_IN_ONE_TASK)
        call = kernel.node([*inputs, ops.full((), region.columns, "i64"), *after], *(x.type for x in exits))
        positions = tuple(None if x is None else inputs.index(x) for x in overwritten)
        call = call.clone(call.operands, output_operand_aliases=_Overwrites(positions))
        return dict(zip(exits, call.results(), strict=True))

    return merged(graph, regions, build) if regions else graph
