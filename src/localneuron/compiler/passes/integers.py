"""The passes that give integers the device's values: lossy downcasts, and narrowing that saturates."""

from localneuron import differences
from localneuron.compiler.codes.rules import downcast_kind, is_asked
from localneuron.compiler.flags import Options
from localneuron.compiler.passes.hazards import HAZARD, Hazard
from localneuron.compiler.program import Program
from localneuron.graph import collectives, forms, ops
from localneuron.graph.ir import Node
from localneuron.graph.printer import MARK_PREFIX
from localneuron.graph.rewrite import rewrite
from localneuron.graph.types import finite_range, is_integer, itemsize

differences.Matched(
    "Under a named release, a matmul, a reducing scatter, an all-reduce and a reduce-scatter of int32 or "
    "int64 "
    "compute in fp32. A matmul of int32 is exact on Trn1 and Inf2.",
    "manual",
)

_DOWNCAST = f"{MARK_PREFIX}downcast"


def mark_downcasts(program: Program, options: Options) -> Program:
    """Mark the operators that have no datapath for their integers, while those still have their own width."""
    if options.uses_neuron_cc or not forms.has(program.graph, lambda node: downcast_kind(node, options)):
        return program

    def rule(node: Node) -> Node | None:
        kind = downcast_kind(node, options)
        if kind and options.loses_integers:
            return node.clone(node.operands, None, None, **{_DOWNCAST: kind})
        if kind in (None, "pow") or node.is_tuple:  # `demote` watches a power's 32 bits.
            return None
        return node.clone(node.operands, None, None, **{HAZARD: Hazard.WOULD_ROUND.value})

    return program.with_graph(rewrite(program.graph, rule))


def _downcast(marked: Node) -> list[Node] | None:
    if _DOWNCAST not in marked.attrs:
        return None
    attrs = {name: value for name, value in marked.attrs.items() if name != _DOWNCAST}
    node = Node(marked.op, marked.operands, marked.type, attrs, marked.regions, marked.source)
    dtype = node.result_types[0].dtype
    narrow = dtype.replace("64", "32") if marked.attrs[_DOWNCAST] == "pow" else "f32"
    if narrow == dtype:
        return [node]
    is_index = [node.op == "scatter" and position == 1 for position in range(len(node.operands))]
    operands = [
        x if keep else ops.convert(x, narrow) for x, keep in zip(node.operands, is_index, strict=True)
    ]
    marks = {HAZARD: Hazard.ROUNDED.value} if narrow == "f32" else {}
    results = collectives.in_types(node, narrow, operands).results()
    return [Node("convert", [x], x.type._replace(dtype=dtype), marks) for x in results]


def downcast(program: Program, options: Options) -> Program:
    """Compute the marked operators in fp32 or int32. This follows `auto_cast`, which must not round them."""
    if not options.loses_integers or not any(_DOWNCAST in node.attrs for node in program.graph.walk()):
        return program
    return program.with_graph(rewrite(program.graph, _downcast))


def saturate_narrowing(program: Program, options: Options) -> Program:
    """Clamp integers that are converted to a narrower type, in the releases that do not wrap them."""

    def narrows(node: Node) -> bool:
        if (
            node.op != "convert"
            or not is_integer(node.dtype)
            or not is_integer((x := node.operands[0]).dtype)
        ):
            return False
        # Random generators cut their hashes down in this way, and `demote` its 64-bit values.
        is_cut = x.op == "xor" or (itemsize(node.dtype) == 4 and not options.keeps_int64)
        return itemsize(node.dtype) < itemsize(x.dtype) and not is_cut and is_asked(node, "to")

    def rule(node: Node) -> Node | None:
        if not narrows(node):
            return None
        if not options.loses_integers:
            return node.clone(node.operands, None, None, **{HAZARD: Hazard.WOULD_SATURATE.value})
        x, (low, high) = node.operands[0], finite_range(node.dtype)
        clamped = ops.clamp(x, max(low, finite_range(x.dtype)[0]), high)
        is_out = ops.ne(clamped, x).clone([clamped, x], None, None, **{HAZARD: Hazard.SATURATED.value})
        return ops.convert(ops.select(is_out, clamped, x), node.dtype)

    if options.uses_neuron_cc or options.release.wraps_narrowed_integers:
        return program
    return (
        program.with_graph(rewrite(program.graph, rule))
        if any(node.op == "convert" and narrows(node) for node in program.graph.walk())
        else program
    )
