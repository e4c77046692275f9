"""The instructions that compute element by element, reduce and scan."""

import operator
from typing import Any

from localneuron.frontends.nki.toplevel import dtypes
from localneuron.frontends.nki.toplevel.isa import enums
from localneuron.frontends.nki.toplevel.isa.operands import ARITHMETIC, BITWISE, UNARY, Call
from localneuron.frontends.nki.toplevel.tensors import NkiTensor
from localneuron.frontends.nki.toplevel.tracing import NkiInstruction
from localneuron.kernels import functions
from localneuron.kernels.ir import EITHER, FREE, GPSIMD, SBUF, SCALAR, VECTOR, Access
from localneuron.targets.scratchpads import MOVING_COLUMNS

_OPERATORS = ARITHMETIC | BITWISE
_BINARY = ARITHMETIC - UNARY
_BINARY_OR_BITWISE = _OPERATORS - UNARY
_ACTIVATIONS = frozenset({*functions.ACTIVATIONS, *functions.LATER_ACTIVATIONS, "prelu"})
_REDUCTIONS = frozenset({*functions.IDENTITIES, "abs_max", "abs_min"})
_ACCUMULATED = ("add", "multiply", "maximum", "minimum", "abs_max", "abs_min")
_WORDS = ("i32", "ui32")
_ENGINES = VECTOR, SCALAR, GPSIMD
_IDLE, _RESET_REDUCE = enums.reduce_cmd.idle, enums.reduce_cmd.reset_reduce
_ACTIVATE2_PAIRS = {"multiply": ("add", "subtract", "bypass")} | dict.fromkeys(
    ("add", "subtract", "bypass"), ("bypass",)
)


def _check_bits(call: Call, **tiles: Any) -> None:
    for name, x in tiles.items():
        if type(x) is float or (type(x) is Access and x.dtype not in dtypes.INTEGERS):
            call.fail("a bitwise operator needs integers", "Reinterpret with .view(nl.uint32).", **{name: x})


def tensor_copy(
    dst: Any, src: Any, engine: Any = enums.engine.unknown, name: str | None = None, *, dtype: Any = None
) -> Any:
    """Copy on chip: exactly between equal types, and otherwise through float32."""
    call = Call("tensor_copy")
    if dtype is not None and not call.trace.version.copy_takes_dtype:
        call.fail("it no longer takes dtype", "Leave it out: dst decides the type.", dtype=dtype)
    x = call.like("src", src, to := call.tile("dst", dst))
    if (chosen := call.engine(engine, EITHER, _ENGINES, to, x)) == SCALAR:
        call.trace.require_gen3("tensor_copy on the scalar engine")
    return call.trace.emit("copy", chosen, (to,), (x,), (True,))


def memset(dst: Any, value: Any, engine: Any = enums.engine.unknown, name: str | None = None) -> Any:
    """Fill a tile with a constant."""
    call = Call("memset")
    is_wide = getattr(dst, "dtype", None) == dtypes.int64 and dst.buffer is dtypes.sbuf
    to, value = call.tensor("dst", dst) if is_wide else call.tile("dst", dst), call.number("value", value)
    if type(value) is float and to.dtype in dtypes.INTEGERS and call.trace.version.checks_memset_type:
        call.fail("an integer tile needs an integer value", "Write it without a point.", value=value, dst=to)
    if value and to.dtype in dtypes.PACKED:
        call.fail("a packed type can be filled only with 0", "Fill a .view() of it.", value=value, dst=to)
    value = float(value) if to.dtype in dtypes.FLOATS else value
    return call.trace.emit("memset", call.engine(engine, VECTOR, (VECTOR, GPSIMD), to), (to,), (value,))


def tensor_tensor(
    dst: Any, data1: Any, data2: Any, op: Any, engine: Any = enums.engine.unknown, name: str | None = None
) -> NkiInstruction:
    """`dst = op(data1, data2)`."""
    call = Call("tensor_tensor")
    to, op = call.tile("dst", dst), call.operator("op", op, _BINARY_OR_BITWISE)
    x, y = call.like("data1", data1, to), call.like("data2", data2, to)
    if x.buffer.space != SBUF:
        call.not_both_in_psum(data1=x, data2=y)
    if op in BITWISE:
        _check_bits(call, dst=to, data1=x, data2=y)
    is_whole = op not in BITWISE and all(v.dtype in _WORDS and v.buffer.space == SBUF for v in (to, x, y))
    chosen = call.engine(engine, GPSIMD if is_whole or op == "power" else VECTOR, (VECTOR, GPSIMD), to, x, y)
    if op == "power":
        call.engine(engine, GPSIMD, (GPSIMD,))
    params = op, False, None, False, is_whole and chosen == GPSIMD and op != "power"
    return call.trace.emit("tensor_tensor", chosen, (to,), (x, y, None), params)


def _second(call: Call, name: str, op: str, operand: Any, x: Access) -> Any:
    """Return the constant or the vector that an operator takes beside the data."""
    if op in UNARY or op == "bypass":
        if op in ("relu", "square"):
            call.trace.require_gen4(f"nl.{op} in {call.api}")
        return None
    # Words may also meet words, as in arithmetic on addresses.
    types = dtypes.INTEGERS if op in BITWISE else ("f32", *_WORDS) if x.dtype in _WORDS else ("f32",)
    return call.vector(name, operand, x, types)


def tensor_scalar(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any = None,
    reverse0: bool = False,
    op1: Any = None,
    operand1: Any = None,
    reverse1: bool = False,
    engine: Any = enums.engine.unknown,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = op1(op0(data, operand0), operand1)`, where an operand is a constant or a (P, 1) tile."""
    call = Call("tensor_scalar")
    x, op0 = call.like("data", data, to := call.tile("dst", dst)), call.operator("op0", op0, _OPERATORS)
    a, b = _second(call, "operand0", op0, operand0, x), None
    if op1 is not None:
        op1 = call.operator("op1", op1, _OPERATORS)
        if (op0 in BITWISE) != (op1 in BITWISE):
            rule = "op0 and op1 must both be bitwise, or both arithmetic"
            call.fail(rule, "Use two instructions.", op0=op0, op1=op1)
        b = _second(call, "operand1", op1, operand1, x)
    if op0 in BITWISE:
        _check_bits(call, dst=to, data=x, operand0=a, operand1=b)
    chosen = call.engine(engine, VECTOR, (VECTOR,) if op0 in BITWISE else _ENGINES, to, x)
    is_exact = op0 not in BITWISE and any(type(v) is Access and v.dtype in _WORDS for v in (a, b))
    is_exact = is_exact and all(
        type(v) is not float and getattr(v, "dtype", "i32") in _WORDS for v in (to, a, b)
    )
    params = op0, bool(reverse0), op1, bool(reverse1), is_exact
    return call.trace.emit("tensor_scalar", chosen, (to,), (x, a, b), params)


def _stepped(call: Call, x: Access, op0: str, a: Any, reverse0: bool = False) -> Access:
    """Return `op0(x, a)` in float32, as a step inside an instruction."""
    params = op0, bool(reverse0), None, False, False
    return call.trace.derive("tensor_scalar", "f32", (x.shape[0], x.columns), (x, a, None), params)


def scalar_tensor_tensor(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any,
    op1: Any,
    operand1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
    *,
    reduce_cmd: Any = _IDLE,
    reduce_op: Any = None,
    reduce_res: Any = None,
) -> NkiInstruction:
    """`dst = op1(op0(data, operand0), operand1)`, where `operand1` is a whole tile."""
    call = Call("scalar_tensor_tensor")
    x, y = call.like("data", data, to := call.tile("dst", dst)), call.like("operand1", operand1, to)
    call.not_both_in_psum(data=x, operand1=y)
    op0, op1 = call.operator("op0", op0, ARITHMETIC), call.operator("op1", op1, ARITHMETIC)
    a = None if op0 in UNARY else call.vector("operand0", operand0, to, None)
    total, reduction, command = call.reduction(to, reduce_op, ("add",), reduce_res, reduce_cmd)
    if reduction:
        srcs, params = (_stepped(call, x, op0, a, reverse0), y), (op1, bool(reverse1), reduction, command)
        return call.trace.emit("tensor_scalar_reduce", VECTOR, (to, total), srcs, params)
    return call.trace.emit(
        "tensor_tensor", VECTOR, (to,), (x, a, y), (op0, bool(reverse0), op1, bool(reverse1), False)
    )


def tensor_scalar_reduce(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any,
    reduce_op: Any,
    reduce_res: Any = None,
    reverse0: bool = False,
    reduce_cmd: Any = _RESET_REDUCE,
    reduce_init: Any = None,
    reduce_res_negate: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = op0(data, operand0)`, which is also reduced into the vector engine's accumulators."""
    call = Call("tensor_scalar_reduce")
    x, op0 = call.like("data", data, to := call.tile("dst", dst)), call.operator("op0", op0, ARITHMETIC)
    a = _second(call, "operand0", op0, operand0, x)
    total, reduction, command = call.reduction(
        to, reduce_op, _ACCUMULATED, reduce_res, reduce_cmd, reduce_init
    )
    handle = call.trace.emit(call.api, VECTOR, (to, total), (x, a), (op0, bool(reverse0), reduction, command))
    if total and reduce_res_negate:
        call.trace.emit("activation", FREE, (total,), (total, -1, None), ("copy", None, 0))
    return handle


def tensor_scalar_cumulative(
    dst: Any,
    src: Any,
    op0: Any,
    op1: Any,
    imm0: Any,
    imm1: Any = None,
    reduce_cmd: Any = _RESET_REDUCE,
    name: str | None = None,
) -> NkiInstruction:
    """The running reduction by `op1` of `op0(src, imm0)`."""
    call = Call("tensor_scalar_cumulative")
    x = call.like("src", src, to := call.tile("dst", dst))
    if x.dtype in _WORDS or to.dtype in _WORDS:
        call.fail("32-bit integers are not supported", "Use float32.", src=x, dst=to)
    op0, a = call.operator("op0", op0, ARITHMETIC), call.vector("imm0", imm0, to)
    call.member("reduce_cmd", reduce_cmd, enums.reduce_cmd, ("reset_reduce", "reduce", "load_reduce"))
    legal = "add", "subtract", "multiply", "maximum", "minimum"
    _, reduction, command = call.reduction(to, op1, legal, None, reduce_cmd, imm1)
    return call.trace.emit("cumulative", VECTOR, (to,), (x, a), (op0, reduction, command))


def tensor_tensor_scan(
    dst: Any,
    data0: Any,
    data1: Any,
    initial: Any,
    op0: Any,
    op1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    """`dst[:, i] = op1(op0(data0[:, i], dst[:, i - 1]), data1[:, i])`."""
    call = Call("tensor_tensor_scan")
    x, y = call.like("data0", data0, to := call.tile("dst", dst)), call.like("data1", data1, to)
    call.not_both_in_psum(data0=x, data1=y)
    params = (
        call.operator("op0", op0, _BINARY),
        bool(reverse0),
        call.operator("op1", op1, _BINARY),
        bool(reverse1),
    )
    return call.trace.emit("scan", VECTOR, (to,), (x, y, call.vector("initial", initial, to, None)), params)


def reduced_axes(call: Call, x: Access, axis: Any) -> tuple[int, ...]:
    rank = len(x.shape)
    given = [operator.index(each) for each in (axis if isinstance(axis, list | tuple | range) else [axis])]
    axes = tuple(sorted(each + rank * (each < 0) for each in given))
    if axes == (1,) and not call.trace.version.checks_reduced_axes:
        return (rank - 1,)
    if not axes or axes[0] < 1 or axes != tuple(range(axes[0], rank)):
        fix = (
            "Permute the free dimensions. To reduce partitions, use nisa.tensor_partition_reduce or a matmul."
        )
        call.fail("axis must be the last free dimensions, and never the partitions", fix, axis=axis, data=x)
    return axes


def tensor_reduce(
    dst: Any,
    op: Any,
    data: Any,
    axis: Any,
    negate: bool = False,
    keepdims: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    """Reduce the last free dimensions."""
    call = Call("tensor_reduce")
    x, op = call.tile("data", data), call.operator("op", op, _REDUCTIONS)
    axes = reduced_axes(call, x, axis)
    to = call.sized("dst", dst, x.shape[0], x._replace(shape=x.shape[: axes[0]]).columns)
    if op in BITWISE:
        _check_bits(call, dst=to, data=x)
    return call.trace.emit("reduce", VECTOR, (to,), (x,), (op, axes, -1 if negate else 1), by_rows=False)


def tensor_partition_reduce(dst: Any, op: Any, data: Any, name: str | None = None) -> NkiInstruction:
    """Reduce across partitions, on the GpSimd engine."""
    call = Call("tensor_partition_reduce")
    op = call.operator("op", op, ("add", "average", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor"))
    x = call.tile("data", data, SBUF)
    to = call.sized("dst", dst, 1, x.columns, SBUF)
    if op in BITWISE:
        _check_bits(call, dst=to, data=x)
    params = ("add", (0,), 1 / x.shape[0]) if op == "average" else (op, (0,), 1)
    return call.trace.emit("reduce", GPSIMD, (to,), (x,), params)


def _activation_engine(call: Call, engine: Any, op: str, *tiles: Access) -> str:
    if engine is enums.scalar_engine and op != "log1p":
        return SCALAR
    call.member("engine", engine, enums.engine, (SCALAR, GPSIMD))
    call.trace.require_gen4("An activation on the GpSimd engine")
    return call.engine(enums.gpsimd_engine, GPSIMD, (GPSIMD,), *tiles)


def activation(
    dst: Any,
    op: Any,
    data: Any,
    bias: Any = None,
    scale: Any = 1.0,
    reduce_op: Any = None,
    reduce_res: Any = None,
    reduce_cmd: Any = _IDLE,
    name: str | None = None,
    *,
    engine: Any = enums.engine.scalar,
) -> NkiInstruction:
    """`dst = op(data * scale + bias)`, which may also be summed into the scalar engine's accumulators."""
    call = Call("activation")
    x, op = call.like("data", data, to := call.tile("dst", dst)), call.operator("op", op, _ACTIVATIONS)
    if bias is not None:
        if type(bias) is not NkiTensor:
            call.trace.require_gen3("A constant bias")
        bias = call.vector("bias", bias, to, None)
    total, *reduction = call.reduction(to, reduce_op, ("add",), reduce_res, reduce_cmd)
    srcs, chosen = (x, call.vector("scale", scale, to), bias), _activation_engine(call, engine, op, to, x)
    return call.trace.emit(call.api, chosen, (to, total), srcs, ("relu" if op == "prelu" else op, *reduction))


def activation_reduce(
    dst: Any,
    op: Any,
    data: Any,
    reduce_op: Any,
    reduce_res: Any,
    bias: Any = None,
    scale: Any = 1.0,
    name: str | None = None,
) -> NkiInstruction:
    """`activation`, with the sum of each partition's results in `reduce_res`."""
    return activation(dst, op, data, bias, scale, reduce_op, reduce_res, _RESET_REDUCE)


def activate2(
    dst: Any,
    op: Any,
    data: Any,
    imm0: Any,
    imm1: Any,
    op0: Any,
    op1: Any,
    relu_param: Any = 0.0,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_op: Any = None,
    reduce_res: Any = None,
    reduce_cmd: Any = _IDLE,
    name: str | None = None,
    *,
    engine: Any = enums.engine.scalar,
) -> NkiInstruction:
    """`dst = op(op1(op0(data, imm0), imm1))`."""
    call = Call("activate2")
    call.trace.require(call.api)
    call.trace.require_gen4(call.api)
    x, op = call.like("data", data, to := call.tile("dst", dst)), call.operator("op", op, _ACTIVATIONS)
    chosen, op0 = _activation_engine(call, engine, op, to, x), call.operator("op0", op0, _ACTIVATE2_PAIRS)
    op1 = call.operator(f"op1 after {op0}", op1, _ACTIVATE2_PAIRS[op0])
    for step, label, operand, reverse in ((op0, "imm0", imm0, reverse0), (op1, "imm1", imm1, reverse1)):
        if step != "bypass":
            x = _stepped(call, x, step, call.vector(label, operand, to, None), reverse)
    if op == "prelu":
        x, op = _stepped(call, x, op, call.vector("relu_param", relu_param, to, None)), "copy"
    total, *reduction = call.reduction(
        to, reduce_op, set(_ACCUMULATED) - {"multiply"}, reduce_res, reduce_cmd
    )
    return call.trace.emit("activation", chosen, (to, total), (x, 1, None), (op, *reduction))


def exponential(
    dst: Any,
    src: Any,
    max_value: Any = 0.0,
    reduce_res: Any = None,
    reduce_cmd: Any = _IDLE,
    reduce_init: Any = 0.0,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = exp(src - max_value)`, on the vector engine."""
    call = Call("exponential")
    call.trace.require(call.api)
    call.trace.require_gen4(call.api)
    x = call.like("src", src, to := call.tile("dst", dst))
    x = _stepped(call, x, "subtract", call.vector("max_value", max_value, to))
    total, *reduction = call.reduction(to, None, (), reduce_res, reduce_cmd, reduce_init)
    return call.trace.emit("activation", VECTOR, (to, total), (x, 1, None), ("exp", *reduction))


def reciprocal(dst: Any, data: Any, name: str | None = None) -> NkiInstruction:
    """`dst = 1 / data`, on the vector engine."""
    call = Call("reciprocal")
    x = call.like("data", data, to := call.tile("dst", dst))
    return call.trace.emit(
        "tensor_scalar", VECTOR, (to,), (x, None, None), (call.api, False, None, False, False)
    )


def bn_stats(dst: Any, data: Any, name: str | None = None) -> NkiInstruction:
    """The count, mean and summed squared deviation of each partition's even elements, and of its odd ones."""
    call = Call("bn_stats")
    if (x := call.tile("data", data)).columns > MOVING_COLUMNS:
        fix = "Take each part's statistics, and join them with nisa.bn_aggr."
        call.fail(f"data must have at most {MOVING_COLUMNS} elements per partition", fix, data=x)
    return call.trace.emit(call.api, VECTOR, (call.sized("dst", dst, x.shape[0], 6),), (x,))


def bn_aggr(dst: Any, data: Any, name: str | None = None) -> NkiInstruction:
    """The mean and variance of each partition, from results of `bn_stats`."""
    call = Call("bn_aggr")
    if (x := call.tile("data", data)).columns % 3:
        call.fail(
            "data must have a multiple of 3 elements per partition", "Pass what bn_stats wrote.", data=x
        )
    return call.trace.emit(call.api, VECTOR, (call.sized("dst", dst, x.shape[0], 2),), (x,))
