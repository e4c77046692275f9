"""The rules that the compiler holds operators and types to. To add one, add a row to `RULES`.

A rule may look only at a node's form (see `graph/forms.py`), and at the operator that its source names.
It is about what the real framework hands to the real compiler. Our lowerings of PyTorch's operators use
the same StableHLO operators for other ends, so a rule names the PyTorch operators that it concerns.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from localneuron.compiler import codes
from localneuron.compiler.codes import Code, indices, is_from_torch
from localneuron.compiler.flags import FP8_FLAG, Options
from localneuron.compiler.program import Outcome, Program, Remark, Role
from localneuron.graph import forms, ops
from localneuron.graph.ir import Node
from localneuron.graph.types import finite_range, is_float, is_integer, itemsize

Test = Callable[[Node, Options], object]

_LATER = "later releases refuse it with {}, and this one's manual does not say"
_UNSURE = "the compiler refuses the like with {}, but no page says that this is such a case"
_UNCONFIRMED = "AWS announced a default for this release that refuses it with {}. That is unconfirmed"


@dataclass(frozen=True)
class Rule:
    code: Code
    operators: tuple[str, ...]  # StableHLO's. With none, the rule sees every node.
    matches: Test
    is_certain: Test = lambda node, options: True  # Otherwise it only warns.


def operator_of(node: Node) -> str:
    """The framework's name for the operator that `node` is part of."""
    return node.source.operator.rpartition("/")[2].rstrip("_") if node.source else ""


def is_asked(node: Node, *torch_operators: str) -> bool:
    """Whether the real compiler gets this node: it is not ours, or it is part of one of these operators."""
    return not is_from_torch(node.source) or operator_of(node).removeprefix("aten::") in torch_operators


def dtypes(node: Node) -> list[str]:
    return [type.dtype for value in (node, *node.operands) for type in value.result_types]


def label(node: Node) -> str:
    """The operator's name in messages: PyTorch's if it has one, else StableHLO's."""
    if node.source and is_from_torch(node.source):
        return node.source.operator
    return node.attrs.get("call_target_name", node.op)


def _exceeds_one(node: Node, *attributes: str) -> bool:
    return all(any(factor > 1 for factor in node.attrs.get(name, ())) for name in attributes)


def _is_jax_sort(node: Node) -> bool:
    """Whether this `top_k` is our stand-in for a sort."""
    return not is_from_torch(node.source) and operator_of(node) == "sort"


def _is_wide_integer(dtype: str) -> bool:
    return is_integer(dtype) and itemsize(dtype) >= 4


def _combines(scatter: Node) -> bool:
    asked = is_asked(
        scatter, *"scatter scatter_add scatter_reduce index_add index_put _index_put_impl put".split()
    )
    return asked and scatter.attrs.get("combiner", "replace") != "replace"


def _is_integer_scatter(node: Node, options: Options) -> bool:
    dtype = node.result_types[0].dtype
    is_downcast = options.has_integer_flags and _is_wide_integer(dtype)
    return _combines(node) and (is_integer(dtype) or dtype == "i1") and not is_downcast


def _is_odd_shift(node: Node, options: Options) -> bool:
    widths = (4, 8) if options.keeps_int64 else (4,)
    return itemsize(node.dtype) not in widths and is_asked(
        node, "bitwise_right_shift", "__rshift", "__irshift"
    )


def _is_large_uint64(node: Node, options: Options) -> bool:
    if node.dtype != "ui64" or options.keeps_int64:
        return False
    values = node.attrs["value"].array  # The type's own limit stands for "no limit".
    return bool(np.any((values >= 2**32) & (values != finite_range("ui64")[1])))


def _has_type(*names: str) -> Test:
    wanted = frozenset(names)
    return lambda node, _: not wanted.isdisjoint(dtypes(node))


def _has_foreign_fp8(node: Node, options: Options) -> bool:
    return not options.chip.has_mx and not options.reinterprets_fp8 and "f8E4M3FN" in dtypes(node)


# Those that the compiler's manual lists.
KNOWN_CALLS = frozenset(
    [
        *(
            f"AwsNeuron{name}"
            for name in """
            Erf Gelu GeluApprxTanh GeluBackward Silu SiluBackward RmsNorm Softmax SoftmaxBackward
            CollectiveMatmul IntMatmult ArgMax ArgMin TopK DropoutMaskV1 CustomNativeKernel CustomOp
            DevicePrint LNCShardingConstraint TransferWithStaticRing ModuleMarkerStart-Forward
            ModuleMarkerStart-Backward ModuleMarkerEnd-Forward ModuleMarkerEnd-Backward
            """.split()
        ),
        *("ResizeNearest", "ResizeBilinear", "ResizeNearestGrad"),
        *("NeuronBoundaryMarker-Start", "NeuronBoundaryMarker-End"),
    ]
)
# XLA's own, which the real stack may expand before the compiler looks.
XLA_CALLS = (
    "ApproxTopK",
    "Eigh",
    "Lu",
    "PartialReduce",
    "SPMD",
    "Sharding",
    "TopK",
)


def _is_unknown_call(node: Node, _: Options) -> bool:
    target = node.attrs["call_target_name"]
    return target not in KNOWN_CALLS and not target.startswith((*XLA_CALLS, *ops.COMPLEX_VIEWS))


E4M3FN = Code(
    "EVRF051",
    "Data type F8E4M3FN is not supported on TRN1/TRN2. Target TRN3 or later hardware, or use the "
    f"{FP8_FLAG} flag to cast F8E4M3FN to F8E4M3.",
    "float8_e4m3fn, which the chip lacks",
    f"Keep the values within 240, and compile with --internal-hlo2tensorizer-options={FP8_FLAG}.",
    "Use jnp.float8_e4m3, and keep the values within 240.",
    twin="ESPP047",
)
UNKNOWN_CALL = Code(
    "EHCA005",
    "Encountered a custom call instruction with a target name that is not recognized: {op}.",
    "a custom call that it does not know",
    "Call one of the compiler's own targets, such as AwsNeuronSilu, or write an NKI kernel.",
    twin="EVRF015",
)
_SOLVE = replace(
    codes.OPERATOR,
    text=codes.OPERATOR.text.format(op="triangular-solve"),
    what="a triangular solve",
    fix="Multiply by torch.inverse(A), or solve on the CPU.",
    jax_fix="Solve on the CPU, outside jit.",
)

RULES = (
    Rule(E4M3FN, (), _has_foreign_fp8),
    Rule(codes.FP8_FNUZ, (), _has_type("f8E4M3FNUZ", "f8E5M2FNUZ")),
    Rule(codes.FP8, (), _has_type("f8E3M4")),
    Rule(codes.FP8, (), lambda node, options: not options.chip.has_mx and "f8E8M0FNU" in dtypes(node)),
    Rule(
        _SOLVE,
        (),
        lambda node, _: (
            node.op == "triangular_solve"
            or (
                node.source
                and node.source.operator in ("aten::triangular_solve", "aten::linalg_solve_triangular")
            )
        ),
    ),
    Rule(codes.OPERATOR, ("cholesky",), lambda node, _: True),
    Rule(UNKNOWN_CALL, ("custom_call",), _is_unknown_call),
    Rule(
        codes.SORT,
        ("top_k",),
        lambda node, options: _is_jax_sort(node) and options.chip.has_gen3_instructions,
    ),
    Rule(
        Code(
            "ESFH002",
            "Encountered a unsigned 64-bit integer constant with a value that cannot be safely converted to "
            "32-bit representation.",
            "a uint64 constant that does not fit in 32 bits",
            "Keep the constant below 2**32, and use torch.uint32.",
            "Keep the constant below 2**32, and use jnp.uint32.",
        ),
        ("constant",),
        _is_large_uint64,
        lambda _, options: not options.may_keep_int64,
    ),
    Rule(
        Code(
            "EVRF006",
            "Encountered a RNGBitGenerator operation using a random number generation algorithm other than "
            "RNG_DEFAULT.",
            "a random generator with a named algorithm",
            "Leave the algorithm at its default.",
            "Use jax.random, or leave out the algorithm of lax.rng_bit_generator.",
        ),
        ("rng_bit_generator",),
        lambda node, _: "DEFAULT" not in str(node.attrs["rng_algorithm"]),
    ),
    Rule(
        Code(
            "EVRF010",
            "Operation convolution does not support both input dilation and kernel dilation simultaneously.",
            "a convolution whose input and kernel are both dilated",
            "Give a transposed convolution, or one that is trained, a stride or a dilation but not both.",
            "Use lhs_dilation or rhs_dilation. A gradient has both if its convolution is strided and "
            "dilated.",
        ),
        ("convolution",),
        lambda node, _: _exceeds_one(node, "lhs_dilation", "rhs_dilation"),
    ),
    Rule(
        Code(
            "EVRF011",
            "Encountered strided convolution combined with dilated input, which is not supported.",
            "a strided convolution of a dilated input",
            "Upsample and downsample in two convolutions.",
            "Use window_strides or lhs_dilation, and slice the result for the other.",
        ),
        ("convolution",),
        lambda node, _: _exceeds_one(node, "lhs_dilation", "window_strides"),
    ),
    Rule(
        Code(
            "EVRF013",
            "TopK does not support int32 or int64 input tensors.",
            "topk of integers",
            "Convert the input with .float().",
            "Convert the input with .astype(jnp.float32).",
        ),
        ("top_k",),
        lambda node, _: (
            is_asked(node, "topk") and not _is_jax_sort(node) and not is_float(node.operands[0].dtype)
        ),
        lambda node, _: _is_wide_integer(node.operands[0].dtype),
    ),
    Rule(
        Code(
            "EVRF016",
            "The scatter-reduce operation cannot perform reduction logic if the data being scattered or the "
            "destination tensor is using an integer or boolean data type.",
            "a scatter that reduces integers or booleans",
            "Convert the tensors with .float().",
            "Convert the arrays with .astype(jnp.float32).",
        ),
        ("scatter",),
        _is_integer_scatter,
    ),
    Rule(
        Code(
            "EVRF017",
            "Encountered a reduce-window operation with base dilation (input dilation) greater than 1, which "
            "is not supported.",
            "pooling of a dilated input",
            "Pad between the elements first.",
            "Leave base_dilation out, and pad between the elements with lax.pad.",
        ),
        ("reduce_window",),
        lambda node, _: _exceeds_one(node, "base_dilations"),
    ),
    Rule(
        Code(
            "EVRF018",
            "Encountered a reduce-window operation with window dilation greater than 1, which is not "
            "supported.",
            "pooling with a dilation",
            "Pool strided slices of the input.",
            "Leave window_dilation out, and pool strided slices of the input.",
        ),
        ("reduce_window",),
        lambda node, _: _exceeds_one(node, "window_dilations"),
        lambda node, _: not is_from_torch(node.source),  # torch-xla runs a dilated pool on the CPU.
    ),
    Rule(
        Code(
            "EVRF019",
            "Encountered a reduce-window operation with more or less than 2 operands. Support for "
            "reduce_window is available for exactly one input tensor and one initial value for reduction.",
            "pooling of several operands at once",
            "Pool each by itself.",
            "Call lax.reduce_window once for each array.",
        ),
        ("reduce_window",),
        lambda node, _: node.is_tuple,
    ),
    Rule(
        Code(
            "EVRF022",
            "Shift-right-arithmetic operation on non 32-bit inputs is not supported. Cast the first "
            "argument's data type to be S32, U32, or F32.",
            "a right shift of signed integers that do not have 32 bits",
            "Convert the input with .to(torch.int32).",
            "Convert the input with .astype(jnp.int32).",
        ),
        ("shift_right_arithmetic",),
        _is_odd_shift,
        lambda node, options: itemsize(node.dtype) < 4 or not options.may_keep_int64,
    ),
)

# Indices that are known at compile time.

_RANGES = (
    "Operation {op} encountered out of bound indices. Operation iota produces index values in range "
    "[{lowest}, {end}), while the operand dimension only allows indices in [0, {allowed})."
)
_SCATTER_RANGE = Code(
    "EVRF031",
    _RANGES,
    "a scatter whose indices count past the end of the tensor",
    "Make the torch.arange no longer than the dimension that it indexes.",
    "Make the iota no longer than the dimension that it indexes.",
)
_GATHER_RANGE = Code(
    "EVRF056",
    f"{_RANGES} This may indicate misconfigured model parameters (e.g., max_position_embeddings < "
    "sequence_length).",
    "a gather whose indices count past the end of the tensor",
    "Shorten the sequence, or enlarge the table that it indexes, as with max_position_embeddings.",
)
_CONSTANT_RANGE = Code(
    "ESMP002",
    "Constant index out of bound: {op} has indices in [{lowest}, {end}), and the dimension allows [0, "
    "{allowed}).",
    "a constant index that is out of range",
    "Correct the index, or enlarge the tensor.",
)


def _of_indices(node: Node, options: Options, known: Mapping[Node, np.ndarray]) -> Remark | None:
    if (found := indices.overrun(node, known)) is None:
        return None
    if node.op == "scatter" and not found.is_plain and not is_from_torch(node.source):
        return None  # JAX drops such a write on purpose.
    counted = _SCATTER_RANGE if node.op == "scatter" else _GATHER_RANGE
    code = counted if found.counts else _CONSTANT_RANGE
    if not code.is_in(options.release):
        return code.doubt(node.source, _LATER)
    return code.refusal(node.source, label(node), op=node.op, end=found.highest + 1, **found._asdict())


# The operators with no datapath for integers, by their names in `--implicit-integer-downcast`.


def _downcast_code(name: str, kind: str, text: str, what: str) -> Code:
    allow = f"or allow the loss with --implicit-integer-downcast={kind}."
    torch, jax = (".int()", ".astype(jnp.int32)") if kind == "pow" else (".float()", ".astype(jnp.float32)")
    return Code(name, text, what, *(f"Convert the operands with {how}, {allow}" for how in (torch, jax)))


_REDUCES_IN_FLOAT = (
    " performs its reduction compute in floating point (f32) and does not support 32-bit or 64-bit integer "
    "operands on this target; integer values lose precision for magnitudes larger than 2^24."
)
_DOWNCAST_CODES = {
    kind: _downcast_code(name, kind, text, what)
    for name, kind, text, what in (
        (
            "EVRF035",
            "dot",
            "Opcode (dot) does not support 32-bit or 64-bit integer operands on this target.",
            "a matmul of integers",
        ),
        (
            "EVRF060",
            "scatter",
            "Scatter does not support {bits}-bit integer operands on this target; they are converted to f32, "
            "which loses precision for values larger than 2^24.",
            "a scatter that reduces integers",
        ),
        ("EVRF061", "all_reduce", f"AllReduce{_REDUCES_IN_FLOAT}", "an all-reduce of integers"),
        (
            "EVRF062",
            "pow",
            "Opcode (power) does not support 64-bit integer operands on this target; they are downcast to "
            "32-bit integer, which loses precision for values larger than 2^31.",
            "a power of int64 values",
        ),
        ("EVRF063", "reduce_scatter", f"ReduceScatter{_REDUCES_IN_FLOAT}", "a reduce-scatter of integers"),
    )
}
INTEGER_DOT = _DOWNCAST_CODES["dot"]
_INTEGER_SCAN = replace(INTEGER_DOT, what="a cumsum of int64 values", fix="Use x.float().cumsum(dim).long().")


def downcast_kind(node: Node, options: Options) -> str | None:
    """The name of `node` in `--implicit-integer-downcast`, if the chip must narrow its integers."""
    if (
        not node.operands
        or node.operands[0].is_tuple
        or not _is_wide_integer(dtype := node.operands[0].dtype)
    ):
        return None
    is_64_bit = itemsize(dtype) == 8
    match node.op:
        # `_int_mm` has 8-bit operands, which only our lowering widens.
        case "dot_general" if (is_64_bit or options.chip.has_gen3_instructions) and operator_of(
            node
        ) != "aten::_int_mm":
            return "dot"
        case "scatter" if not node.is_tuple and _combines(node):
            return "scatter"
        case "all_reduce" | "reduce_scatter" if node.attrs.get("combiner") not in (None, "and", "or"):
            return node.op
        case "power" if is_64_bit:
            return "pow"
        case "multiply" if is_64_bit and operator_of(node) == "aten::pow":  # We unroll small powers.
            return "pow"
    return None


def _of_downcast(node: Node, options: Options) -> Remark | None:
    kind, release = downcast_kind(node, options), options.release
    refuses_dots = release.has_error_codes and not (options.has_integer_flags and "dot" in options.downcasts)
    refuses_dots &= "evrf_035" not in options.disable_hlo_operand_type_check
    reported = "public reports meet {} here, though this release's manual does not say"
    if node.op == "reduce_window" and refuses_dots and node.result_types[0].dtype == "i64":
        # The real compiler turns a running sum into a matmul.
        return _INTEGER_SCAN.doubt(node.source, reported) if operator_of(node) == "aten::cumsum" else None
    if kind is None:
        return None
    code, bits = _DOWNCAST_CODES[kind], 8 * itemsize(node.operands[0].dtype)
    if not options.has_integer_flags:
        return code.doubt(node.source, reported) if refuses_dots and (kind, bits) == ("dot", 64) else None
    if kind not in options.downcasts:
        return code.refusal(node.source, label(node), bits=bits)
    if options.may_refuse_downcasts:
        return code.doubt(node.source, _UNCONFIRMED)
    narrow, limit = ("int32", "2^31") if kind == "pow" else ("float32", "2^24")
    text = f"The compiler downcasts {code.what} to {narrow}, which is exact only up to {limit}"
    cause = f"the chip has no datapath for it. Under --implicit-integer-downcast=none it is NCC_{code.name}"
    return Remark(
        Outcome.WARNS, text, cause, code.fix_at(node.source).partition(", or allow")[0] + ".", node.source
    )


def _of_rule(rule: Rule, node: Node, options: Options) -> Remark:
    if not rule.code.is_in(options.release):
        return rule.code.doubt(node.source, _LATER)
    if not rule.is_certain(node, options):
        return rule.code.doubt(node.source, _UNSURE)
    absent = next((dtype for dtype in dtypes(node) if dtype in ("f8E3M4", "f8E8M0FNU")), "")
    name = node.attrs.get("call_target_name", node.op)
    return rule.code.refusal(node.source, label(node), op=name, target=options.target, type=absent.upper())


def remarks(program: Program, options: Options) -> Iterator[tuple[Node, Remark]]:
    """What the compiler has to say about each node of the program."""
    graph, parameters = program.graph, program.parameters
    known = {
        graph.inputs[i]: program.weights[parameters[i].name]
        for i in program.indices(Role.WEIGHT)
        if parameters[i].name in program.weights and is_integer(graph.inputs[i].dtype)
    }

    def broken(node: Node) -> list[Rule]:
        return [x for x in RULES if (not x.operators or node.op in x.operators) and x.matches(node, options)]

    def is_suspect(node: Node) -> object:
        return node.op in ("gather", "scatter") or broken(node) or _of_downcast(node, options)

    for node in (*forms.matching(graph, is_suspect), *(x for x in graph.outputs if x.op == "parameter")):
        for rule in broken(node):
            yield node, _of_rule(rule, node, options)
        if node.op in ("gather", "scatter") and (remark := _of_indices(node, options, known)):
            yield node, remark
        if remark := _of_downcast(node, options):
            yield node, remark
