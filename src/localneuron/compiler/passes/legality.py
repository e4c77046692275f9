"""Refuse what the device's compiler refuses, and tell that apart from what is not built here."""

from localneuron import differences
from localneuron.compiler import operators
from localneuron.compiler.errors import BAD_GRAPH, IMPORT_FAILED, CompileError, GraphError
from localneuron.compiler.flags import Options
from localneuron.compiler.program import Program
from localneuron.errors import Source
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.loops import trip_count
from localneuron.graph.types import is_complex
from localneuron.kernels import cpp_call

UNBUILT_OPERATOR = differences.NotBuilt(
    "Unknown custom calls in HLO, and a collective or a kernel in a loop",
    "`NotImplementedError`, at the user's line.",
)
TWO_LIBRARIES = differences.Refusal(
    "A graph can call C++ operators of one library only.", "manual", raises=GraphError
)
differences.Matched("A refused operator whose result is never used does no harm.", "inferred")

RUNNABLE = (
    ops.ELEMENTWISE
    | ops.MATRIX
    | ops.MOVEMENT
    | frozenset(
        "batch_norm_grad batch_norm_inference batch_norm_training bitcast_convert constant iota map reduce "
        "reduce_window result rng rng_bit_generator scatter select_and_scatter top_k while".split()
    )
)
_OTHERS_LISTED = 8


def _name(node: Node) -> str:
    return node.attrs.get("call_target_name", node.op)


def refusal_of(node: Node) -> operators.Refusal | None:
    if _name(node) in operators.REFUSED:
        return operators.REFUSED[_name(node)]
    if node.op == "while" and trip_count(node) is None:
        return operators.CONTROL_FLOW
    types = (type for value in (node, *node.operands) for type in value.result_types)
    return operators.COMPLEX if any(is_complex(type.dtype) for type in types) else None


def fix_for(refusal: operators.Refusal, source: Source | None) -> str:
    known = (fix for path, fix in operators.LIBRARY_FIXES.items() if source and source.file.endswith(path))
    return next(known, refusal.fix)


def refuse(name: str, refusal: operators.Refusal, source: Source | None, also: str = "") -> CompileError:
    cause = f"{name} is not supported: the device has no {refusal.what}{also}"
    return CompileError(BAD_GRAPH, IMPORT_FAILED, cause=cause, fix=fix_for(refusal, source), source=source)


def check(graph: Graph) -> None:
    refused: dict[tuple[operators.Refusal, object], Node] = {}
    for node in (*graph.walk(), *graph.outputs):
        if refusal := refusal_of(node):
            refused.setdefault((refusal, node.source and node.source[:2]), node)
    if refused:
        # Fourier transforms bring complex numbers with them; lead with the operator that the user wrote.
        first, *others = sorted(refused.items(), key=lambda entry: entry[0][0] is operators.COMPLEX)
        lines = [f"\n  also:  {label(node)} at {node.source or 'an unknown line'}" for _, node in others]
        raise refuse(label(first[1]), first[0][0], first[1].source, "".join(lines[:_OTHERS_LISTED]))
    _check_one_library(graph)
    nested = {inner for node in graph.nodes for region in node.regions for inner in region.walk()}
    for node in graph.walk():
        if node in nested if ops.is_cut(node) else node.op not in RUNNABLE:
            raise UNBUILT_OPERATOR.error(
                f"The operator {_name(node)} is not built",
                cause="the graph holds it, and localneuron has no way to compute it",
                source=node.source,
            )


def _check_one_library(graph: Graph) -> None:
    calls = [node for node in graph.nodes if ops.is_kernel(node) and _name(node) == ops.CUSTOM_OPERATOR]
    libraries = {
        (call := cpp_call.decode(node.attrs["backend_config"])).digest: call.library for node in calls
    }
    if len(libraries) > 1:
        raise TWO_LIBRARIES.error(
            "Each model can only have one CustomOp library",
            cause=f"this graph calls operators from {' and '.join(sorted(libraries.values()))}",
            fix="Build them all with one call of custom_op.load.",
            source=calls[-1].source,
        )


def label(node: Node) -> str:
    return node.source.operator if node.source and node.source.operator.startswith("aten::") else _name(node)


def legality(program: Program, options: Options) -> Program:
    check(program.graph)
    return program
