"""The passes that set precision: `--auto-cast`, `--enable-saturate-infinity` and the FP8 flag.

Rounding is expressed as a conversion to the narrow type, so the graph itself shows where it happens.
"""

import math

from localneuron import differences
from localneuron.compiler.flags import Options
from localneuron.compiler.program import Program, Role
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import attribute_to, rebuild, rewrite
from localneuron.graph.types import finite_range, is_float
from localneuron.targets.formats import CAST_FORMATS, Format

differences.Matched(
    "Until 2.27, by default fp32 inputs of matmuls and convolutions are rounded to bf16; sums are fp32.",
    "manual",
)
differences.Matched("Inputs and outputs keep their types under every cast.", "manual")
differences.Matched(
    "`--auto-cast=all` rounds after each HLO operator, but leaves scalars and constants alone.", "inferred"
)
differences.Matched("`fp8_e4m3` ends at 240, and larger values become NaN.", "manual")

_ARITHMETIC = ops.ELEMENTWISE | ops.MATRIX | {"reduce", "reduce_window"}


def _narrowed(x: Node, format: Format) -> Node:
    """Convert `x` to the format in which the tensor engine reads it."""
    if x.dtype != "f32":
        return x
    if x.op == "convert" and x.operands[0].dtype == format.storage:
        return x.operands[0]
    if format.storage == "f32":
        return ops.reduce_precision(x, format.exponent_bits, format.mantissa_bits)
    if format.overflows_to_nan:
        halfway = format.largest + 2.0 ** (math.floor(math.log2(format.largest)) - format.mantissa_bits - 1)
        x = ops.select(ops.absolute(x) >= halfway, math.nan, x)
    return ops.convert(x, format.storage)


def _rounded(x: Node, format: Format) -> Node:
    return ops.convert(_narrowed(x, format), x.dtype)


def _cast_matrix(node: Node, operands: list[Node], format: Format) -> Node:
    narrow = [_narrowed(x, format) for x in operands]
    if narrow[0].dtype != narrow[1].dtype:
        narrow = [ops.convert(x, "f32") for x in narrow]
    attribute_to(node.source, narrow)
    return node.clone(narrow)


def _is_sum(node: Node) -> bool:
    return node.op in ("reduce", "reduce_window") and node.attrs.get("combiner") == "add"


def _accumulations(graph: Graph, variable: set[Node]) -> set[Node]:
    """The nodes that stay in fp32: sums, their elementwise inputs, and values computed from sums alone."""
    sums = {node for node in graph.nodes if _is_sum(node)}
    statistics = set(sums)
    for node in graph.nodes:
        sources = [x for x in node.operands if x in variable]
        if sources and statistics.issuperset(sources):
            statistics.add(node)
    return statistics | {node.operands[0] for node in sums if node.operands[0].op in ops.ELEMENTWISE}


def _cast_all(graph: Graph, format: Format, keep_sums: bool) -> Graph:
    # What depends on no parameter is folded before any cast, and scalars are fp32 immediates.
    variable = graph.dependents(graph.inputs)
    exact = _accumulations(graph, variable) if keep_sums else set()
    settled: set[Node] = set()  # New nodes that need no further rounding.

    def build(node: Node, operands: list[Node]) -> Node:
        if node.op == "while":
            return node.clone(operands, regions=tuple(_cast_all(r, format, keep_sums) for r in node.regions))
        if node.op not in _ARITHMETIC or node not in variable:
            result = node.clone(operands)
            if node.op in ops.MOVEMENT and operands[0] in settled and len(operands) == 1:
                settled.add(result)
            return result
        if node.op in ops.MATRIX:
            result = _cast_matrix(node, operands, format)
        else:
            kept = (x in settled or ops.splat_value(x) is not None for x in operands)
            result = node.clone(
                [x if keep else _rounded(x, format) for x, keep in zip(operands, kept, strict=True)]
            )
        if not node.is_tuple and node not in exact:
            result = _rounded(result, format)
        settled.add(result)
        return result

    return Graph(graph.inputs, rebuild(graph, graph.inputs, build))


def _cast_transposes(program: Program, format: Format) -> Graph:
    """Round the inputs of transposes, which Inf1's fast relayout runs on the tensor engine.

    Weights are exempt, because the compiler lays them out ahead of time.
    """
    graph = program.graph
    variable = graph.dependents(graph.inputs[i] for i in program.indices(Role.INPUT, Role.STATE))

    def build(node: Node, operands: list[Node]) -> Node:
        is_rounded = node.op == "transpose" and node in variable
        return node.clone([_rounded(operands[0], format)] if is_rounded else operands)

    return Graph(graph.inputs, rebuild(graph, graph.inputs, build))


def auto_cast(program: Program, options: Options) -> Program:
    """Insert the roundings that `--auto-cast` asks for."""
    format = CAST_FORMATS[options.auto_cast_type]
    if options.auto_cast == "none":
        return program
    if options.auto_cast == "all":
        return program.with_graph(
            _cast_all(program.graph, format, options.enable_mixed_precision_accumulation)
        )

    def rule(node: Node) -> Node | None:
        return _cast_matrix(node, list(node.operands), format) if node.op in ops.MATRIX else None

    graph = program.graph
    if options.relayout_type:
        graph = _cast_transposes(program, CAST_FORMATS[options.relayout_type])
    return program.with_graph(rewrite(graph, rule, of=ops.MATRIX))


def saturate(program: Program, options: Options) -> Program:
    """Clamp the inputs of matmuls and convolutions to finite values, if the flag asks for that."""
    if not options.enable_saturate_infinity or not options.chip.infinities_become_nan:
        return program

    def saturated(x: Node) -> Node:
        # The largest fp32 value would round up to infinity again, so the limit is the cast type's.
        is_cast = x.dtype == "f32" and options.auto_cast != "none"
        largest = CAST_FORMATS[options.auto_cast_type].largest if is_cast else finite_range(x.dtype)[1]
        return ops.clamp(x, -largest, largest) if is_float(x.dtype) else x

    def rule(node: Node) -> Node | None:
        return node.clone([saturated(x) for x in node.operands]) if node.op in ops.MATRIX else None

    return program.with_graph(rewrite(program.graph, rule, of=ops.MATRIX))


differences.Matched(
    "Under `--experimental-unsafe-fp8e4m3fn-as-fp8e4m3`, the bits of `float8_e4m3fn` are read as `e4m3`, "
    "so values over 240 are not finite.",
    "public client",
)

_GIVEN, _NATIVE = "f8E4M3FN", "f8E4M3"


def reinterpret_fp8(program: Program, options: Options) -> Program:
    """Read `float8_e4m3fn` as the chip's own `e4m3`, if the flag asks for that."""

    def rule(node: Node) -> Node | None:
        if node.op != "convert" and node.op not in ops.MATRIX:
            return None
        if all(x.dtype != _GIVEN for x in (node, *node.operands)):
            return None
        operands = [ops.bitcast(x, _NATIVE) if x.dtype == _GIVEN else x for x in node.operands]
        if node.dtype != _GIVEN:
            return node.clone(operands)
        return ops.bitcast(node.clone(operands, node.type._replace(dtype=_NATIVE)), _GIVEN)

    return program.with_graph(rewrite(program.graph, rule)) if options.reinterprets_fp8 else program
