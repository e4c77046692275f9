"""Fuse the operators around a CPU kernel into it, so that their intermediate values are never stored."""

import heapq
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.host.attention_tiling import is_stacked_matmul
from localneuron.host.cpu_kernels import views
from localneuron.host.cpu_kernels.base import cpu_kernel_of
from localneuron.host.cpu_kernels.formula import SUMS, EpilogueKernel, Formula, Result, Term
from localneuron.host.cpu_kernels.matmul import Matmul
from localneuron.host.cpu_kernels.rowwise import FusedAttention, RowReduction
from localneuron.host.cpu_kernels.selection import KernelSelector, is_candidate
from localneuron.host.cpu_kernels.vectors import FUNCTIONS, ON_TRUTH_VALUES, Processor

FLOATS = ("f32", "bf16")
_MOST_NODES = 64
_MOST_INPUTS = 12
_CHEAP = frozenset({"add", "compare", "convert", "multiply", "subtract"})
_ALIASES = ("broadcast_in_dim", "reshape")


def is_elementwise(node: Node) -> bool:
    if node.op not in FUNCTIONS and node.op != "compare":
        return False
    dtypes = [x.dtype for x in (node, *node.operands)]
    if node.op in ON_TRUTH_VALUES:
        return set(dtypes) == {"i1"}
    if node.op == "compare":
        return dtypes[1] in FLOATS and "TOTALORDER" not in str(node.attrs.get("compare_type"))
    if node.op in ("convert", "select"):
        return node.dtype in FLOATS and dtypes[1] in (*FLOATS, "i1")
    return all(dtype in FLOATS for dtype in dtypes)


def whole_operands(node: Node) -> list[Node]:
    return [x for x in node.operands if x.rank and x.op not in ("broadcast_in_dim", "constant")]


def is_cheap(node: Node) -> bool:
    """Whether to compute `node` again costs less than to store it."""
    return node.op in _CHEAP and len(set(whole_operands(node))) <= 1


def is_row_reduction(node: Node) -> bool:
    if node.op != "reduce" or node.attrs.get("combiner") not in ("add", "maximum", "minimum"):
        return False
    x, start = node.operands
    is_plain = x.dtype == "f32" and ops.splat_value(start) == ops.identity_of(node.attrs["combiner"], "f32")
    return is_plain and node.attrs["dimensions"] == (x.rank - 1,) and x.size > node.size > 0


class Region:
    """Nodes that one formula can compute, in program order. Their other users all come after the last."""

    def __init__(self, graph: Graph, nodes: list[Node], rows: int, columns: int) -> None:
        self.graph, self.nodes, self.rows, self.columns = graph, nodes, rows, columns

    @property
    def exits(self) -> list[Node]:
        inside, graph = set(self.nodes), self.graph
        return [x for x in self.nodes if x in graph.output_set or not inside.issuperset(graph.users[x])]

    def growing(self, taken: Container[Node], reduces: bool) -> Iterator["Region"]:
        """Yield this region, and then each larger one, until its next user cannot be fused."""
        region, waiting = self, [(user.serial, user) for user in set(self.graph.users[self.nodes[0]])]
        heapq.heapify(waiting)
        seen, inputs = {user for _, user in waiting}, set[Node]()
        yield region
        while waiting and len(region.nodes) < _MOST_NODES:
            _, node = heapq.heappop(waiting)
            inputs |= {x for x in node.operands if x not in region.nodes and ops.splat_value(x) is None}
            if node in taken or len(inputs) > _MOST_INPUTS or not region._fits(node, reduces):
                return
            for user in set(self.graph.users[node]) - seen:
                seen.add(user)
                heapq.heappush(waiting, (user.serial, user))
            yield (region := Region(self.graph, [*region.nodes, node], self.rows, self.columns))

    def _fits(self, node: Node, reduces: bool) -> bool:
        if node.op == "reshape" or is_elementwise(node):
            return True
        if reduces and is_row_reduction(node):
            return node.size == self.rows and node.operands[0].shape[-1] == self.columns
        if node.op != "broadcast_in_dim" or node.operands[0].size != self.rows:
            return False
        return views.spread(node).along(range(node.rank)) == views.joined(
            [((self.rows, 1), (self.columns, 0))]
        )

    def formula(
        self, new: Mapping[Node, Node], sums: Node | None, stored: Sequence[Node] = ()
    ) -> tuple[Formula, list[Node], dict[Node, int]]:
        """Return the region's formula, its input buffers as `new` maps them, and each exit's result number.

        `stored` names the exits, where the region's other values are also computed outside it.
        """
        terms, numbers, buffers = [SUMS], dict.fromkeys([sums], 0), list[Node]()

        def add(node: Node, term: Term) -> None:
            numbers[node] = len(terms)
            terms.append(term)

        for node in self.nodes[sums is not None :]:
            operands = node.operands[:1] if node.op == "reduce" else node.operands
            for x in (x for x in operands if x not in numbers):
                if x.dtype != "i1" and (value := ops.splat_value(x)) is not None:
                    add(x, Term("constant", x.dtype, detail=repr(float(value)), varies_along_rows=False))
                else:
                    buffer, term = self._input(new[x], node.size == self.rows and node.op != "reduce")
                    add(x, term)
                    buffers.append(buffer)
            used = tuple(numbers[x] for x in operands)
            if node.op in _ALIASES:
                numbers[node] = used[0]
                continue
            varies = node.op != "reduce" and any(terms[number].varies_along_rows for number in used)
            detail = node.attrs.get("comparison_direction") or node.attrs.get("combiner", "")
            add(node, Term(node.op, node.dtype, used, detail, varies_along_rows=varies))
        exits = {x: Result(numbers[x], x.size > self.rows) for x in stored or self.exits}
        results = tuple(dict.fromkeys(exits.values()))
        return (
            Formula(self.columns, tuple(terms), results),
            buffers,
            {x: results.index(exits[x]) for x in exits},
        )

    def _input(self, x: Node, is_of_row: bool) -> tuple[Node, Term]:
        """Return the stored tensor behind `x`, and the term that reads it."""
        columns, term = 1 if is_of_row else self.columns, Term("input", x.dtype, varies_along_rows=False)
        if x.size == 1:
            return x, term
        for view in views.choices(x):
            axes = views.split(view.along(range(x.rank)), (self.rows, columns))
            if axes is not None and views.stride_of(axes[1]) in (0, 1):
                varies = not is_of_row and views.stride_of(axes[1]) == 1
                return view.stored, term._replace(rows=axes[0], varies_along_rows=varies, start=view.start)
        return x, term._replace(rows=((self.rows, columns),), varies_along_rows=not is_of_row)


Builder = Callable[[Region, Mapping[Node, Node]], Mapping[Node, Node]]


def merged(graph: Graph, regions: Mapping[Node, Region], build: Builder) -> Graph:
    """Rebuild `graph`. At the node that keys a region, `build` gives the replacements for its exits."""
    new = {node: node for node in graph.inputs}
    for node in graph.nodes:
        new[node] = node.clone([new[x] for x in node.operands])
        if region := regions.get(node):
            new.update(build(region, new))
    return Graph(graph.inputs, [new[x] for x in graph.outputs])


_FEWEST_ELEMENTS, _FEWEST_COLUMNS = 2**14, 4  # Of a reduction that is worth a kernel.
_MOST_STORED = 2


def _stored(region: Region) -> int | None:
    """Count the whole matrices that the region would store. Return None if it cannot store their types."""
    exits, origins = region.exits, set()
    for x in exits:
        while x.op == "reshape" and x.operands[0] in region.nodes:
            x = x.operands[0]
        origins.add(x)
    return sum(x.size > region.rows for x in origins) if all(x.dtype in FLOATS for x in exits) else None


def _best(regions: list[Region]) -> Region | None:
    """Choose the largest region that stores one matrix, or two if XLA would store the second anyway."""
    last = regions[-1]
    users = last.graph.users[last.nodes[-1]]
    if (_stored(last) or 0) == _MOST_STORED and all(user.op == "custom_call" for user in users):
        return last
    return next((region for region in reversed(regions) if _stored(region) == 1), None)


def _seed(graph: Graph, reduction: Node) -> Region:
    """Start a region at a reduction, or at the square before it, as in a norm."""
    x = reduction.operands[0]
    is_own = is_elementwise(x) and x.op == "multiply" and graph.users[x] == [reduction]
    return Region(graph, [x if is_own else reduction], reduction.size, x.shape[-1])


def is_large_reduction(node: Node) -> bool:
    if not is_row_reduction(node):
        return False
    return node.operands[0].size >= _FEWEST_ELEMENTS and node.operands[0].shape[-1] >= _FEWEST_COLUMNS


def fuse_formulas(graph: Graph, processor: Processor) -> Graph:
    """Fuse row reductions into kernels of their own, and epilogues into matmuls and convolutions."""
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
        if isinstance(kernel := cpu_kernel_of(node), EpilogueKernel):
            columns = kernel.formula.columns
            take(Region(graph, [node], node.size // columns, columns), reduces=False)

    def build(region: Region, new: Mapping[Node, Node]) -> dict[Node, Node]:
        first = region.nodes[0]
        producer = cpu_kernel_of(first)
        formula, inputs, exits = region.formula(new, first if producer else None)
        types = {number: x.type for x, number in exits.items()}
        if isinstance(producer, EpilogueKernel):
            node = replace(producer, formula=formula).node([*new[first].operands, *inputs], *types.values())
        else:
            node = RowReduction(processor, region.rows, formula).node(inputs, *types.values())
        results = node.results()
        return {x: ops.reshape(results[number], x.shape) for x, number in exits.items()}

    return merged(graph, regions, build)


def _attention_from(graph: Graph, scores: Node) -> Region | None:
    """Return the region from `scores` up to a second matmul, if nothing else uses its values."""
    columns = scores.shape[-1]
    *_, region = Region(graph, [scores], scores.size // columns, columns).growing((), reduces=True)
    weights = region.nodes[-1]
    if region.exits != [weights] or weights in graph.output_set or len(graph.users[weights]) != 1:
        return None
    (mixed,) = graph.users[weights]
    is_matmul = is_stacked_matmul(mixed) and is_candidate(mixed) and mixed.operands[0] is weights
    keeps_shape = (weights.size, weights.shape[-2:]) == (scores.size, scores.shape[-2:])
    return region if is_matmul and keeps_shape else None


def fuse_attention(graph: Graph, processor: Processor) -> Graph:
    selector = KernelSelector(processor, graph)
    regions: dict[Node, Region] = {}
    for node in graph.nodes:
        may_score = is_stacked_matmul(node) and node.rank > 2 and node not in regions and is_candidate(node)
        if may_score and (region := _attention_from(graph, node)):
            regions[graph.users[region.nodes[-1]][0]] = region

    def build(region: Region, new: Mapping[Node, Node]) -> dict[Node, Node]:
        scores, (mixed,) = region.nodes[0], graph.users[region.nodes[-1]]
        first, second = selector.matmul(new[scores]), selector.matmul(new[mixed], ends_in_zero=True)
        if first is None or second is None:
            return {}
        scoring, mixing = cpu_kernel_of(first), cpu_kernel_of(second)
        assert isinstance(scoring, Matmul) and isinstance(mixing, Matmul)
        formula, inputs, _ = region.formula(new, scores)
        # The weights are stored in the type that the second product reads.
        terms = (*formula.terms, Term("convert", mixing.input_dtype, (formula.results[0].term,)))
        formula = replace(formula, terms=terms, results=(formula.results[0]._replace(term=len(terms) - 1),))
        attention = FusedAttention(scoring.processor, scoring, formula, mixing)
        return {mixed: attention.node([*first.operands, second.operands[1], *inputs], mixed.type)}

    return merged(graph, regions, build) if regions else graph
