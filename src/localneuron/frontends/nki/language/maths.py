"""Elementwise operations, reductions, and what is composed of them."""

import builtins
import math
from collections.abc import Callable
from functools import reduce as fold
from typing import Any

import numpy as np

from localneuron import differences
from localneuron.frontends.nki import signatures
from localneuron.frontends.nki.core import accesses, dtypes, emit
from localneuron.frontends.nki.core.indices import Index
from localneuron.frontends.nki.core.masks import NOTHING, Region, region_of
from localneuron.frontends.nki.core.tensors import Tensor, sizes_of
from localneuron.frontends.nki.core.trace import current, refuse
from localneuron.kernels import functions
from localneuron.kernels.errors import KernelError, listed
from localneuron.kernels.formats import FLOATS, INTEGERS, promoted
from localneuron.kernels.ir import EITHER, GPSIMD, PSUM, SCALAR, VECTOR

_INVERTED_BOOL = differences.WrongResult("`nl.invert` of a bool tile leaves True true.", "manual")

_ON_VECTOR = frozenset(
    {"abs", "copy", "negative", "reciprocal", "relu", "sign", "square", *functions.DERIVED}
)
_EXACT_ON_GPSIMD = frozenset({"add", "multiply", "subtract"})


def check_bitvec(op: str, api: str, *operands: Any) -> None:
    if op in functions.BITVEC and builtins.any(
        x.format in FLOATS if type(x) is Tensor else isinstance(x, float) and not x.is_integer()
        for x in operands
    ):
        raise KernelError(
            f"Bitvec operator '{op}' of '{api}' expects integer data types",
            cause="it works on bit patterns, and an operand is a float",
            fix="Reinterpret the tile with .view(np.uint32), or cast it.",
        )


def is_exact(ops: tuple[str | None, ...], format: str, *operands: Any) -> bool:
    """Whether these are 32-bit integer sums or products, which GpSimd computes without fp32."""
    return (
        format in ("i32", "ui32")
        and _EXACT_ON_GPSIMD.issuperset(filter(None, ops))
        and builtins.all(
            x.format in INTEGERS if type(x) is Tensor else not isinstance(x, float) for x in operands
        )
    )


def is_column(x: Any) -> bool:
    """Whether `x` is a number, or has one number for each partition."""
    return type(x) is not Tensor or builtins.all(
        size == 1 or not stride for size, stride in zip(x.sizes[1:], x.strides[1:], strict=True)
    )


def binary(op: str, x: Any, y: Any, dtype: Any = None, mask: Any = None) -> Tensor:
    x, y = dtypes.unboxed(x), dtypes.unboxed(y)
    types = [dtypes.type_of_number(v) if isinstance(v, dtypes.NUMBERS) else None for v in (x, y)]
    x, y = emit.tile_or_number(x, "x", op), emit.tile_or_number(y, "y", op)
    format = promoted(types[0] or x.format, types[1] or y.format)
    if op in functions.BITVEC:
        check_bitvec(op, op, x, y)
        format = format if format in INTEGERS else (x if type(x) is Tensor else y).format
    elif op in functions.COMPARISONS or op in functions.LOGICAL:
        format = "i1"
    shape = emit.common_shape(op, x=x, y=y)
    is_swapped = type(x) is not Tensor or (is_column(x) and not is_column(y))
    x, y = (y, x) if is_swapped else (x, y)
    exact = is_exact((op,), format if dtype is None else dtypes.name_of(dtype), x, y)
    if is_column(y):
        instruction, engine = "tensor_scalar", EITHER if op in ("add", "multiply") and not exact else VECTOR
    else:
        instruction, engine = "tensor_tensor", VECTOR
        y = emit.in_sbuf(y) if x.storage.space == PSUM else y
    params = op, is_swapped, None, False, exact
    return emit.elementwise(instruction, engine, [x, y, None], params, shape, format, mask, dtype)


def require_bias(api: str) -> None:
    if current().direct:
        refuse(
            "Bias tensor of an activation op must be specified in allocated NKI kernels.",
            cause=f"'{api}' is an activation, for which the compiler would have to allocate a tile of zeros",
            fix="Call nisa.activation with bias= a tile of your own.",
        )


def unary(op: str, x: Any, dtype: Any = None, mask: Any = None) -> Tensor:
    x = emit.on_chip(x, "x", op)
    check_bitvec(op, op, x)
    if op == "invert" and x.format == "i1":
        current().once(
            _INVERTED_BOOL.report,
            "nl.invert gives wrong results for bool tiles",
            cause="the device inverts all eight bits, so that True stays true",
            fix="Use nl.logical_not.",
        )
    if op in ("invert", "logical_not", "reciprocal"):
        format, params = "i1" if op == "logical_not" else x.format, (op, False, None, False, False)
        return emit.elementwise("tensor_scalar", VECTOR, [x, 0, None], params, x.sizes, format, mask, dtype)
    if op not in _ON_VECTOR:
        require_bias(op)
    return emit.elementwise("activation", SCALAR, [x, 1, None], (op, None, 0), x.sizes, x.format, mask, dtype)


@signatures.api
def copy(src: Any, *, mask: Any = None, dtype: Any = None) -> Tensor:
    """A copy of a tile."""
    src = emit.on_chip(src, "src", "copy")
    return emit.elementwise("copy", EITHER, [src], (), src.sizes, src.format, mask, dtype)


def free_axes(x: Tensor, axis: Any, api: str) -> tuple[int, ...]:
    rank = len(x.sizes)
    axes = sizes_of(range(rank) if axis is None else axis)
    if not axes or not builtins.all(-rank < a < rank and a for a in axes):
        raise KernelError(
            f"Invalid axis {listed(axes)} for 'x{listed(x.sizes)}' of '{api}': only free "
            "dimensions can be reduced",
            cause="axis 0 lies across the partitions, and the vector engine works within each",
            fix="Transpose the tile, multiply by a tile of ones, or use nisa.tensor_partition_reduce.",
        )
    return tuple(sorted({a % rank for a in axes}))


def reduced(
    op: str,
    x: Tensor,
    axes: tuple[int, ...],
    dtype: Any = None,
    mask: Any = None,
    keepdims: bool = False,
    factor: float | None = 1,
    format: str | None = None,
) -> Tensor:
    """Emit a reduction, and multiply it by `factor`. A factor of None gives the mean."""
    region, format = region_of(mask, x.sizes), format or x.format

    def remaining(values: Any, unit: Any) -> tuple:
        kept = tuple(
            unit if a in axes else v for a, v in enumerate(values) if keepdims or a not in axes or not a
        )
        return kept + (unit,) * (len(kept) == 1)

    shape, engine = remaining(x.sizes, 1), GPSIMD if 0 in axes else VECTOR
    if region is NOTHING:
        return emit.produce("reduce", engine, (), (), shape, format, region, dtype=dtype)
    src = accesses.read(current(), x, region)
    factor = 1 / math.prod(src.shape[axis] for axis in axes) if factor is None else factor
    part, keep = (Region(remaining(region.box, (0, 1))), region.keep) if region else (None, None)
    return emit.produce(
        "reduce", engine, [src], (op, axes, factor), shape, format, part, dtype=dtype, keep=keep
    )


def _named(function: Callable[..., Tensor], name: str, doc: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return signatures.api(function)


def _binary(op: str) -> Callable[..., Tensor]:
    def by_position(x: Any, y: Any, dtype: Any = None, mask: Any = None) -> Tensor:
        return binary(op, x, y, dtype, mask)

    def function(x: Any, y: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
        return binary(op, x, y, dtype, mask)

    chosen = by_position if op in ("mod", "fmod") else function  # As the SDK's reference has them.
    return _named(chosen, op, f"`{op}` of two tiles or numbers, element by element. They are broadcast.")


def _unary(op: str) -> Callable[..., Tensor]:
    def function(x: Any = None, *, dtype: Any = None, mask: Any = None, data: Any = None) -> Tensor:
        return unary(op, data if x is None else x, dtype, mask)

    return _named(function, op, f"`{op}` of each element of a tile.")


def _reduction(name: str, op: str) -> Callable[..., Tensor]:
    def function(x: Any, axis: Any, *, dtype: Any = None, mask: Any = None, keepdims: bool = False) -> Tensor:
        x = emit.on_chip(x, "x", name)
        format = "i1" if name == "all" else "f32" if name == "mean" and x.format in INTEGERS else None
        factor = None if name == "mean" else 1
        return reduced(op, x, free_axes(x, axis, name), dtype, mask, keepdims, factor, format)

    return _named(function, name, f"`{name}` along free axes of a tile.")


add, subtract, multiply, divide, power = map(_binary, "add subtract multiply divide power".split())
maximum, minimum, mod, fmod = map(_binary, "maximum minimum mod fmod".split())
bitwise_and, bitwise_or, bitwise_xor = map(_binary, "bitwise_and bitwise_or bitwise_xor".split())
left_shift, right_shift, equal, not_equal = map(_binary, "left_shift right_shift equal not_equal".split())
greater, greater_equal, less, less_equal = map(_binary, "greater greater_equal less less_equal".split())
logical_and, logical_or, logical_xor = map(_binary, "logical_and logical_or logical_xor".split())
abs, negative, sign, trunc, floor, ceil = map(_unary, "abs negative sign trunc floor ceil".split())
exp, log, cos, sin, tan, tanh, arctan = map(_unary, "exp log cos sin tan tanh arctan".split())
sqrt, rsqrt, square, reciprocal, sigmoid, relu = map(
    _unary, "sqrt rsqrt square reciprocal sigmoid relu".split()
)
gelu, gelu_dx, gelu_apprx_tanh, silu, silu_dx = map(
    _unary, "gelu gelu_dx gelu_apprx_tanh silu silu_dx".split()
)
erf, erf_dx, softplus, mish, invert, logical_not = map(
    _unary, "erf erf_dx softplus mish invert logical_not".split()
)
max, min, prod = _reduction("max", "maximum"), _reduction("min", "minimum"), _reduction("prod", "multiply")
sum, mean, all = _reduction("sum", "add"), _reduction("mean", "add"), _reduction("all", "logical_and")


@signatures.api
def var(x: Any, axis: Any, *, dtype: Any = None, mask: Any = None, keepdims: bool = False) -> Tensor:
    """The variance along free axes of a tile."""
    x = emit.on_chip(x, "x", "var")
    centred = binary(
        "subtract", x, mean(x, axis, dtype=np.float32, mask=mask, keepdims=True), np.float32, mask
    )
    dtype = dtype if dtype is not None else x.dtype if x.format in FLOATS else np.float32
    return mean(unary("square", centred, mask=mask), axis, dtype=dtype, mask=mask, keepdims=keepdims)


def _first_given(*dtypes: Any) -> Any:
    return next(dtype for dtype in dtypes if dtype is not None)


@signatures.api
def softmax(x: Any, axis: Any, *, dtype: Any = None, compute_dtype: Any = None, mask: Any = None) -> Tensor:
    """The softmax along free axes of a tile."""
    x = emit.on_chip(x, "x", "softmax")
    lowered = binary("subtract", x, max(x, axis, mask=mask, keepdims=True), np.float32, mask)
    powers = unary("exp", lowered, mask=mask)
    total = sum(powers, axis, mask=mask, keepdims=True)
    return binary("divide", powers, total, _first_given(dtype, compute_dtype, x.dtype), mask)


@signatures.api
def rms_norm(
    x: Any,
    w: Any,
    axis: Any,
    n: int,
    epsilon: float = 1e-6,
    *,
    dtype: Any = None,
    compute_dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    """`x / sqrt(sum(x * x) / n + epsilon) * w`."""
    x = emit.on_chip(x, "x", "rms_norm")
    squares = sum(unary("square", x, np.float32, mask), axis, mask=mask, keepdims=True)
    scale = unary(
        "rsqrt", binary("add", binary("divide", squares, n, mask=mask), epsilon, mask=mask), mask=mask
    )
    scaled = binary("multiply", x, scale, np.float32, mask)
    return binary("multiply", scaled, w, _first_given(dtype, compute_dtype, x.dtype), mask)


@signatures.api
def where(condition: Any, x: Any, y: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    """`x` where `condition` holds, and `y` elsewhere."""
    condition = emit.on_chip(condition, "condition", "where")
    x, y = emit.tile_or_number(x, "x", "where"), emit.tile_or_number(y, "y", "where")
    formats = [v.format for v in (x, y) if type(v) is Tensor] or list(map(dtypes.type_of_number, (x, y)))
    shape = emit.common_shape("where", condition=condition, x=x, y=y)
    return emit.elementwise(
        "select", VECTOR, [condition, x, y], (), shape, fold(promoted, formats), mask, dtype
    )


@signatures.api
def dropout(x: Any, rate: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    """Zero each element with probability `rate`. The others are not rescaled."""
    x, rate = emit.on_chip(x, "x", "dropout"), emit.tile_or_number(rate, "rate", "dropout")
    shape = emit.common_shape("dropout", x=x, rate=rate)
    return emit.elementwise("dropout", VECTOR, [x, rate], (), shape, x.format, mask, dtype)


@signatures.api
def broadcast_to(src: Any, shape: Any) -> Tensor:
    """A new tile that repeats `src`, or `src` itself if it has that shape."""
    src = emit.on_chip(src, "src", "broadcast_to")
    return src if src.shape == sizes_of(shape) else copy(src.broadcast_to(shape))


def expand_dims(data: Any, axis: Any) -> Tensor:
    """A view with more dimensions of size 1."""
    data = data if type(data) in (Tensor, Index) else emit.on_chip(data, "data", "expand_dims")
    return data.expand_dims(axis)
