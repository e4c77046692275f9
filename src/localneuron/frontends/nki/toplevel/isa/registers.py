"""The instructions that move run-time integers between tensors and registers."""

from typing import Any

from localneuron.frontends.nki.toplevel import dtypes, scalars
from localneuron.frontends.nki.toplevel.isa import enums
from localneuron.frontends.nki.toplevel.isa.operands import Call
from localneuron.frontends.nki.toplevel.scalars import NkiScalar, Scalar, VirtualRegister
from localneuron.frontends.nki.toplevel.tracing import NkiInstruction
from localneuron.kernels.ir import FREE, HBM, PSUM, Access


def _element(call: Call, name: str, tensor: Any) -> Access:
    x = call.tensor(name, tensor)
    if x.size != 1 or x.buffer.space == PSUM:
        call.fail(
            f"{name} must be one element in SBUF or HBM", "Copy it to a (1, 1) tile of SBUF.", **{name: x}
        )
    return x


def _scalar(call: Call, name: str, value: Any) -> Any:
    if not isinstance(value, Scalar):
        call.fail(f"{name} must be a register or a scalar", "Get one from nisa.scalar_load.", **{name: value})
    return value


def _register_call(api: str) -> Call:
    (call := Call(api)).trace.warn_deprecated(api, "nisa.scalar_load and nisa.scalar_store")
    return call


def register_alloc(x: int | None = None) -> VirtualRegister:
    _register_call("register_alloc")
    return VirtualRegister() if x is None else scalars.holding(x, VirtualRegister)


def register_move(dst: Any, src: Any) -> NkiInstruction:
    return _scalar(_register_call("register_move"), "dst", dst).assign(scalars.operand(src))


def register_load(dst: Any, src: Any) -> NkiInstruction:
    x = _element(call := _register_call("register_load"), "src", src)
    return _scalar(call, "dst", dst).assign(x if x.dtype in dtypes.INTEGERS else _bits(call, "src", x))


def _bits(call: Call, name: str, x: Access) -> Access:
    return call.typed(name, x, dtypes.INTEGERS | {"f32"})._replace(dtype="i32")


def register_store(dst: Any, src: Any) -> NkiInstruction:
    to = _element(call := _register_call("register_store"), "dst", dst)
    to = to if to.dtype in dtypes.INTEGERS else _bits(call, "dst", to)
    return call.trace.emit("scalar", FREE, (to,), (_scalar(call, "src", src).place, 0), ("bypass",))


def _scalar_tensor(call: Call, name: str, tensor: Any, engine: Any) -> Access:
    call.trace.require(call.api)
    if engine is not None:
        call.member("engine", engine, enums.engine)
    x = call.typed(name, _element(call, name, tensor), ("i32", "ui32", "i64"))
    if x.buffer.space == HBM:
        call.trace.scalar_tensors.append((x.buffer, call.trace.source()))
    return x


def scalar_load(src: Any, engine: Any = None) -> NkiScalar:
    """Read one integer."""
    x = _scalar_tensor(Call("scalar_load"), "src", src, engine)
    (value := NkiScalar(x.dtype)).assign(x)
    return value


def scalar_store(dst: Any, value: Any, engine: Any = None) -> NkiInstruction:
    """Write one integer."""
    to = _scalar_tensor(call := Call("scalar_store"), "dst", dst, engine)
    return call.trace.emit("scalar", FREE, (to,), (scalars.operand(value), 0), ("bypass",))


def scalar_alu(*args: Any, op: Any = None, engine: Any = None, **operands: Any) -> NkiScalar:
    """Apply an operator of `nki.language` to two scalars, or to a scalar and a constant."""
    call, values = Call("scalar_alu"), [x for x in (*args, *operands.values()) if not callable(x)]
    call.trace.require(call.api)
    name = call.operator("op", op or next(filter(callable, args), None), scalars.OPERATORS)
    if len(values) != 2:
        call.fail("it takes two operands", "Pass two scalars, or a scalar and a constant.", count=len(values))
    return scalars.compute(name, *values)
