"""Warn of what a compiled graph holds that the real compiler may refuse.

These read a NEFF, not a compile, so that a graph from the cache gets the same warnings as a new one.
"""

from localneuron import differences
from localneuron.compiler import limits
from localneuron.compiler.compiled import Compiled
from localneuron.compiler.flags import FP8_FLAG
from localneuron.compiler.program import Role
from localneuron.graph.ir import Node
from localneuron.graph.types import is_float, itemsize

LATER_ERROR_CODE = differences.PossibleRefusal(
    "What later releases of the compiler refuse with an error code: a convolution with a dilated input and "
    "also a stride or a dilated kernel, dilated pooling, `topk` or `scatter_reduce` of integers, a right "
    "shift of signed integers under 32 bits, and `float8_e4m3fn` without its flag.",
    "manual",
)
EMPTY_INPUT = differences.PossibleRefusal(
    "A graph that reads an input with no elements.",
    "public log",
    fix="Leave the empty tensor out, or pad it and mask the padding.",
)

# What each code refuses, and a fix.
_CODES = {
    "EVRF010": ("a convolution whose input and kernel are both dilated", "Use a stride or a dilation."),
    "EVRF011": ("a strided convolution of a dilated input", "Use a stride or a dilation."),
    "EVRF013": ("topk of integers", "Convert the input with .float()."),
    "EVRF016": ("scatter_reduce of integers or booleans", "Convert the tensors with .float()."),
    "EVRF018": ("pooling with a dilation", "Pool strided slices of the input."),
    "EVRF022": ("a right shift of signed integers under 32 bits", "Convert the input to int32."),
    "EVRF051": (
        "float8_e4m3fn, which the chip lacks",
        f"Keep the values within 240, and compile with --internal-hlo2tensorizer-options={FP8_FLAG}.",
    ),
}


def _is_set(node: Node, attribute: str) -> bool:
    return any(factor > 1 for factor in node.attrs.get(attribute, ()))


def _code_of(node: Node) -> str | None:
    # Our own lowerings of other operators use top_k and scatter on integers too.
    operator = node.source.operator.rstrip("_") if node.source else ""
    match node.op:
        case "convolution" if _is_set(node, "lhs_dilation") and _is_set(node, "rhs_dilation"):
            return "EVRF010"
        case "convolution" if _is_set(node, "lhs_dilation") and _is_set(node, "window_strides"):
            return "EVRF011"
        case "top_k" if operator == "aten::topk" and not is_float(_unconverted(node.operands[0]).dtype):
            return "EVRF013"
        case "scatter" if operator == "aten::scatter_reduce" and not is_float(node.operands[0].dtype):
            return "EVRF016" if node.attrs.get("combiner") != "replace" else None
        case "reduce_window" if _is_set(node, "window_dilations"):
            return "EVRF018"
        case "shift_right_arithmetic" if itemsize(node.dtype) < 4:
            return "EVRF022"
    return None


def _unconverted(x: Node) -> Node:
    """The user's own operand, behind what the same operator's lowering made of it."""
    source = x.source
    while x.operands and x.source == source and source and source.operator == "aten::topk":
        x = x.operands[0]
    return x


def warn_of_doubts(compiled: Compiled) -> None:
    limits.warn_of_estimates(compiled)
    if compiled.chip.uses_neuron_cc:
        return
    program, found = compiled.program, dict[str, Node]()
    takes_fp8 = any(FP8_FLAG in flag for flag in compiled.flags)
    for node in program.graph.walk():
        has_fp8 = any(type.dtype == "f8E4M3FN" for x in (node, *node.operands) for type in x.result_types)
        if code := "EVRF051" if has_fp8 and not takes_fp8 else _code_of(node):
            found.setdefault(code, node)
    for code, node in found.items():
        what, fix = _CODES[code]
        cause = f"later releases refuse it with NCC_{code}, and this one's manual does not say"
        LATER_ERROR_CODE.warn(f"The compiler may refuse {what}", cause=cause, fix=fix, source=node.source)
    for position in program.indices(Role.INPUT):
        if not (node := program.graph.inputs[position]).size and (users := program.graph.users[node]):
            EMPTY_INPUT.warn(
                "The compiler may refuse an empty input: tensor size must be more than 0",
                cause=f"{program.parameters[position].name} is a {node.type}",
                source=users[0].source,
            )
