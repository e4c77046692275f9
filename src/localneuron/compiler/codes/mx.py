"""Read the two custom calls of the MX formats, and refuse those that are malformed."""

import json
import math
from typing import Any, NamedTuple

from localneuron.compiler.codes import Code, rules
from localneuron.compiler.flags import FP8_FLAG, Options
from localneuron.graph.attributes import DotDims
from localneuron.graph.ir import Node

QUANTIZE, SCALED_DOT = "QuantizeMX", "__op$block_scaled_dot"
BLOCK, PACKED = 32, 4  # The values that share a scale, and those in one ui32.
ELEMENTS = {"float8_e4m3fn": "f8E4M3FN", "float8_e5m2": "f8E5M2"}

# Each code's text after the call's name, and its fix.
_OF_QUANTIZE = {
    "EVRF036": ("has invalid backend_config JSON", "Give a JSON object as its backend_config."),
    "EVRF037": ("operand count must be exactly 1 (input tensor)", "Pass one tensor."),
    "EVRF038": ("dim is invalid for input tensor rank", "Quantize along one of the last two dimensions."),
    "EVRF039": ("block_size must be 32", "Set block_size to 32."),
    "EVRF040": ("scale_method is unsupported", 'Set scale_method to "EMAX".'),
    "EVRF041": ("input type is unsupported", "Convert the input to bfloat16 or float16."),
    "EVRF042": (
        "is malformed",
        "Set dtype to float8_e4m3fn or float8_e5m2. Declare the data as uint32 with a quarter of the "
        "quantized dimension, and one 8-bit scale for every 32 values.",
    ),
    "EVRF057": (
        "must return a tuple with exactly 2 outputs",
        "Declare two results: the data and the scales.",
    ),
    "EVRF058": ("input dimension must be divisible by 4", "Pad the quantized dimension to a multiple of 4."),
}
_OF_SCALED_DOT = {
    "EVRF043": ("must have exactly 4 operands", "Pass lhs, rhs, lhs_scale and rhs_scale."),
    "EVRF044": ("LHS input type is unsupported", "Pass the uint32 data that QuantizeMX returns."),
    "EVRF045": ("output type is unsupported", "Declare the result as float32 or bfloat16."),
    "EVRF046": ("LHS tensor must have rank >= 2", "Reshape the left operand to a matrix."),
    "EVRF047": ("RHS tensor must have rank >= 2", "Reshape the right operand to a matrix."),
    "EVRF048": ("batch dimension mismatch", "Give both operands the same batch size."),
    "EVRF049": (
        "could not parse backend_config",
        "Give valid JSON, with integers in each list of dimensions.",
    ),
    "EVRF050": ("contracting dimension sizes mismatch", "Contract dimensions of the same size."),
    "EVRF053": (
        "contracting dimension overlaps with batch dimension",
        "Name each dimension in one list only.",
    ),
    "EVRF054": ("batch dimension index out of bounds", "Use batch dimensions from 0 to the rank minus 1."),
    "EVRF055": ("contracting dimension index out of bounds", "Use a dimension from 0 to the rank minus 1."),
}
CODES = {
    name: Code(name, f"{call} custom call {text}.", "a malformed MX call", fix)
    for call, table in ((QUANTIZE, _OF_QUANTIZE), ("ScaledMatmul", _OF_SCALED_DOT))
    for name, (text, fix) in table.items()
}
_UNDER_FP8_FLAG = Code(
    rules.E4M3FN.name,
    "Data type F8E4M3FN is not supported on TRN1/TRN2.",
    "MX with float8_e4m3fn before Trn3, or with that type read as e4m3",
    f"Compile for trn3, without {FP8_FLAG}.",
)
_NO_MX = Code("EVRF001", "Operator {op} is not supported.", "the MX formats before Trn3", "Compile for trn3.")


class Quantization(NamedTuple):
    dim: int
    dtype: str


class ScaledDot(NamedTuple):
    dims: DotDims
    dtype: str | None  # Of the packed elements, if the call names it.


def signature(call: Node) -> str:
    operands, results = (
        ", ".join(map(str, types)) for types in ([x.type for x in call.operands], call.result_types)
    )
    return f"{call.attrs['call_target_name']}({operands}) -> {results}"


def require(holds: object, code: str, call: Node) -> None:
    if not holds:
        raise CODES[code].error(call.source, signature(call))


def _object(text: object) -> dict[str, Any] | None:
    try:
        parsed = json.loads(str(text))
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _require_chip(call: Node, options: Options) -> None:
    if not options.chip.has_mx:
        raise _NO_MX.error(call.source, signature(call), op=call.attrs["call_target_name"])


def quantization(call: Node, options: Options) -> Quantization:
    require(len(call.operands) == 1, "EVRF037", call)
    require(len(call.result_types) == 2, "EVRF057", call)
    config = _object(call.attrs.get("backend_config"))
    require(config is not None, "EVRF036", call)
    given = {"dim": 0, "block_size": BLOCK, "scale_method": "EMAX", **(config or {})}
    (x,), (data, scales), dim = call.operands, call.result_types, given["dim"]
    require(type(dim) is int and -x.rank <= dim < x.rank and dim % x.rank >= x.rank - 2, "EVRF038", call)
    require(given["block_size"] == BLOCK, "EVRF039", call)
    require(given["scale_method"] == "EMAX", "EVRF040", call)
    require(x.dtype in ("bf16", "f16"), "EVRF041", call)
    dim %= x.rank
    require(x.shape[dim] % PACKED == 0, "EVRF058", call)
    dtype = ELEMENTS.get(str(given.get("dtype")), "")

    def divided(by: int) -> tuple[int, ...]:
        return tuple(-(-size // by) if d == dim else size for d, size in enumerate(x.shape))

    has_data = data.shape == divided(PACKED) if len(data.shape) == x.rank else data.size * PACKED == x.size
    require(dtype and data.dtype == "ui32" and has_data, "EVRF042", call)
    require(
        scales.size == math.prod(divided(BLOCK)) and scales.dtype in ("ui8", "i8", "f8E8M0FNU"),
        "EVRF042",
        call,
    )
    if dtype == "f8E4M3FN" and (options.reinterprets_fp8 or not options.chip.has_mx):
        raise _UNDER_FP8_FLAG.error(call.source, signature(call))
    _require_chip(call, options)
    return Quantization(dim, dtype)


def _dimension_lists(config: Any) -> list[tuple[int, ...]] | None:
    try:
        names = (f"{side}_{kind}_dimensions" for kind in ("batch", "contracting") for side in ("lhs", "rhs"))
        return [tuple(int(d) for d in config.get(name, ())) for name in names]
    except (AttributeError, TypeError, ValueError, OverflowError):
        return None


def scaled_dot(call: Node, options: Options) -> ScaledDot:
    require(len(call.operands) == 4, "EVRF043", call)
    x, y = call.operands[:2]
    require(x.dtype == "ui32", "EVRF044", call)
    require(not call.is_tuple and call.dtype in ("f32", "bf16"), "EVRF045", call)
    require(x.rank >= 2, "EVRF046", call)
    require(y.rank >= 2, "EVRF047", call)
    text = call.attrs.get("backend_config", "")
    outer = {} if text in ("", "None") else _object(text)
    config: Any = None if outer is None else outer.get("scaled_dot_backend_config", {})
    lists = _dimension_lists(config)
    require(lists, "EVRF049", call)
    batches, contracted = (lists or [])[:2], []
    for operand, batch, named in zip((x, y), batches, (lists or [])[2:], strict=True):
        contracted.append(dim := named[0] if named else operand.rank - 1)
        require(all(0 <= d < operand.rank for d in batch), "EVRF054", call)
        require(0 <= dim < operand.rank, "EVRF055", call)
        require(dim not in batch, "EVRF053", call)
    sizes = {math.prod(each.shape[d] for d in batch) for each, batch in zip((x, y), batches, strict=True)}
    require(len(batches[0]) != len(batches[1]) or len(sizes) == 1, "EVRF048", call)
    require(x.shape[contracted[0]] == y.shape[contracted[1]], "EVRF050", call)
    _require_chip(call, options)
    dims = DotDims(batches[0], batches[1], (contracted[0],), (contracted[1],))
    return ScaledDot(dims, ELEMENTS.get(str(config.get("element_dtype"))))
