"""The operators that the device's compiler refuses. To add a refusal, add one row to a table here.

| Table | A graph that matches a row |
|---|---|
| `REFUSALS` | fails to compile, from any framework |
| `JAX_REFUSALS` | fails to compile, if JAX made it |

A row is all that the error, `localneuron check` and `analyze` need. What only some releases refuse is in
`codes.rules`, and limits on size are in `limits`.
"""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, replace

from localneuron import differences
from localneuron.compiler import codes, limits
from localneuron.compiler.codes import Code, rules
from localneuron.compiler.codes.rules import dtypes, label
from localneuron.compiler.compiled import Compiled
from localneuron.compiler.errors import IMPORT_FAILED, CompileError, GraphError
from localneuron.compiler.flags import Options, current_release
from localneuron.compiler.program import Outcome, Program, Remark, Role
from localneuron.errors import Source
from localneuron.graph import forms, ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import trip_count
from localneuron.graph.types import is_complex, is_float
from localneuron.kernels import cpp_call
from localneuron.targets.releases import Release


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
    code: Code | None = None  # In the releases that have codes.
    is_lifted: Callable[[Node, Release], bool] = lambda node, release: False


# From the release notes. They leave out constants and conversions, without which none could be used.
_ON_COMPLEX64 = frozenset(
    """
    abs add broadcast_in_dim compare complex concatenate constant convert cosine divide dot_general
    dynamic_slice dynamic_update_slice exponential exponential_minus_one imag iota log log_plus_one logistic
    multiply negate optimization_barrier pad parameter power real reshape result reverse rsqrt select sign
    sine slice sqrt subtract tan tanh transpose while
    """.split()
)


def _compiles_complex(node: Node, release: Release) -> bool:
    is_listed = node.op in _ON_COMPLEX64 or _name(node) in ops.COMPLEX_VIEWS
    return release.compiles_complex64 and is_listed and "complex<f64>" not in dtypes(node)


SORT = Refusal(
    "sorting",
    "Use torch.topk, which compiles, or sort on the CPU outside the graph.",
    operators=("sort", "aten::sort"),
    code=codes.SORT,
)
COMPLEX = Refusal(
    "complex numbers",
    "Keep the real and imaginary parts in two real tensors.",
    matches=lambda node: any(map(is_complex, dtypes(node))),
    examples=("complex64", "complex128"),
    code=codes.COMPLEX,
    is_lifted=_compiles_complex,
)
# A graph cannot hold such a shape, so the front ends raise this one themselves, with `refuse`.
DYNAMIC_SHAPE = Refusal(
    "shapes that depend on data",
    "Keep the shape fixed and mask the values instead, with torch.where.",
    examples=("nonzero", "masked_select", "unique", "x[mask]"),
    code=codes.DYNAMIC_SHAPE,
)

# The first row that matches is the one that is reported. Each is also a row of the compatibility page.
REFUSALS = (
    SORT,
    Refusal(
        "Fourier transforms",
        "Multiply by a real DFT matrix, or transform on the CPU.",
        "public log",
        operators=("fft", "aten::_fft_c2c", "aten::_fft_c2r", "aten::_fft_r2c"),
        code=codes.OPERATOR,
    ),
    Refusal(
        "branches, or loops whose length depends on data",
        "Compute both branches and select between them, or give the loop a fixed length.",
        operators=("case", "if"),
        matches=lambda node: node.op == "while" and trip_count(node) is None,
        examples=("while",),
        code=codes.CONTROL_FLOW,
    ),
    COMPLEX,
    DYNAMIC_SHAPE,
)
REFUSED_OPERATORS = frozenset(name for refusal in REFUSALS for name in refusal.operators)

_ON_THE_CPU = 'Compute it outside jit, under jax.default_device(jax.devices("cpu")[0]).'
# JAX has these only from a platform's own library, or in loops whose length depends on data.
JAX_DECOMPOSITIONS = Refusal(
    "eigenvalue, singular value, Schur, Hessenberg or tridiagonal decomposition",
    _ON_THE_CPU,
    "inferred",
    operators=("eig", "eigh", "hessenberg", "schur", "svd", "tridiagonal"),
)
# The manual's lists of operators and of custom calls have none of these.
JAX_FACTORISATIONS = (
    JAX_DECOMPOSITIONS,
    Refusal(
        "Cholesky factorisation or triangular solve",
        _ON_THE_CPU,
        operators=("cholesky", "triangular_solve"),
        code=codes.OPERATOR,
    ),
    Refusal(
        "QR factorisation, which an orthogonal initialiser also needs",
        _ON_THE_CPU,
        operators=("Qr", "ProductOfElementaryHouseholderReflectors"),
        code=rules.UNKNOWN_CALL,
    ),
)
JAX_REFUSALS = (
    *JAX_FACTORISATIONS,
    Refusal(
        "matrix products of integers",
        "Convert the operands to float32 first.",
        matches=lambda node: (
            node.op == "dot_general"
            and not any(is_float(x.dtype) or is_complex(x.dtype) for x in node.operands)
        ),
        code=rules.INTEGER_DOT,
        is_lifted=lambda node, release: rules.INTEGER_DOT.is_in(release),
    ),
    Refusal(
        "reductions of several operands at once",
        "Reduce each by itself.",
        matches=lambda node: node.op == "reduce" and node.is_tuple and not _is_arg_reduction(node),
    ),
    Refusal("reduce_precision", "Convert to the narrow type and back.", operators=("reduce_precision",)),
    replace(COMPLEX, matches=lambda node: node.op == "sort" and is_complex(node.operands[0].dtype)),
    Refusal(
        "sorting by several keys",
        "Sort by each key in turn, the last one first.",
        operators=("sort",),
        code=codes.SORT,
    ),
    Refusal(
        "FP8 types but float8_e4m3 and float8_e5m2",
        "Use one of those two.",
        matches=lambda node: not {"f8E3M4", "f8E4M3FN"}.isdisjoint(dtypes(node)),
        is_lifted=lambda node, release: release.has_error_codes,  # By `codes.rules`, which knows the chip.
    ),
)

EMPTY_INPUT = differences.PossibleRefusal(
    "A graph that reads an input with no elements.",
    "public log",
    fix="Leave the empty tensor out, or pad it and mask the padding.",
)
UNBUILT_OPERATOR = differences.NotBuilt(
    "Unknown custom calls in HLO, and a collective or a kernel in a loop",
    "An unknown call has no definition to compute. A loop is built as one piece, which cannot stop for a "
    "collective or a kernel.",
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


def _is_arg_reduction(node: Node) -> bool:
    """Whether this is an argmax or argmin, which the compiler recognises by the index paired with a value."""
    return len(node.result_types) == 2 and node.result_types[1].dtype in ("i32", "i64", "ui32")


def _name(node: Node) -> str:
    return node.attrs.get("call_target_name", node.op)


def refusal_of(
    node: Node, table: Iterable[Refusal] = REFUSALS, release: Release | None = None
) -> Refusal | None:
    found = (row for row in table if _name(node) in row.operators or row.matches(node))
    return next((row for row in found if not row.is_lifted(node, release or current_release())), None)


def fix_for(refusal: Refusal, source: Source | None) -> str:
    known = (fix for path, fix in LIBRARY_FIXES.items() if source and source.file.endswith(path))
    in_jax = (
        refusal.code.jax_fix if refusal.code and refusal in REFUSALS and codes.is_from_jax(source) else ""
    )
    return next(known, in_jax or refusal.fix)


def lack_of(refusal: Refusal, release: Release | None = None) -> str:
    """What the device does not have, with the release's code for it."""
    release = release or current_release()
    what = (
        f"such operator for {refusal.what}"
        if refusal is COMPLEX and release.compiles_complex64
        else refusal.what
    )
    return f"{what} (NCC_{refusal.code.name})" if refusal.code and release.has_error_codes else what


def refuse(
    name: str, refusal: Refusal, source: Source | None, also: str = "", options: Options | None = None
) -> CompileError:
    """The error to raise for the operator `name`."""
    options, text = options or Options(), IMPORT_FAILED
    if refusal.code and options.release.has_error_codes and not options.uses_neuron_cc:
        text = refusal.code.message(op=name.removeprefix("aten::"), target=options.target or "this target")
    cause = f"{name} is not supported: the device has no {refusal.what}{also}"
    if refusal is COMPLEX and options.release.compiles_complex64:
        cause = f"{name} is not among the operators that take complex64, and none takes complex128{also}"
    return GraphError(text, cause=cause, fix=fix_for(refusal, source), source=source)


def check(graph: Graph, options: Options | None = None) -> None:
    """Raise for an operator that the device refuses, or else for one that localneuron has not built."""
    _check_operators(graph, options or Options())
    _check_built(graph)


def checked(program: Program, options: Options) -> Program:
    """Raise as `check` does, and for a broken rule. Return the program with the compiler's remarks."""
    _check_operators(program.graph, options)
    found: dict[object, Remark] = {}
    for node, remark in () if options.uses_neuron_cc else rules.remarks(program, options):
        is_refused = remark.outcome is Outcome.REFUSED
        if is_refused and (node.op not in RUNNABLE or not codes.carries_on()):
            raise codes.error_of(remark)
        line = remark.source and remark.source[:2]
        if is_refused or node.op in RUNNABLE or ops.is_runtime_op(node):
            found.setdefault((remark.text, line if is_refused else None), remark)
    _check_built(program.graph)
    return replace(program, remarks=tuple(found.values()))


def _check_operators(graph: Graph, options: Options) -> None:
    refused: dict[tuple[Refusal, object], Node] = {}
    suspects = forms.matching(graph, lambda node: refusal_of(node, REFUSALS, options.release))
    for node in (*suspects, *(x for x in graph.outputs if x.op == "parameter")):
        if refusal := refusal_of(node, REFUSALS, options.release):
            refused.setdefault((refusal, node.source and node.source[:2]), node)
    if refused:
        # Fourier transforms bring complex numbers with them; lead with the operator that the user wrote.
        first, *others = sorted(refused.items(), key=lambda entry: entry[0][0] is COMPLEX)
        lines = [f"\n  also:  {label(node)} at {node.source or 'an unknown line'}" for _, node in others]
        raise refuse(label(first[1]), first[0][0], first[1].source, "".join(lines[:_OTHERS_LISTED]), options)
    _check_one_library(graph)


def _check_built(graph: Graph) -> None:
    nested = {inner for node in graph.nodes for region in node.regions for inner in region.walk()}
    for node in forms.matching(graph, lambda node: node.op not in RUNNABLE):
        if (
            node in nested
            if ops.is_runtime_op(node)
            else node.op not in RUNNABLE and _name(node) not in ops.COMPLEX_VIEWS
        ):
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
    program = compiled.program
    for remark in program.remarks:
        codes.report(remark)
    for position in program.indices(Role.INPUT):
        if not (node := program.graph.inputs[position]).size and (users := program.graph.users[node]):
            EMPTY_INPUT.warn(
                "The compiler may refuse an empty input: tensor size must be more than 0",
                cause=f"{program.parameters[position].name} is a {node.type}",
                source=users[0].source,
            )
