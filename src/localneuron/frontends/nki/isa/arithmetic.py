"""The instructions that compute on each element, or along each partition."""

import math
from typing import Any

from localneuron import differences
from localneuron.frontends.nki import signatures
from localneuron.frontends.nki.core import accesses, dtypes, emit
from localneuron.frontends.nki.core.masks import NOTHING, box_of, rows_of
from localneuron.frontends.nki.core.tensors import Tensor
from localneuron.frontends.nki.core.trace import current, refuse
from localneuron.frontends.nki.isa import enums
from localneuron.frontends.nki.language import maths
from localneuron.frontends.nki.language.creation import tile_size
from localneuron.frontends.nki.signatures import operator_name
from localneuron.kernels import functions
from localneuron.kernels.errors import KernelError, listed
from localneuron.kernels.formats import FLOATS, INTEGERS, promoted
from localneuron.kernels.ir import EITHER, GPSIMD, PSUM, SCALAR, VECTOR

differences.Matched(
    "`bn_stats` takes a mask on the dimension that it reduces. A known issue rules that out, but the "
    "manual's LayerNorm does it.",
    "manual",
)

_UNKNOWN = enums.engine.unknown
_ACCUMULATIONS = frozenset({"add", "maximum", "minimum", "multiply", "subtract"})


def column(value: Any, data: Tensor, name: str, api: str) -> Any:
    """Check an operand that must be a number, or have one number for each partition of `data`."""
    value = None if value is None else emit.tile_or_number(value, name, api)
    if type(value) is Tensor and (not maths.is_column(value) or value.sizes[0] not in (1, data.sizes[0])):
        if maths.is_column(value):
            emit.same_partitions(api, data=data, **{name: value})
        raise KernelError(
            f"Parameter '{name}{listed(value.sizes)}' of '{api}' must be either a scalar value or a 1D "
            "vector spanning the partition dimension.",
            cause=f"the engine takes one number for each partition: a tile of shape [{data.sizes[0]}, 1]",
            fix="For an operand that varies along the free dimension, use nisa.tensor_tensor.",
        )
    return value.with_axes((value.sizes[0], 1), (0, None)) if type(value) is Tensor else value


def result_column(value: Any, data: Tensor, api: str) -> Tensor | None:
    if value is None:
        return None
    tile = emit.on_chip(value, "reduce_res", api)
    emit.same_partitions(api, data=data, reduce_res=tile)
    return column(tile, data, "reduce_res", api)


def _not_both_in_psum(api: str, **tiles: Tensor) -> list[Tensor]:
    first, second = tiles.values()
    if all(x.storage.space == PSUM and x.storage.is_written for x in (first, second)):
        refuse(
            f"Parameters ({emit.described(**tiles)}) of '{api}' cannot both reside in PSUM",
            cause="the vector engine has one port to PSUM",
            fix="Copy one of them to SBUF first.",
        )
    return [first, emit.in_sbuf(second) if first.storage.space == PSUM else second]


def _check_bitvec_result(op: str, api: str, dtype: Any) -> None:
    if op in functions.BITVEC and dtype is not None and dtypes.name_of(dtype) in FLOATS:
        refuse(
            f"Bitvec operator '{op}' of '{api}' expects integer data types",
            cause="it writes bit patterns, and dtype is a float type",
            fix="Keep an integer type, and reinterpret the result with .view(...).",
        )


def _pair(api: str, **values: Any) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    tiles = {name: emit.on_chip(value, name, api) for name, value in values.items()}
    emit.same_partitions(api, **tiles)
    shape = emit.common_shape(api, **tiles)
    x, y = _not_both_in_psum(api, **tiles)
    return x, y, x.sizes if x.size == y.size == math.prod(shape) else shape


@signatures.api
def activation(
    op: Any,
    data: Any,
    *,
    bias: Any = None,
    scale: Any = 1.0,
    reduce_op: Any = None,
    reduce_res: Any = None,
    reduce_cmd: Any = enums.reduce_cmd.idle,
    mask: Any = None,
    dtype: Any = None,
) -> Tensor:
    """`op(data * scale + bias)` on the scalar engine, which can also sum each partition of the result."""
    api = "activation"
    name, x = operator_name(op, functions.ACTIVATIONS, "op", api), emit.on_chip(data, "data", api)
    scale, bias = column(1.0 if scale is None else scale, x, "scale", api), column(bias, x, "bias", api)
    if type(scale) is Tensor and scale.format != "f32":
        refuse(
            "Scale parameter of activation or activation_reduce must be a scalar or vector of type float32.",
            cause=f"it is {scale.dtype}",
            fix="Load or copy it with dtype=np.float32.",
        )
    if type(bias) is Tensor and bias.format not in ("f32", "f16", "bf16"):
        refuse(
            "Bias parameter of activation or activation_reduce must be a vector of type float32, float16, or "
            "bfloat16.",
            cause=f"it is {bias.dtype}",
            fix="Load or copy it with dtype=np.float32.",
        )
    if bias is not None and type(bias) is not Tensor:
        cause, fix = "the manual allows only a tile, with one for each partition", "Make one with nl.full."
        current().warn_may_refuse("The bias of an activation is a number", cause=cause, fix=fix)
    if bias is None and name not in ("copy", "reciprocal"):
        maths.require_bias(api)
    if type(bias) is Tensor and name == "reciprocal":
        enums.require_gen3("A bias for the activation 'reciprocal'")
    reduction = None
    if reduce_cmd or reduce_res is not None:
        legal = _ACCUMULATIONS if enums.has_gen3_instructions() else ["add"]
        reduction = "add" if reduce_op is None else operator_name(reduce_op, legal, "reduce_op", api)
    params, reduced = (name, reduction, int(reduce_cmd or 0)), result_column(reduce_res, x, api)
    return emit.elementwise(api, SCALAR, [x, scale, bias], params, x.sizes, x.format, mask, dtype, reduced)


def activation_reduce(op: Any, data: Any, *, reduce_op: Any, reduce_res: Any, **options: Any) -> Tensor:
    """`activation`, with each partition's sum written to `reduce_res`."""
    options["reduce_cmd"] = enums.reduce_cmd.reset_reduce
    return activation(op, data, reduce_op=reduce_op, reduce_res=reduce_res, **options)


@signatures.api
def tensor_reduce(
    op: Any,
    data: Any,
    axis: Any,
    *,
    mask: Any = None,
    dtype: Any = None,
    negate: bool = False,
    keepdims: bool = False,
) -> Tensor:
    """Reduce along free axes."""
    api = "tensor_reduce"
    name, x = operator_name(op, functions.IDENTITIES, "op", api), emit.on_chip(data, "data", api)
    maths.check_bitvec(name, api, x)
    _check_bitvec_result(name, api, dtype)
    if negate and name in functions.BITVEC:
        refuse(f"negate of '{api}' can only be used with arithmetic operators", cause=f"it has '{name}'")
    axes = maths.free_axes(x, axis, api)
    if any(size > 1 for dim, size in enumerate(x.sizes) if dim > axes[0] and dim not in axes):
        current().warn_may_refuse(
            f"The axes {listed(axes)} of '{api}' are not the tile's last, consecutive ones",
            cause="the manual allows only those, so the device may refuse this",
            fix="Order the index tiles so that the reduced axes come last.",
        )
    return maths.reduced(name, x, axes, dtype, mask, keepdims, -1 if negate else 1)


@signatures.api
def tensor_partition_reduce(op: Any, data: Any, *, mask: Any = None, dtype: Any = None) -> Tensor:
    """Reduce across partitions, on GpSimd."""
    api = "tensor_partition_reduce"
    name = operator_name(op, ["add", "maximum", "bitwise_or", "bitwise_and"], "op", api)
    x = emit.in_sbuf(emit.on_chip(data, "data", api))
    maths.check_bitvec(name, api, x)
    return maths.reduced(name, x, (0,), dtype, mask, keepdims=True)


def _is_exact(ops: tuple[str | None, ...], engine: Any, format: str, dtype: Any, *operands: Any) -> bool:
    format = format if dtype is None else dtypes.name_of(dtype)
    return engine in (None, _UNKNOWN, enums.engine.gpsimd) and maths.is_exact(ops, format, *operands)


@signatures.api
def tensor_tensor(
    data1: Any, data2: Any, op: Any, *, dtype: Any = None, mask: Any = None, engine: Any = _UNKNOWN
) -> Tensor:
    """`op` on the elements of two tiles."""
    api = "tensor_tensor"
    name = operator_name(op, functions.OPERATORS.keys() - functions.UNARY, "op", api)
    x, y, shape = _pair(api, data1=data1, data2=data2)
    maths.check_bitvec(name, api, x, y)
    format = promoted(x.format, y.format)
    format = x.format if name in functions.BITVEC and format in FLOATS else format
    _check_bitvec_result(name, api, dtype)
    is_integer = maths.is_exact((name,), format if dtype is None else dtypes.name_of(dtype), x, y)
    legal = [GPSIMD] if name == "power" else [VECTOR] + [GPSIMD] * (is_integer or name in ("add", "multiply"))
    chosen = enums.engine_of(engine, api, legal[0], *legal)
    if chosen == GPSIMD:
        emit.require_sbuf(api, data1=data1, data2=data2)
    operands = [emit.in_sbuf(x), emit.in_sbuf(y), None] if chosen == GPSIMD else [x, y, None]
    params = name, False, None, False, _is_exact((name,), engine, format, dtype, x, y)
    return emit.elementwise(api, chosen, operands, params, shape, format, mask, dtype)


def _two_operators(api: str, op0: Any, op1: Any, *operands: Any) -> tuple[str, str | None]:
    first = operator_name(op0, functions.OPERATORS, "op0", api)
    second = None if op1 is None else operator_name(op1, functions.OPERATORS, "op1", api)
    if second and (first in functions.BITVEC) != (second in functions.BITVEC):
        raise KernelError(
            f"Operators '{first}' and '{second}' of '{api}' must be both bitvec or both arithmetic",
            cause="one instruction cannot switch between bit patterns and fp32",
            fix="Use two instructions.",
        )
    maths.check_bitvec(first, api, *operands)
    return first, second


@signatures.api
def tensor_scalar(
    data: Any,
    op0: Any,
    operand0: Any = None,
    reverse0: bool = False,
    op1: Any = None,
    operand1: Any = None,
    reverse1: bool = False,
    *,
    dtype: Any = None,
    mask: Any = None,
    engine: Any = _UNKNOWN,
) -> Tensor:
    """`(data op0 operand0) op1 operand1`, where each operand is a number or has one for each partition."""
    api, x = "tensor_scalar", emit.on_chip(data, "data", "tensor_scalar")
    a, b = column(operand0, x, "operand0", api), column(operand1, x, "operand1", api)
    first, second = _two_operators(api, op0, op1, x, a, b)
    for name, operand in ((first, a), (second, b)):
        if name and operand is None and name not in functions.UNARY:
            raise KernelError(f"Operator '{name}' of '{api}' has no operand", cause="it takes two values")
    exact = _is_exact((first, second), engine, x.format, dtype, x, a, b)
    is_affine = (first, second) in (("multiply", "add"), ("multiply", None), ("add", None))
    _check_bitvec_result(first, api, dtype)
    on_scalar = first in ("abs", "reciprocal", "rsqrt") or (is_affine and enums.has_gen3_instructions())
    legal = [VECTOR] + [SCALAR] * on_scalar + [GPSIMD] * (first == "rsqrt" or exact)
    default = GPSIMD if first == "rsqrt" else EITHER if is_affine and not exact else VECTOR
    chosen = enums.engine_of(engine, api, default, *legal)
    params = first, bool(reverse0), second, bool(reverse1), exact
    if engine == enums.engine.gpsimd:
        emit.require_sbuf(api, data=x)
    x = emit.in_sbuf(x) if chosen == GPSIMD else x
    return emit.elementwise(api, chosen, [x, a, b], params, x.sizes, x.format, mask, dtype)


@signatures.api
def scalar_tensor_tensor(
    *,
    data: Any,
    op0: Any,
    operand0: Any,
    op1: Any,
    operand1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    """`(data op0 operand0) op1 operand1`, where `operand1` is a whole tile."""
    api = "scalar_tensor_tensor"
    x, y, shape = _pair(api, data=data, operand1=operand1)
    a = column(operand0, x, "operand0", api)
    first, second = _two_operators(api, op0, op1, x, a, y)
    params = first, bool(reverse0), second, bool(reverse1), False
    return emit.elementwise(
        "tensor_tensor", VECTOR, [x, a, y], params, shape, promoted(x.format, y.format), mask, dtype
    )


@signatures.api
def tensor_scalar_reduce(
    *,
    data: Any,
    op0: Any,
    operand0: Any,
    reduce_op: Any,
    reduce_res: Any,
    reverse0: bool = False,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    """`data op0 operand0`, with each partition's reduction written to `reduce_res`."""
    api = "tensor_scalar_reduce"
    x, name = emit.on_chip(data, "data", api), operator_name(op0, functions.ARITHMETIC, "op0", api)
    if reverse0:
        current().warn_may_refuse(
            f"reverse0 of '{api}' is not supported yet", cause="the device may refuse it, or ignore it"
        )
    params = name, bool(reverse0), operator_name(reduce_op, _ACCUMULATIONS, "reduce_op", api)
    operands, reduced = [x, column(operand0, x, "operand0", api)], result_column(reduce_res, x, api)
    return emit.elementwise(api, VECTOR, operands, params, x.sizes, x.format, mask, dtype, reduced)


@signatures.api
def tensor_tensor_scan(
    data0: Any,
    data1: Any,
    initial: Any,
    op0: Any,
    op1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    *,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    """Along each partition, `result[i] = (data0[i] op0 result[i - 1]) op1 data1[i]`."""
    api, legal = "tensor_tensor_scan", functions.ARITHMETIC.keys() - functions.UNARY
    x, y, shape = _pair(api, data0=data0, data1=data1)
    params = (
        operator_name(op0, legal, "op0", api),
        bool(reverse0),
        operator_name(op1, legal, "op1", api),
        bool(reverse1),
    )
    trace, start, region = current(), column(initial, x, "initial", api), box_of(mask, shape, api)
    srcs: list[Any] = []
    if region is not NOTHING:
        srcs = [accesses.read(trace, emit.fit_to_shape(tile, shape), region) for tile in (x, y)]  # type: ignore[arg-type]
        srcs.append(
            accesses.read(trace, start, rows_of(region, start.sizes)) if type(start) is Tensor else start
        )
    return emit.produce(
        "scan", VECTOR, srcs, params, shape, promoted(x.format, y.format), region, dtype=dtype
    )


@signatures.api
def reciprocal(data: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    """`1 / data` on the vector engine, which is slower and more exact than the activation."""
    return maths.unary("reciprocal", emit.on_chip(data, "data", "reciprocal"), dtype, mask)


@signatures.api
def dropout(data: Any, prob: Any, *, mask: Any = None, dtype: Any = None) -> Tensor:
    """Zero each element with probability `prob`. The others are not rescaled."""
    x = emit.on_chip(data, "data", "dropout")
    prob = column(prob, x, "prob", "dropout")
    is_retyped = dtype is not None and dtypes.name_of(dtype) != x.format
    if x.format in INTEGERS and (is_retyped or (type(prob) is Tensor and prob.format != "f32")):
        refuse(
            "For integer data, 'dropout' needs a float32 prob, and its output keeps the data's type",
            cause=f"the data is {x.dtype}",
        )
    if type(prob) is Tensor and prob.format not in FLOATS:
        refuse("Parameter 'prob' of 'dropout' must have a float type", cause=f"it is {prob.dtype}")
    return maths.dropout(x, prob, dtype=dtype, mask=mask)


def by_row(
    op: str, x: Tensor, columns: int, format: str, mask: Any, dtype: Any, others: tuple[Tensor, ...] = ()
) -> Tensor:
    """Emit a vector engine instruction that computes `columns` numbers from each partition."""
    trace, shape, region = current(), (x.sizes[0], columns), box_of(mask, x.sizes, op)
    srcs = [] if region is NOTHING else [accesses.read(trace, x, region)]
    srcs += [accesses.read(trace, other, rows_of(region, other.sizes)) for other in others if srcs]
    return emit.produce(op, VECTOR, srcs, (), shape, format, rows_of(region, shape), dtype=dtype)


@signatures.api
def bn_stats(data: Any, *, mask: Any = None, dtype: Any = None) -> Tensor:
    """The count, mean and count times variance of each partition's even elements, then of its odd ones."""
    x = emit.on_chip(data, "data", "bn_stats")
    emit.at_most("bn_stats", "data", x, 1, x.size // x.sizes[0], tile_size.bn_stats_fmax)
    return by_row("bn_stats", x, 6, x.format, mask, dtype)


@signatures.api
def bn_aggr(data: Any, *, mask: Any = None, dtype: Any = None) -> Tensor:
    """Each partition's mean and variance, from results of `bn_stats`."""
    x = emit.on_chip(data, "data", "bn_aggr")
    if x.size // x.sizes[0] % 3:
        raise KernelError(
            f"The number of elements per partition of 'data{listed(x.sizes)}' of "
            "'bn_aggr' must be a multiple of 3",
            cause="it takes triples of count, mean and count times variance",
        )
    return by_row("bn_aggr", x, 2, x.format, mask, dtype)
