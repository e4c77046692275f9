"""Move the operators around a routine into it, so that what lies between them is never stored."""

from collections.abc import Mapping
from dataclasses import replace

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.host.cpu_kernels.attention import Attention
from localneuron.host.cpu_kernels.choose import Chooser, is_candidate
from localneuron.host.cpu_kernels.formula import Summing, Term
from localneuron.host.cpu_kernels.product import Product
from localneuron.host.cpu_kernels.regions import FLOATS, Region, is_elementwise, is_row_reduction, merged
from localneuron.host.cpu_kernels.routine import routine_of
from localneuron.host.cpu_kernels.rowwise import Rowwise
from localneuron.host.cpu_kernels.vectors import Processor
from localneuron.host.tiling import is_stacked_matmul

_FEWEST_ELEMENTS, _FEWEST_COLUMNS = 2**15, 32  # Of a reduction that is worth a routine.
_MOST_STORED = 2


def _stored(region: Region) -> int | None:
    """How many whole matrices it would store. None if it cannot store them."""
    exits, origins = region.exits, set()
    for x in exits:
        while x.op == "reshape" and x.operands[0] in region.nodes:
            x = x.operands[0]
        origins.add(x)
    return sum(x.size > region.rows for x in origins) if all(x.dtype in FLOATS for x in exits) else None


def _best(regions: list[Region]) -> Region | None:
    """The largest that stores one matrix. Or two, if XLA would have stored the second for its users too."""
    last = regions[-1]
    users = last.graph.users[last.nodes[-1]]
    if (_stored(last) or 0) == _MOST_STORED and all(user.op == "custom_call" for user in users):
        return last
    return next((region for region in reversed(regions) if _stored(region) == 1), None)


def _seed(graph: Graph, reduction: Node) -> Region:
    """The square in a norm belongs to the reduction."""
    x = reduction.operands[0]
    is_own = is_elementwise(x) and x.op == "multiply" and graph.users[x] == [reduction]
    return Region(graph, [x if is_own else reduction], reduction.size, x.shape[-1])


def is_large_reduction(node: Node) -> bool:
    if not is_row_reduction(node):
        return False
    return node.operands[0].size >= _FEWEST_ELEMENTS and node.operands[0].shape[-1] >= _FEWEST_COLUMNS


def fuse_formulas(graph: Graph, processor: Processor) -> Graph:
    regions: dict[Node, Region] = {}
    taken: set[Node] = set()

    def take(start: Region, reduces: bool) -> None:
        region = None if start.nodes[0] in taken else _best(list(start.growing(taken, reduces)))
        if region and (not reduces or any(map(is_row_reduction, region.nodes))):
            regions[region.nodes[-1]] = region
            taken.update(region.nodes)

    for node in filter(is_large_reduction, graph.nodes):
        take(_seed(graph, node), reduces=True)
    for node in reversed(graph.nodes):  # Where two meet, the later one goes on.
        if isinstance(routine := routine_of(node), Summing):
            columns = routine.formula.columns
            take(Region(graph, [node], node.size // columns, columns), reduces=False)

    def build(region: Region, new: Mapping[Node, Node]) -> dict[Node, Node]:
        first = region.nodes[0]
        summing = routine_of(first)
        formula, inputs, exits = region.formula(new, first if summing else None)
        types = {number: x.type for x, number in exits.items()}
        if isinstance(summing, Summing):
            node = replace(summing, formula=formula).node([*new[first].operands, *inputs], *types.values())
        else:
            node = Rowwise(processor, region.rows, formula).node(inputs, *types.values())
        results = node.results()
        return {x: ops.reshape(results[number], x.shape) for x, number in exits.items()}

    return merged(graph, regions, build)


def _attention_from(graph: Graph, scores: Node) -> Region | None:
    """Everything up to and with the second matmul, if nothing else needs any of it."""
    columns = scores.shape[-1]
    *_, region = Region(graph, [scores], scores.size // columns, columns).growing((), reduces=True)
    weights = region.nodes[-1]
    if region.exits != [weights] or weights in graph.output_set or len(graph.users[weights]) != 1:
        return None
    (mixed,) = graph.users[weights]
    is_matmul = is_stacked_matmul(mixed) and is_candidate(mixed) and mixed.operands[0] is weights
    return (
        region
        if is_matmul and (weights.size, weights.shape[-2:]) == (scores.size, scores.shape[-2:])
        else None
    )


def fuse_attention(graph: Graph, chooser: Chooser) -> Graph:
    regions: dict[Node, Region] = {}
    for node in graph.nodes:
        may_score = is_stacked_matmul(node) and node.rank > 2 and node not in regions and is_candidate(node)
        if may_score and (region := _attention_from(graph, node)):
            regions[graph.users[region.nodes[-1]][0]] = region

    def build(region: Region, new: Mapping[Node, Node]) -> dict[Node, Node]:
        scores, (mixed,) = region.nodes[0], graph.users[region.nodes[-1]]
        first, second = chooser.matmul(new[scores], None), chooser.matmul(new[mixed], None)
        scoring, mixing = (None if node is None else routine_of(node) for node in (first, second))
        if (
            first is None
            or second is None
            or not isinstance(scoring, Product)
            or not isinstance(mixing, Product)
        ):
            return {}
        formula, inputs, _ = region.formula(new, scores)
        # The weights are stored in the type that the second product reads.
        terms = (*formula.terms, Term("convert", mixing.input_dtype, (formula.results[0].term,)))
        formula = replace(formula, terms=terms, results=(formula.results[0]._replace(term=len(terms) - 1),))
        attention = Attention(scoring.processor, scoring, formula, mixing)
        return {mixed: attention.node([*first.operands, second.operands[1], *inputs], mixed.type)}

    return merged(graph, regions, build) if regions else graph
