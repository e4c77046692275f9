"""The operators that the device's compiler refuses. To add a refusal, add one row to a table here.

| Table | A graph that matches a row |
|---|---|
| `REFUSALS` | fails to compile, from any framework |
| `JAX_REFUSALS` | fails to compile, if JAX made it |
| `LATER_REFUSALS` | compiles with a warning, because only later releases are known to refuse it |

A row is all that the error, `localneuron check` and `analyze` need. Limits on size are in `limits`.
"""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, replace

from localneuron import differences
from localneuron.compiler import limits
from localneuron.compiler.compiled import Compiled
from localneuron.compiler.errors import IMPORT_FAILED, CompileError, GraphError
from localneuron.compiler.flags import FP8_FLAG
from localneuron.compiler.program import Role
from localneuron.errors import Source
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import trip_count
from localneuron.graph.types import is_complex, is_float, itemsize
from localneuron.kernels import cpp_call


@dataclass(frozen=True)
class Refusal:
    """One kind of operator that is refused, chosen by name (`operators`) or by a test (`matches`)."""

    what: str  # Completes "the device has no ...".
    fix: str
    evidence: differences.Evidence = "manual"
    _: KW_ONLY
    # StableHLO names, or PyTorch's, such as `aten::sort`. PyTorch records those as custom calls.
    operators: tuple[str, ...] = ()
    matches: Callable[[Node], bool] = lambda node: False
    examples: tuple[str, ...] = ()  # Further names for the compatibility page.


SORT = Refusal(
    "sorting",
    "Use torch.topk, which compiles, or sort on the CPU outside the graph.",
    operators=("sort", "aten::sort"),
)
COMPLEX = Refusal(
    "complex numbers",
    "Keep the real and imaginary parts in two real tensors.",
    matches=lambda node: any(map(is_complex, _dtypes(node))),
    examples=("complex64", "complex128"),
)
# A graph cannot hold such a shape, so the front ends raise this one themselves, with `refuse`.
DYNAMIC_SHAPE = Refusal(
    "shapes that depend on data",
    "Keep the shape fixed and mask the values instead, with torch.where.",
    examples=("nonzero", "masked_select", "unique", "x[mask]"),
)

# The first row that matches is the one that is reported. Each is also a row of the compatibility page.
REFUSALS = (
    SORT,
    Refusal(
        "Fourier transforms",
        "Multiply by a real DFT matrix, or transform on the CPU.",
        "public log",
        operators=("fft", "aten::_fft_c2c", "aten::_fft_c2r", "aten::_fft_r2c"),
    ),
    Refusal(
        "branches, or loops whose length depends on data",
        "Compute both branches and select between them, or give the loop a fixed length.",
        operators=("case", "if"),
        matches=lambda node: node.op == "while" and trip_count(node) is None,
        examples=("while",),
    ),
    COMPLEX,
    DYNAMIC_SHAPE,
)
REFUSED_OPERATORS = frozenset(name for refusal in REFUSALS for name in refusal.operators)

JAX_REFUSALS = (
    Refusal(
        "matrix products of integers",
        "Convert the operands to float32 first.",
        matches=lambda node: (
            node.op == "dot_general"
            and not any(is_float(x.dtype) or is_complex(x.dtype) for x in node.operands)
        ),
    ),
    Refusal(
        "reductions of several operands at once",
        "Reduce each by itself.",
        matches=lambda node: node.op == "reduce" and node.is_tuple and not _is_arg_reduction(node),
    ),
    Refusal("reduce_precision", "Convert to the narrow type and back.", operators=("reduce_precision",)),
    replace(COMPLEX, matches=lambda node: node.op == "sort" and is_complex(node.operands[0].dtype)),
    Refusal("sorting by several keys", "Sort by each key in turn, the last one first.", operators=("sort",)),
    Refusal(
        "FP8 types but float8_e4m3 and float8_e5m2",
        "Use one of those two.",
        matches=lambda node: not {"f8E3M4", "f8E4M3FN"}.isdisjoint(_dtypes(node)),
    ),
)

_FP8_CODE = "EVRF051"
# By the error code of the later releases.
LATER_REFUSALS = {
    _FP8_CODE: Refusal(
        "float8_e4m3fn, which the chip lacks",
        f"Keep the values within 240, and compile with --internal-hlo2tensorizer-options={FP8_FLAG}.",
        matches=lambda node: "f8E4M3FN" in _dtypes(node),
    ),
    "EVRF010": Refusal(
        "a convolution whose input and kernel are both dilated",
        "Use a stride or a dilation.",
        matches=lambda node: _exceeds_one(node, "lhs_dilation") and _exceeds_one(node, "rhs_dilation"),
    ),
    "EVRF011": Refusal(
        "a strided convolution of a dilated input",
        "Use a stride or a dilation.",
        matches=lambda node: _exceeds_one(node, "lhs_dilation") and _exceeds_one(node, "window_strides"),
    ),
    "EVRF013": Refusal(
        "topk of integers",
        "Convert the input with .float().",
        matches=lambda node: (
            _comes_from(node, "top_k", "aten::topk") and not is_float(_topk_input(node).dtype)
        ),
    ),
    "EVRF016": Refusal(
        "scatter_reduce of integers or booleans",
        "Convert the tensors with .float().",
        matches=lambda node: (
            _comes_from(node, "scatter", "aten::scatter_reduce")
            and not is_float(node.operands[0].dtype)
            and node.attrs.get("combiner") != "replace"
        ),
    ),
    "EVRF018": Refusal(
        "pooling with a dilation",
        "Pool strided slices of the input.",
        matches=lambda node: node.op == "reduce_window" and _exceeds_one(node, "window_dilations"),
    ),
    "EVRF022": Refusal(
        "a right shift of signed integers under 32 bits",
        "Convert the input to int32.",
        matches=lambda node: node.op == "shift_right_arithmetic" and itemsize(node.dtype) < 4,
    ),
}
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
UNBUILT_OPERATOR = differences.NotBuilt(
    "Unknown custom calls in HLO, and a collective or a kernel in a loop",
    "`NotImplementedError`, at the user's line.",
)
TWO_LIBRARIES = differences.Refusal(
    "A graph can call C++ operators of one library only.", "manual", raises=GraphError
)
differences.Matched("A refused operator whose result is never used does no harm.", "inferred")

# Fixes for refused lines inside libraries, which the user cannot rewrite. The key ends the file's path.
LIBRARY_FIXES = {
    "transformers/integrations/moe.py": 'Load the model with experts_implementation="batched_mm".'
}

# The operators that localneuron can compute. Any other that is not refused is reported as not built.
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


def _dtypes(node: Node) -> list[str]:
    return [type.dtype for value in (node, *node.operands) for type in value.result_types]


def _exceeds_one(node: Node, attribute: str) -> bool:
    return any(factor > 1 for factor in node.attrs.get(attribute, ()))


def _is_arg_reduction(node: Node) -> bool:
    """Whether this is an argmax or argmin, which the compiler recognises by the index paired with a value."""
    return len(node.result_types) == 2 and node.result_types[1].dtype in ("i32", "i64", "ui32")


def _comes_from(node: Node, op: str, torch_operator: str) -> bool:
    """Whether `node` is an `op` that the user asked for. Lowerings of other operators use the same ops."""
    return node.op == op and node.source is not None and node.source.operator.rstrip("_") == torch_operator


def _topk_input(node: Node) -> Node:
    """The user's own operand of a `topk`, before its lowering converted it."""
    x = node.operands[0]
    source = x.source
    while x.operands and x.source == source and source and source.operator == "aten::topk":
        x = x.operands[0]
    return x


def _name(node: Node) -> str:
    return node.attrs.get("call_target_name", node.op)


def label(node: Node) -> str:
    """The operator's name in messages: PyTorch's if it has one, else StableHLO's."""
    return node.source.operator if node.source and node.source.operator.startswith("aten::") else _name(node)


def _applies(refusal: Refusal, node: Node) -> bool:
    return _name(node) in refusal.operators or refusal.matches(node)


def refusal_of(node: Node, table: Iterable[Refusal] = REFUSALS) -> Refusal | None:
    return next((refusal for refusal in table if _applies(refusal, node)), None)


def fix_for(refusal: Refusal, source: Source | None) -> str:
    known = (fix for path, fix in LIBRARY_FIXES.items() if source and source.file.endswith(path))
    return next(known, refusal.fix)


def refuse(name: str, refusal: Refusal, source: Source | None, also: str = "") -> CompileError:
    """The error to raise for the operator `name`."""
    cause = f"{name} is not supported: the device has no {refusal.what}{also}"
    return GraphError(IMPORT_FAILED, cause=cause, fix=fix_for(refusal, source), source=source)


def check(graph: Graph) -> None:
    """Raise for an operator that the device refuses, or else for one that localneuron has not built."""
    refused: dict[tuple[Refusal, object], Node] = {}
    for node in (*graph.walk(), *graph.outputs):
        if refusal := refusal_of(node):
            refused.setdefault((refusal, node.source and node.source[:2]), node)
    if refused:
        # Fourier transforms bring complex numbers with them; lead with the operator that the user wrote.
        first, *others = sorted(refused.items(), key=lambda entry: entry[0][0] is COMPLEX)
        lines = [f"\n  also:  {label(node)} at {node.source or 'an unknown line'}" for _, node in others]
        raise refuse(label(first[1]), first[0][0], first[1].source, "".join(lines[:_OTHERS_LISTED]))
    _check_one_library(graph)
    nested = {inner for node in graph.nodes for region in node.regions for inner in region.walk()}
    for node in graph.walk():
        if node in nested if ops.is_runtime_op(node) else node.op not in RUNNABLE:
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


def check_for_inf1(graph: Graph) -> None:
    for node in graph.walk():
        if node.op in ops.COLLECTIVES:
            raise GraphError(
                f"Unsupported operator: {node.op}",
                cause="Inf1 has no collective communication",
                fix="Spread the model over cores with --neuroncore-pipeline-cores.",
                source=node.source,
            )


def warn_of_possible_refusals(compiled: Compiled) -> None:
    """Warn of what the real compiler may refuse.

    This runs when a NEFF is read, so that a graph from the cache gets the same warnings as a new one.
    """
    limits.warn_of_estimates(compiled)
    if compiled.chip.uses_neuron_cc:
        return
    program, found = compiled.program, dict[str, Node]()
    takes_fp8 = any(FP8_FLAG in flag for flag in compiled.flags)
    rows = [(code, row) for code, row in LATER_REFUSALS.items() if not (takes_fp8 and code == _FP8_CODE)]
    for node in program.graph.walk():
        if code := next((code for code, row in rows if _applies(row, node)), None):
            found.setdefault(code, node)
    for code, node in found.items():
        what, fix = LATER_REFUSALS[code].what, LATER_REFUSALS[code].fix
        cause = f"later releases refuse it with NCC_{code}, and this one's manual does not say"
        LATER_ERROR_CODE.warn(f"The compiler may refuse {what}", cause=cause, fix=fix, source=node.source)
    for position in program.indices(Role.INPUT):
        if not (node := program.graph.inputs[position]).size and (users := program.graph.users[node]):
            EMPTY_INPUT.warn(
                "The compiler may refuse an empty input: tensor size must be more than 0",
                cause=f"{program.parameters[position].name} is a {node.type}",
                source=users[0].source,
            )
