"""Expand the custom calls of Trainium3's MX formats into plain operators, with the chip's rounding."""

import math

import ml_dtypes

from localneuron import differences
from localneuron.compiler.codes import mx
from localneuron.compiler.codes.mx import BLOCK, PACKED
from localneuron.compiler.flags import Options
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import NUMPY_TYPES, itemsize

differences.Matched(
    "`QuantizeMX` packs four neighbours in a word, the first in its lowest byte. A scaled matmul that names "
    "no `element_dtype` reads what `QuantizeMX` wrote, and else `float8_e4m3fn`.",
    "inferred",
)
_ODD_LAYOUT = differences.NotBuilt(
    "A scaled matmul with factorized scales, MXFP4, or unequal batch shapes",
    "Only the layout that `QuantizeMX` returns is read.",
)

_MANTISSA_BITS, _BIAS = 23, 127


def _power_of_two(biased: Node) -> Node:
    return ops.bitcast(ops.binary("shift_left", biased, _MANTISSA_BITS), "f32")


def _for_each_value(scales: Node, length: int) -> Node:
    """Repeat the scale of each block along the last dimension."""
    repeated = ops.broadcast_in_dim(scales, (*scales.shape, BLOCK), range(scales.rank))
    flat = ops.reshape(repeated, (*scales.shape[:-1], scales.shape[-1] * BLOCK))
    return ops.slice_dim(flat, flat.rank - 1, 0, length)


def _quantized(call: Node, options: Options) -> list[Node]:
    dim, dtype = mx.quantization(call, options)
    last = call.operands[0].rank - 1
    x = ops.move_dim(ops.convert(call.operands[0], "f32"), dim, last)
    *rows, length = x.shape
    padded = ops.pad(ops.absolute(x), 0, [0] * x.rank, [0] * last + [-length % BLOCK])
    largest = ops.reduce("maximum", ops.reshape(padded, (*rows, -(-length // BLOCK), BLOCK)), [x.rank])
    exponents = ops.binary("shift_right_logical", ops.bitcast(largest, "i32"), _MANTISSA_BITS) & 0xFF
    # One binade more than the OCP's sample leaves, so that no value rounds up past the largest.
    scales = ops.maximum(exponents - (ml_dtypes.finfo(NUMPY_TYPES[dtype]).maxexp - 2), 0)
    values = ops.convert(x * _for_each_value(_power_of_two(2 * _BIAS - scales), length), dtype)
    words = ops.bitcast(ops.reshape(values, (*rows, length // PACKED, PACKED)), "ui32")
    results = zip((words, ops.convert(scales & 0xFF, "ui8")), call.result_types, strict=True)
    return [
        ops.bitcast(ops.reshape(ops.move_dim(y, last, dim), type.shape), type.dtype) for y, type in results
    ]


def _packed_type(words: Node) -> str:
    while words.op in ops.MOVEMENT:
        words = words.operands[0]
    made_from = words.operands[0].dtype if words.op == "bitcast_convert" else ""
    return made_from if made_from in mx.ELEMENTS.values() else "f8E4M3FN"


def _not_built(call: Node) -> Exception:
    return _ODD_LAYOUT.error(
        "This layout of a scaled matmul is not built",
        cause=f"it is {mx.signature(call)}",
        fix="Pass uint32 data and 8-bit scales as QuantizeMX returns them, with equal batch dimensions.",
        source=call.source,
    )


def _dequantized(call: Node, words: Node, scales: Node, dim: int, dtype: str | None) -> Node:
    """In bf16, which holds an 8-bit float times a power of two exactly."""
    length, last = words.shape[dim] * PACKED, words.rank - 1
    blocks = tuple(-(-length // BLOCK) if d == dim else size for d, size in enumerate(words.shape))
    if words.dtype != "ui32" or scales.shape != blocks or itemsize(scales.dtype) != 1:
        raise _not_built(call)
    values = ops.bitcast(ops.move_dim(words, dim, last), dtype or _packed_type(words))
    values = ops.convert(ops.reshape(values, (*values.shape[:-2], length)), "f32")
    biased = ops.convert(ops.bitcast(ops.move_dim(scales, dim, last), "ui8"), "i32")
    # The smallest scale is subnormal in fp32, so it is applied in two steps.
    factors = ops.select(ops.eq(biased, 0xFF), math.nan, _power_of_two(ops.maximum(biased, 1)))
    halves = ops.select(ops.eq(biased, 0), 0.5, ops.full_like(factors, 1))
    values = values * _for_each_value(halves, length) * _for_each_value(factors, length)
    return ops.move_dim(ops.convert(values, "bf16"), last, dim)


def _scaled_dot(call: Node, options: Options) -> list[Node]:
    dims, dtype = mx.scaled_dot(call, options)
    x, y = (
        _dequantized(call, call.operands[side], call.operands[side + 2], dims.contracting(side)[0], dtype)
        for side in (0, 1)
    )
    if [x.shape[d] for d in dims.batch(0)] != [y.shape[d] for d in dims.batch(1)]:
        raise _not_built(call)
    if (product := ops.dot_general(x, y, dims, "f32")).size != call.size:
        raise _not_built(call)
    return [ops.convert(ops.reshape(product, call.shape), call.dtype)]


EXPANSIONS = {mx.QUANTIZE: _quantized, mx.SCALED_DOT: _scaled_dot}
