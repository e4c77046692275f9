"""The functions that allocate a tile and compute into it. They are also the operators of instructions."""

from collections.abc import Callable
from typing import Any

from localneuron.frontends.nki.toplevel import dtypes
from localneuron.frontends.nki.toplevel.dtypes import FORMATS, NAMES, psum
from localneuron.frontends.nki.toplevel.isa import arithmetic, dma, enums, matrices, randomness, selection
from localneuron.frontends.nki.toplevel.isa.operands import NO_INSTRUCTION, Call
from localneuron.frontends.nki.toplevel.language.creation import ndarray
from localneuron.frontends.nki.toplevel.tensors import NkiTensor
from localneuron.kernels import formats, functions
from localneuron.kernels.ir import GPSIMD, HBM, SBUF, SCALAR, TENSOR, VECTOR

Function = Callable[..., NkiTensor]


def _named(name: str, function: Function) -> Function:
    function.__name__ = function.__qualname__ = name
    return function


def _like(call: Call, x: Any, dtype: Any) -> NkiTensor:
    call.tile("x", x)
    return ndarray(x.shape, dtype or x.dtype)


def _result_type(x: Any, y: Any) -> str:
    a, b = (FORMATS[v.dtype] if isinstance(v, NkiTensor) else None for v in (x, y))
    known = formats.FLOATS.keys() | formats.INTEGERS.keys()
    return NAMES[formats.promoted(a, b) if a in known and b in known else str(a or b)]


def _binary(name: str) -> Function:
    def function(x: Any, y: Any, dtype: Any = None) -> NkiTensor:
        call, tiles = Call(f"nl.{name}"), [v for v in (x, y) if isinstance(v, NkiTensor)]
        if name in NO_INSTRUCTION or not tiles or (name == "power" and len(tiles) < 2):
            fix = "To divide, multiply by nl.reciprocal. Make a constant a tile with nl.full."
            call.fail("the engines have no instruction for these operands", fix, x=x, y=y)
        result = _like(call, tiles[0], dtype or _result_type(x, y))
        # The reference shows a (P, 1) operand for these two, and its release notes rule it out for the rest.
        if len(tiles) == 2 and not (name in ("abs_max", "abs_min") and y.size == y.shape[0] < x.size):
            call.like("y", y, call.tile("x", x))
            arithmetic.tensor_tensor(result, x, y, function)
        else:
            arithmetic.tensor_scalar(result, tiles[0], function, y if tiles[0] is x else x, tiles[0] is not x)
        return result

    return _named(name, function)


def _activation(name: str) -> Function:
    def function(x: Any, dtype: Any = None) -> NkiTensor:
        arithmetic.activation(result := _like(Call(f"nl.{name}"), x, dtype), function, x)
        return result

    return _named(name, function)


def _composed(name: str, op: str, engine: str, params: tuple) -> Function:
    """Make a function that the SDK builds from several instructions, and that holds for any input."""

    def function(x: Any, dtype: Any = None) -> NkiTensor:
        call = Call(f"nl.{name}")
        space = SBUF if name == "rsqrt" and not call.trace.version.rsqrt_reads_psum else None
        data, result = call.tile("x", x, space), _like(call, x, dtype)
        if name == "invert":
            call.typed("x", data, dtypes.INTEGERS)
        call.trace.emit(op, engine, (result.access(),), (data, 1, None), params)
        return result

    return _named(name, function)


def _operator_only(name: str) -> Function:
    def function(*args: Any, **kwargs: Any) -> NkiTensor:
        Call(f"nl.{name}").fail("it is only an operator", "Pass it as an instruction's op.")

    return _named(name, function)


add, subtract, multiply, divide, power = map(_binary, "add subtract multiply divide power".split())
maximum, minimum, abs_max, abs_min, mod, fmod = map(
    _binary, "maximum minimum abs_max abs_min mod fmod".split()
)
equal, not_equal, less, less_equal = map(_binary, "equal not_equal less less_equal".split())
greater, greater_equal, left_shift, right_shift = map(
    _binary, "greater greater_equal left_shift right_shift".split()
)
bitwise_and, bitwise_or, bitwise_xor = map(_binary, "bitwise_and bitwise_or bitwise_xor".split())
logical_and, logical_or, logical_xor = map(_binary, "logical_and logical_or logical_xor".split())
abs, sign, square, sqrt, exp, log, log1p, tanh = map(
    _activation, "abs sign square sqrt exp log log1p tanh".split()
)
erf, erf_dx, relu, sigmoid, silu, silu_dx = map(_activation, "erf erf_dx relu sigmoid silu silu_dx".split())
softplus, mish, gelu, gelu_dx, arctan = map(_activation, "softplus mish gelu gelu_dx arctan".split())
gelu_apprx_tanh, gelu_apprx_sigmoid = map(_activation, ("gelu_apprx_tanh", "gelu_apprx_sigmoid"))
gelu_apprx_sigmoid_dx = _activation("gelu_apprx_sigmoid_dx")
ceil, cos, floor, negative, tan, trunc = (
    _composed(name, "activation", SCALAR, (name, None, 0))
    for name in "ceil cos floor negative tan trunc".split()
)
sin = _composed("sin", "activation", SCALAR, (functions.REDUCED_SINE, None, 0))
invert, logical_not, reciprocal, rsqrt = (
    _composed(name, "tensor_scalar", GPSIMD if name == "rsqrt" else VECTOR, (name, False, None, False, False))
    for name in "invert logical_not reciprocal rsqrt".split()
)
average, bypass, prelu = map(_operator_only, ("average", "bypass", "prelu"))


def _reduction(name: str, op: Function) -> Function:
    def function(x: Any, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
        call = Call(f"nl.{name}")
        axes = arithmetic.reduced_axes(call, data := call.tile("x", x), axis)
        kept = x.shape[: axes[0]]
        result = ndarray(kept + (1,) * (len(axes) if keepdims else len(kept) == 1), dtype or x.dtype)
        params = op.__name__, axes, result.size / x.size if name == "mean" else 1
        call.trace.emit("reduce", VECTOR, (result.access(),), (data,), params, by_rows=False)
        return result

    return _named(name, function)


sum, mean, prod = _reduction("sum", add), _reduction("mean", add), _reduction("prod", multiply)
max, min, all = _reduction("max", maximum), _reduction("min", minimum), _reduction("all", logical_and)


def _spread(x: NkiTensor, shape: tuple[int, ...]) -> NkiTensor:
    """Return a view in which each free dimension of size 1 has its size in `shape`."""
    for dim in range(1, len(shape)):
        x = x if x.shape[dim] == shape[dim] else x.broadcast(dim, shape[dim])
    return x


def var(x: Any, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The variance. The reduced axes always stay."""
    deviations = subtract(x, _spread(mean(x, axis, dtypes.float32, True), x.shape), dtypes.float32)
    return mean(square(deviations), axis, dtype or x.dtype, True)


def softmax(x: Any, axis: Any = -1, dtype: Any = None) -> NkiTensor:
    powers = exp(subtract(x, _spread(max(x, axis, keepdims=True), x.shape), dtypes.float32))
    return multiply(powers, _spread(reciprocal(sum(powers, axis, keepdims=True)), x.shape), dtype or x.dtype)


def rms_norm(
    x: Any, w: Any, axis: Any, n: int, epsilon: float = 1e-6, dtype: Any = None, compute_dtype: Any = None
) -> NkiTensor:
    """`x / sqrt(sum(x * x) / n + epsilon) * w`."""
    inner = compute_dtype or dtypes.float32
    total = sum(square(x, inner), axis, dtypes.float32, True)
    arithmetic.tensor_scalar(total, total, multiply, 1 / n, op1=add, operand1=epsilon)
    normalized = multiply(x, _spread(rsqrt(total), x.shape), inner)
    return multiply(normalized, broadcast_to(w, x.shape), dtype or x.dtype)


def where(condition: Any, x: Any, y: Any, dtype: Any = None) -> NkiTensor:
    call = Call("nl.where")
    is_typed = isinstance(x, NkiTensor) or isinstance(y, NkiTensor)
    result = _like(call, condition, dtype or (_result_type(x, y) if is_typed else dtypes.float32))
    to, named = result.access(), {"condition": condition, "x": x, "y": y}
    srcs = (call.like(k, v, to) if isinstance(v, NkiTensor) else call.number(k, v) for k, v in named.items())
    call.trace.emit("select", VECTOR, (to,), tuple(srcs))
    return result


def dropout(x: Any, rate: Any, dtype: Any = None) -> NkiTensor:
    randomness.dropout(result := _like(Call("nl.dropout"), x, None), x, rate)
    return result if dtype is None else copy(result, dtype)


def copy(x: Any, dtype: Any = None) -> NkiTensor:
    arithmetic.tensor_copy(result := _like(Call("nl.copy"), x, dtype), x)
    return result


def _check_in_hbm(call: Call, name: str, x: Any) -> None:
    if (found := call.tensor(name, x)).buffer.space != HBM:
        call.fail(f"{name} must be in HBM", "Copy on chip with nisa.tensor_copy.", **{name: found})


def load(src: Any, dtype: Any = None) -> NkiTensor:
    _check_in_hbm(Call("nl.load"), "src", src)
    dma.dma_copy(result := ndarray(src.shape + (1,) * (src.ndim == 1), dtype or src.dtype), src)
    return result


def store(dst: Any, value: Any) -> None:
    _check_in_hbm(Call("nl.store"), "dst", dst)
    dma.dma_copy(dst, value)


def load_transpose2d(src: Any, dtype: Any = None) -> NkiTensor:
    _check_in_hbm(Call("nl.load_transpose2d"), "src", src)
    return load(src.permute((1, 0)), dtype)


def transpose(x: Any, dtype: Any = None) -> NkiTensor:
    data = Call("nl.transpose").tile("x", x)
    result = ndarray((data.columns, x.shape[0]), x.dtype, psum)
    matrices.nc_transpose(result, copy(x) if x.buffer is psum else x, enums.tensor_engine)
    return copy(result, dtype)


def matmul(x: Any, y: Any, transpose_x: bool = False) -> NkiTensor:
    """`x @ y` in PSUM, or with `transpose_x` `x.T @ y`, which saves a transpose."""
    call = Call("nl.matmul")
    if not transpose_x and not call.trace.version.transposes_in_matmul:
        call.fail("this version needs transpose_x=True", "Pass nl.transpose(x).", transpose_x=transpose_x)
    x = x if transpose_x else transpose(x)
    result = ndarray((call.tile("x", x).columns, call.tile("y", y).columns), dtypes.float32, psum)
    matrices.nc_matmul(result, x, y, accumulate=False)
    return result


def expand_dims(x: Any, axis: int) -> NkiTensor:
    return x.expand_dim(axis)


def broadcast_to(x: Any, shape: Any, dtype: Any = None) -> NkiTensor:
    call, shape = Call("nl.broadcast_to"), tuple(shape)
    data = call.tile("x", x)
    if len(shape) != x.ndim or any(old not in (1, new) for old, new in zip(x.shape, shape, strict=True)):
        call.fail(
            "shape must have the rank of x, and change only its sizes of 1", "Reshape x.", x=data, shape=shape
        )
    if shape[0] == x.shape[0]:
        return x if shape == x.shape and dtype in (None, x.dtype) else copy(_spread(x, shape), dtype)
    result = ndarray(shape, dtype or x.dtype)
    call.trace.emit("broadcast", TENSOR, (result.access(),), (_spread(x, shape).access(),), by_rows=False)
    return result


def gather_flattened(data: Any, indices: Any, axis: int = 0, dtype: Any = None) -> NkiTensor:
    """In each partition, the elements of `data` at `indices`, counted through its free dimensions."""
    selection.nc_n_gather(result := _like(Call("nl.gather_flattened"), indices, data.dtype), data, indices)
    return result if dtype is None else copy(result, dtype)
