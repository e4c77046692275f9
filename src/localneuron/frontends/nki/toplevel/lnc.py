"""`nki.lnc`: exchanges and barriers between the two cores of a logical core, and their `nki.isa` forms."""

from typing import Any

from localneuron.frontends.nki.toplevel import dtypes
from localneuron.frontends.nki.toplevel.isa import enums
from localneuron.frontends.nki.toplevel.isa.operands import Call
from localneuron.frontends.nki.toplevel.tracing import NkiInstruction, scratch
from localneuron.kernels.ir import BARRIER, DMA, FREE, GPSIMD, SBUF, Access

_MOST_GPSIMD_COLUMNS = 256


def _call(api: str, is_older: bool) -> Call:
    call = Call(api)
    call.trace.require(api if is_older else "nki.lnc")
    call.trace.require_gen3(api)
    if is_older:
        call.trace.warn_deprecated(api, f"nki.lnc.{api}")
    return call


def _exchange(call: Call, src: Any, dst: Any, send_to: int, recv_from: int, op: Any = None) -> NkiInstruction:
    trace = call.trace
    if trace.cores != 2:
        call.fail("it needs LNC 2", "Launch the kernel as kernel[2](...).", lnc=trace.cores)
    if send_to not in (0, 1) or recv_from != send_to:
        rule = "send_to_rank and recv_from_rank must name the same core, 0 or 1"
        call.fail(rule, "Pass 1 - nl.program_id(0).", send_to_rank=send_to, recv_from_rank=recv_from)
    x = call.like("src", src, to := call.tile("dst", dst, SBUF), SBUF)
    call.same_type("src", x, to)
    key, shape = trace.shared_key("exchange"), (x.shape[0], x.columns)
    mailboxes: list[Access] = trace.shared.setdefault(key, [scratch(x.dtype, shape) for _ in range(2)])
    if (mailboxes[0].dtype, mailboxes[0].shape) != (x.dtype, shape):
        fix = "Make both cores exchange the same shapes, in the same order."
        call.fail("the two cores send different tiles", fix, src=x, theirs=mailboxes[0].shape)
    trace.emit("dma", DMA, (mailboxes[send_to],), (x,), (False, None))
    trace.emit(BARRIER, GPSIMD, ())
    received = mailboxes[trace.core]
    if op is None:
        trace.emit("copy", FREE, (to,), (received,))
    else:
        name = call.operator("reduce_op", op, ("add", "maximum", "minimum"))
        trace.emit("tensor_tensor", FREE, (to,), (x, received, None), (name, False, None, False, False))
    return trace.emit(BARRIER, FREE, ())  # In a run-time loop, the next trip must not overwrite the mail yet.


def _sendrecv(call: Call, src: Any, dst: Any, to: int, of: int, dma_engine: Any, priority: Any) -> Any:
    call.priority(priority)
    is_gpsimd = call.member("dma_engine", dma_engine, enums.dma_engine) == "gpsimd_dma"
    if is_gpsimd and ((x := call.tile("src", src)).columns > _MOST_GPSIMD_COLUMNS or priority is not None):
        rule = f"gpsimd_dma moves at most {_MOST_GPSIMD_COLUMNS} elements per partition, and has no priority"
        call.fail(rule, "Use dma_engine.dma.", src=x, priority=priority)
    return _exchange(call, src, dst, to, of)


def sendrecv(
    src: Any,
    dst: Any,
    send_to_rank: int,
    recv_from_rank: int,
    dma_engine: Any = enums.dma_engine.dma,
    name: str | None = None,
    priority: int | None = None,
) -> NkiInstruction:
    """Send `src` to the other core, and receive its `src` in `dst`."""
    return _sendrecv(_call("sendrecv", False), src, dst, send_to_rank, recv_from_rank, dma_engine, priority)


def isa_sendrecv(
    src: Any,
    dst: Any,
    send_to_rank: int,
    recv_from_rank: int,
    pipe_id: int,
    dma_engine: Any = enums.dma_engine.dma,
    name: str | None = None,
) -> NkiInstruction:
    return _sendrecv(_call("sendrecv", True), src, dst, send_to_rank, recv_from_rank, dma_engine, None)


def sendrecv_compute(
    src: Any,
    dst: Any,
    send_to_rank: int,
    recv_from_rank: int,
    reduce_op: Any,
    name: str | None = None,
    priority: int | None = None,
) -> NkiInstruction:
    """Write `reduce_op` of both cores' `src` to `dst`."""
    (call := _call("sendrecv_compute", False)).priority(priority)
    return _exchange(call, src, dst, send_to_rank, recv_from_rank, reduce_op)


def isa_sendrecv_compute(
    src: Any,
    dst: Any,
    send_to_rank: int,
    recv_from_rank: int,
    reduce_op: Any,
    name: str | None = None,
    pipe_id: int = 0,
) -> NkiInstruction:
    return _exchange(_call("sendrecv_compute", True), src, dst, send_to_rank, recv_from_rank, reduce_op)


def _barrier(call: Call, data: Any, cores: Any, engine: Any) -> NkiInstruction:
    call.member("engine", engine, enums.engine)
    x = call.tensor("data", data)
    if not dtypes.is_shared(data.buffer) or tuple(cores) != (0, 1):
        rule = "data must be in shared HBM, and cores must be (0, 1)"
        call.fail(rule, "Allocate it with buffer=nl.shared_hbm.", data=x, cores=cores)
    return call.trace.emit(BARRIER, GPSIMD, ())


def core_barrier(data: Any, cores: Any, engine: Any = enums.engine.gpsimd, name: str | None = None) -> Any:
    """Wait until both cores are here, so that each sees what the other has written."""
    return _barrier(_call("core_barrier", False), data, cores, engine)


def isa_core_barrier(
    data: Any, cores: Any, engine: Any = enums.engine.gpsimd, name: str | None = None
) -> Any:
    return _barrier(_call("core_barrier", True), data, cores, engine)
