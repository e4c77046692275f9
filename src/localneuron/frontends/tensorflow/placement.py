"""Decide which nodes run on a core, and group those into as few subgraphs as their order allows."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from localneuron import differences
from localneuron.compiler import operators
from localneuron.compiler.flags import Options
from localneuron.compiler.inf1.segments import segments
from localneuron.compiler.program import Program
from localneuron.frontends.tensorflow import private
from localneuron.frontends.tensorflow.frozen import FrozenGraph, functions_of, node_of
from localneuron.frontends.tensorflow.lowering import LoweringError, Subgraph, lower, subgraph_of
from localneuron.frontends.tensorflow.private import NodeDef, tf

differences.Matched(
    "Loops, branches, random numbers, strings and data-dependent shapes stay on the CPU.", "inferred"
)
differences.Matched(
    "For Inf1, operators outside the manual's two lists stay on the CPU unless they are chosen.", "inferred"
)
differences.Matched(
    "A subgraph with no matmul or convolution stays on the CPU, if another has one.", "inferred"
)

Chooser = Callable[[NodeDef], bool]

INF1_OPERATORS = operators.INF1_TENSORFLOW | operators.INF1_TENSORFLOW_2
_HEAVY = ("MatMul", "Conv", "Einsum")  # Parts of the names of the operators that are worth a transfer.
_MAX_LISTED = 12


class Placement(NamedTuple):
    subgraphs: list[tuple[Subgraph, Program]]
    unsupported: dict[str, str]  # For each node that cannot run on a core, why.


def is_operation(node: NodeDef) -> bool:
    return node.op not in ("Const", "NoOp", "Placeholder")


def _why_unsupported(node: NodeDef, specs: list[Any], listed: Collection[str] | None) -> str | None:
    if functions_of(node):
        return (
            "it is a call with jit_compile=True" if node.op.endswith("Call") else "it is a loop or a branch"
        )
    if private.is_stateful(node.op):
        return "it has state or an effect"
    for dtype in (spec.dtype for spec in specs):
        if not (dtype.is_floating or dtype.is_integer or dtype is tf.bool):
            return f"the device has no type {dtype.name}"
    if not all(spec.shape.is_fully_defined() for spec in specs):
        return "its shape depends on data"
    return "neuron-cc does not list it" if listed and node.op not in listed else None


def unsupported_nodes(frozen: FrozenGraph, listed: Collection[str] | None) -> dict[str, str]:
    """The nodes that cannot run on a core, as far as can be told without lowering them, with reasons."""
    found, results = {}, frozen.used_results()
    for node in filter(is_operation, frozen.nodes.values()):
        if why := _why_unsupported(
            node, [frozen.specs[x] for x in (*node.input, *results[node.name])], listed
        ):
            found[node.name] = why
    return found


def constants_of(frozen: FrozenGraph, on_cpu: Collection[str]) -> set[str]:
    """The nodes that depend on no input."""
    found = set(frozen.weights)
    for name, node in frozen.nodes.items():
        if node.op != "Placeholder" and name not in on_cpu and found.issuperset(map(node_of, node.input)):
            found.add(name)
    return found


def _groups(frozen: FrozenGraph, members: Collection[str]) -> list[list[str]]:
    runs = segments(list(frozen.nodes), lambda x: map(node_of, frozen.nodes[x].input), members.__contains__)
    return [names for on_device, names in runs if on_device]


def find_unlowerable(frozen: FrozenGraph, names: list[str], options: Options) -> dict[str, str]:
    """Find by bisection which of `names` cannot be lowered, and why."""
    literals = constants_of(frozen, ()) - set(names)
    subgraph, results = subgraph_of(frozen, set(names), literals), frozen.used_results()
    try:
        lower(frozen, subgraph._replace(outputs=[x for n in names for x in results[n]]), options)
    except LoweringError as error:
        if len(names) == 1:
            return {names[0]: str(error)}
        half = len(names) // 2
        return find_unlowerable(frozen, names[:half], options) | find_unlowerable(
            frozen, names[half:], options
        )
    return {}


def place(
    frozen: FrozenGraph, options: Options, chooser: Chooser | None = None, keep_all: bool = False
) -> Placement:
    """Partition the graph. Without `chooser` or `keep_all`, subgraphs with little work stay on the CPU."""
    operations = [node for node in frozen.nodes.values() if is_operation(node)]
    declined = {node.name for node in operations if chooser and not chooser(node)}
    unsupported = unsupported_nodes(
        frozen, INF1_OPERATORS if options.uses_neuron_cc and not chooser else None
    )
    while True:
        on_cpu = declined.union(unsupported)
        constants = constants_of(frozen, on_cpu)
        groups = _groups(frozen, {node.name for node in operations} - on_cpu - constants)
        heavy = [g for g in groups if any(part in frozen.nodes[name].op for name in g for part in _HEAVY)]
        subgraphs = []
        for group in groups if chooser or keep_all else heavy or groups:
            subgraph = subgraph_of(frozen, set(group), constants)
            try:
                subgraphs.append((subgraph, lower(frozen, subgraph, options)))
            except LoweringError as error:
                suspects = [name for name in subgraph.names if is_operation(frozen.nodes[name])]
                unsupported |= find_unlowerable(frozen, suspects, options) or dict.fromkeys(group, str(error))
                break
        else:
            return Placement(subgraphs, {n: why for n, why in unsupported.items() if n not in declined})


def listing(frozen: FrozenGraph, unsupported: Mapping[str, str]) -> str:
    """Format the unsupported nodes for a message, one on each line."""
    lines = []
    for name, why in list(unsupported.items())[:_MAX_LISTED]:
        source = frozen.sources.get(name)
        place = f" at {source.file}:{source.line}" if source else ""
        lines.append(f"{frozen.nodes[name].op} {name}{place}: {why}")
    lines += [f"and {more} more"] if (more := len(unsupported) - _MAX_LISTED) > 0 else []
    return "".join(f"\n         {line}" for line in lines)
