"""Read `float8_e4m3fn` as the chip's own `e4m3`, when a flag asks for that."""

from localneuron import differences
from localneuron.compiler.flags import Options
from localneuron.compiler.program import Program
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.rewrite import rewrite

differences.Matched(
    "Under `--experimental-unsafe-fp8e4m3fn-as-fp8e4m3`, the bits of `float8_e4m3fn` are read as `e4m3`, "
    "so values over 240 are not finite.",
    "public client",
)

_GIVEN, _NATIVE = "f8E4M3FN", "f8E4M3"


def reinterpret_fp8(program: Program, options: Options) -> Program:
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
