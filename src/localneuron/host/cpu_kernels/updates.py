"""A CPU kernel for an optimizer's update of one weight, and the pass that fuses it.

XLA makes one pass over memory for each of the weight and its states, and does not vectorize a short last
dimension, such as a convolution's taps. This kernel makes a single flat pass, in place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from localneuron.graph.ir import Graph, Node
from localneuron.host.cpu_kernels.base import cpu_kernel_of
from localneuron.host.cpu_kernels.elementwise import Elementwise
from localneuron.host.cpu_kernels.fusion import FLOATS, Region, is_elementwise, merged
from localneuron.host.cpu_kernels.llvm import Function, Value
from localneuron.host.cpu_kernels.packing import Pack, PackTaps
from localneuron.host.cpu_kernels.vectors import Processor

_FEWEST_ELEMENTS = 2
_FEWEST_NODES = 2
_MOST_NODES = 40  # With two operands each, they stay within a kernel's number of buffers.


@dataclass(frozen=True)
class Update(Elementwise):
    """Computes a formula of one long row, in place."""

    unread: int  # The operands after the formula's, which only make the kernel wait for them.

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        inputs = len(self.formula.inputs)
        return super().write_task(code, [*buffers[:inputs], *buffers[inputs + self.unread :]], task, threads)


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
        call = Update(processor, 1, formula, len(after)).node([*inputs, *after], *(x.type for x in exits))
        positions = tuple(None if x is None else inputs.index(x) for x in overwritten)
        call = call.clone(call.operands, output_operand_aliases=_Overwrites(positions))
        return dict(zip(exits, call.results(), strict=True))

    return merged(graph, regions, build) if regions else graph
