"""Mark the operators whose values a release may get wrong, so that the runtime can report when it would.

The marks are part of the NEFF, so they follow the release that compiled it. `host/checks.py` tests them.
"""

from enum import StrEnum

from localneuron import differences
from localneuron.compiler.codes.rules import is_asked, operator_of
from localneuron.compiler.flags import Options
from localneuron.compiler.program import Program
from localneuron.errors import Source, warn
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.printer import MARK_PREFIX
from localneuron.graph.rewrite import rebuild
from localneuron.graph.types import is_float, is_integer, itemsize

HAZARD = f"{MARK_PREFIX}hazard"


class Hazard(StrEnum):
    SATURATED = "saturated"
    ROUNDED = "rounded"
    WOULD_SATURATE = "would_saturate"  # With no release named, these two keep the CPU's values.
    WOULD_ROUND = "would_round"
    PERHAPS_TRUNCATED = "perhaps_truncated"
    BOOLEAN_SUM = "boolean_sum"
    LARGE_QUOTIENT = "large_quotient"
    MASKED_ROW = "masked_row"
    INFINITE_SUM = "infinite_sum"


_SATURATED = differences.WrongResult(
    "Before 2.33, an integer that is converted to a narrower type saturates: 300 as int8 is 127. PyTorch and "
    "JAX wrap it to 44.",
    "manual",
    fix="Bring the value into range first, with a clamp or a remainder, or use release 2.33 or later.",
)
_BOOLEAN_SUM = differences.DeviceFault(
    "Before 2.30, the sum of two true values need not be true's own bits. Here it is their logical or.",
    "manual",
    fix="Use | on booleans, or release 2.30 or later.",
)
_LARGE_QUOTIENT = differences.DeviceFault(
    "Before 2.30, a division of integers can be off by one. Here it is exact, and reported above 2^24.",
    "manual",
    fix="Keep the dividend within 2^24, or use release 2.30 or later.",
)
_MASKED_ROW = differences.DeviceFault(
    "Before 2.33, a softmax over a row of minus infinities can give NaN, even in attention that guards "
    "against it. Here it gives the CPU's values.",
    "manual",
    fix="Leave one position of each row unmasked, or mask with a finite number, as transformers does with "
    'attn_implementation="eager", or use release 2.33 or later.',
)
_INFINITE_SUM = differences.DeviceFault(
    "Before 2.33, a float32 sum that holds an infinity gives NaN. Here it gives the infinity. Sums inside a "
    "normalisation are not watched.",
    "manual",
    fix="Use a large finite value, or release 2.33 or later.",
)

_FAULT = "that is a fault of the release that compiled this. Here the result is right"
_NAME_IT = "Here it has the CPU's value, since no release is named"
_REPORTS = {
    Hazard.WOULD_SATURATE: (
        _SATURATED.report,
        "An integer does not fit the type that it is converted to, and saturates on the device",
        f"the device clamps the value, where the CPU wraps it. {_NAME_IT}",
    ),
    Hazard.SATURATED: (
        _SATURATED.report,
        "An integer does not fit the type that it is converted to, and saturates",
        "the release that compiled this clamps the value, where the CPU wraps it",
    ),
    Hazard.BOOLEAN_SUM: (_BOOLEAN_SUM.report, "On the device, True + True may not give True", _FAULT),
    Hazard.LARGE_QUOTIENT: (
        _LARGE_QUOTIENT.report,
        "On the device, this integer division may be off by one",
        _FAULT,
    ),
    Hazard.MASKED_ROW: (
        _MASKED_ROW.report,
        "On the device, a softmax over a fully masked row may give NaN",
        _FAULT,
    ),
    Hazard.INFINITE_SUM: (
        _INFINITE_SUM.report,
        "On the device, a sum that holds an infinity gives NaN",
        _FAULT,
    ),
}


def report(hazard: Hazard, source: Source | None) -> None:
    if hazard in (Hazard.ROUNDED, Hazard.WOULD_ROUND):
        warn(
            "An integer result is above 2^24, and the device rounds it to float32",
            cause="the chip computes this operator in float32"
            + f". {_NAME_IT}" * (hazard is Hazard.WOULD_ROUND),
            fix="Keep the values within 2^24, or do this on the CPU.",
            source=source,
        )
    elif hazard is Hazard.PERHAPS_TRUNCATED:
        warn(
            "An int64 value does not fit in 32 bits, and may be truncated",
            cause="AWS announced exact int64 as this release's default. That is unconfirmed, so here it is "
            "int32",
            fix="Compile with --native-int64=enabled.",
            source=source,
        )
    else:
        say, text, cause = _REPORTS[hazard]
        say(text, cause=cause, source=source)


def _spreads(node: Node, graph: Graph, depth: int = 8) -> bool:
    """Whether a statistic is broadcast back over its rows, as in a softmax or a normalisation."""
    users = graph.users[node] if depth else ()
    followed = (x for x in users if x.op in ops.ELEMENTWISE or x.op == "reshape")
    return any(x.op == "broadcast_in_dim" for x in users) or any(
        _spreads(x, graph, depth - 1) for x in followed
    )


def _feeds(node: Node, op: str, graph: Graph, depth: int = 7) -> bool:
    users = [x for x in graph.users[node] if depth and (x.op in ops.ELEMENTWISE or x.op in ops.MOVEMENT)]
    return any(x.op == op or _feeds(x, op, graph, depth - 1) for x in users)


def _hazard(node: Node, graph: Graph, options: Options) -> Hazard | None:
    release = options.release
    match node.op, node.attrs.get("combiner"):
        case "add" | "or", _ if node.dtype == "i1" and not release.adds_booleans_as_or:
            return Hazard.BOOLEAN_SUM if node.op == "add" or operator_of(node) == "aten::add" else None
        case "divide", _ if is_integer(node.dtype) and not release.divides_integers_exactly:
            is_watched = itemsize(node.dtype) >= 4 and is_asked(node, "div", "floor_divide")
            return Hazard.LARGE_QUOTIENT if is_watched else None
        case "reduce", "maximum" if is_float(node.dtype) and release.masked_softmax_is_nan:
            return Hazard.MASKED_ROW if _feeds(node, "exponential", graph) else None
        case "reduce", "add" if node.dtype == "f32" and release.infinite_sum_is_nan:
            return Hazard.INFINITE_SUM if node.size == 1 or not _spreads(node, graph) else None
    return None


def mark_faults(program: Program, options: Options) -> Program:
    graph = program.graph
    watched = (node for node in graph.nodes if node.op in ("add", "divide", "or", "reduce"))
    found = {node: hazard for node in watched if (hazard := _hazard(node, graph, options))}
    if options.uses_neuron_cc or not found:
        return program

    def build(node: Node, operands: list[Node]) -> Node:
        return node.clone(operands, None, None, **{HAZARD: found[node].value})

    return program.with_graph(Graph(graph.inputs, rebuild(graph, graph.inputs, build, only=found)))
