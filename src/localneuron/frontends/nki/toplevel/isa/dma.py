"""The DMA engines' instructions."""

from collections.abc import Sequence
from typing import Any

from localneuron.frontends.nki.toplevel.isa import enums
from localneuron.frontends.nki.toplevel.isa.operands import Call
from localneuron.frontends.nki.toplevel.tracing import NkiInstruction, scratch
from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.ir import DMA, FREE, GPSIMD, HBM, PSUM, SBUF, Access
from localneuron.targets.chips import PARTITIONS
from localneuron.targets.scratchpads import DMA_ENGINES

_AXES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}
_MOST_SOURCES = 16
_GENERATORS = {"unknown": (), "none": (None,), "swdge": (GPSIMD,), "hwdge": ("sync",)}  # Of descriptors.


def _ends(
    call: Call, dst: Any, src: Any, oob_mode: Any, by_columns: bool = False
) -> tuple[Access, Access, bool]:
    skips = oob_mode is not enums.oob_mode.error and bool(call.member("oob_mode", oob_mode, enums.oob_mode))
    to, of = call.tensor("dst", dst, skips=skips), call.tensor("src", src, skips=skips, by_columns=by_columns)
    if PSUM in (to.buffer.space, of.buffer.space) and not call.trace.version.dma_reaches_psum:
        call.fail("DMA cannot access PSUM", "Go through SBUF, with nisa.tensor_copy.", src=of, dst=to)
    if to.shape != of.shape and to.size != of.size:
        call.fail("src and dst must have the same number of elements", "Slice them alike.", src=of, dst=to)
    return to, of, skips


def _descriptors(call: Call, dge_mode: Any, to: Access, of: Access) -> str:
    if dge_mode is enums.dge_mode.unknown:
        return "unknown"
    mode = call.member("dge_mode", dge_mode, enums.dge_mode)
    if mode == "hwdge":
        call.trace.require_gen3("dge_mode.hwdge")
        if to.dtype != of.dtype:
            fix = "Leave dge_mode out, or reinterpret with .view()."
            call.fail("with hwdge, src and dst must have the same dtype", fix, src=of, dst=to)
    return mode


def _check_batched_gather(call: Call, dst: Any, src: Any, indices: Any) -> None:
    """The indices are read column by column, and their rows fill `dst` in its own order."""
    what = "a vector_offset of several columns"
    call.trace.require_gen3(what.capitalize())
    if indices.shape[0] != PARTITIONS:
        call.fail(f"{what} needs {PARTITIONS} partitions", "Pad it, or copy by column.", indices=indices)
    if not (dst.is_contiguous() and src.is_contiguous() and dst.dtype == src.dtype):
        rule = f"with {what}, src and dst must be contiguous and have the same dtype"
        call.fail(rule, "Gather whole rows, or copy by column.", src=src, dst=dst)


def dma_copy(
    dst: Any,
    src: Any,
    priority: int | None = None,
    oob_mode: Any = enums.oob_mode.error,
    dge_mode: Any = enums.dge_mode.unknown,
    engine: Any = enums.engine.unknown,
    name: str | None = None,
    *,
    dma_engines: int | None = None,
) -> NkiInstruction:
    """Copy between HBM and SBUF, or within either. Another type is reached through float32."""
    call = Call("dma_copy")
    to, of, skips = _ends(call, dst, src, oob_mode, by_columns=True)
    if of.gathers and (indices := src.batched_indices()) is not None:
        _check_batched_gather(call, dst, src, indices)
    call.priority(priority)
    if dma_engines is not None:
        call.trace.note_scheduling("dma_engines")
        if dma_engines not in range(1, DMA_ENGINES + 1):
            call.fail(
                f"a core has {DMA_ENGINES} DMA engines", "Leave dma_engines out.", dma_engines=dma_engines
            )
    mode = _descriptors(call, dge_mode, to, of)
    generator = _GENERATORS[mode]
    if engine is not enums.unknown_engine:
        generator = (call.member("engine", engine, enums.engine, ("sync", "scalar")),)
        if mode != "hwdge":
            call.fail("engine can be set only with hwdge", "Leave engine out.", dge_mode=dge_mode)
    return call.trace.emit("dma", DMA, (to,), (of,), (skips, *generator), by_rows=False)


def _permuted(x: Access, axes: tuple[int, ...]) -> Access:
    gathers = tuple(gather._replace(indices=_permuted(gather.indices, axes)) for gather in x.gathers)
    shape, strides = (tuple(each[axis] for axis in axes) for each in (x.shape, x.strides))
    return Access(x.buffer, x.dtype, x.offset, shape, strides, gathers)


def dma_transpose(
    dst: Any,
    src: Any,
    axes: Sequence[int] | None = None,
    priority: int | None = None,
    dge_mode: Any = enums.dge_mode.unknown,
    oob_mode: Any = enums.oob_mode.error,
    name: str | None = None,
) -> NkiInstruction:
    """Copy into SBUF, and swap the first dimension with the last."""
    call = Call("dma_transpose")
    to, of, skips = _ends(call, dst, src, oob_mode, by_columns=True)
    call.tile("dst", dst, SBUF)
    call.same_type("src", of, to)
    call.priority(priority)
    order = _AXES.get(len(of.shape))
    if order is None or (axes is not None and tuple(axes) != order):
        call.fail("axes must be (1, 0), (2, 1, 0) or (3, 1, 2, 0)", "Reshape src to suit.", axes=axes, src=of)
    shape = tuple(of.shape[axis] for axis in order)
    if to.shape != shape:
        fix = f"Give dst the shape {shape}."
        if to.shape[0] != shape[0]:
            call.fail("dst must have the transposed shape of src", fix, src=of, dst=to)
        if call.trace.version.checks_transposed_shape:
            text = "dma_transpose: dst must have the transposed shape of src"
            call.trace.refuse_since(text, f"it has {to.shape}, which NKI allowed until 0.3", fix)
    indices = next((x.indices for x in of.gathers if x.indices.size > 1), None)
    call.member(
        "dge_mode",
        dge_mode,
        enums.dge_mode,
        ("unknown", "swdge") if indices else ("unknown", "hwdge", "none"),
    )
    is_hardware = (mode := _descriptors(call, dge_mode, to, of)) == "hwdge"
    if (is_hardware or indices) and (ITEMSIZES[of.dtype] != 2 or of.shape[-1] > PARTITIONS):
        rule = "with hwdge or indices, src needs a 2-byte type and at most 128 columns"
        call.fail(rule, "Use nisa.nc_transpose.", src=of)
    rows = of.shape[0] * (of.shape[-2] if len(shape) > 2 else 1)
    if is_hardware and (16 % of.shape[0] or rows % 16):
        call.fail("with hwdge, src must be made of groups of 16 rows", "Leave dge_mode out.", src=of)
    if indices:
        call.trace.require_gen3("An indirect dma_transpose")
        call.typed("vector_offset", indices, ("ui32",))
        if of.shape[0] % 16:
            call.fail("an indirect transpose gathers a multiple of 16 rows", "Pad the indices.", src=of)
    if of.buffer.space != HBM:  # An operand on chip keeps its partitions first.
        plain, of = of, scratch(of.dtype, of.shape)
        call.trace.emit("dma", FREE, (of,), (plain,), (skips,), by_rows=False)
    params = skips, *_GENERATORS[mode]
    return call.trace.emit("dma", DMA, (to,), (_permuted(of, order),), params, by_rows=False)


def dma_compute(
    dst: Any,
    srcs: Sequence[Any],
    reduce_op: Any,
    scales: Sequence[float] | None = None,
    unique_indices: bool = True,
    oob_mode: Any = enums.oob_mode.error,
    name: str | None = None,
) -> NkiInstruction:
    """Add tensors in float32, in the DMA engines."""
    call = Call("dma_compute")
    call.operator("reduce_op", reduce_op, ("add",))
    if not 1 <= len(srcs) <= _MOST_SOURCES:
        call.fail(f"it takes 1 to {_MOST_SOURCES} sources", "Add them in several calls.", count=len(srcs))
    if scales is not None and list(scales) != [1] * len(srcs):
        call.fail("each source's scale must be 1.0", "Scale with nisa.tensor_scalar.", scales=scales)
    ends = [_ends(call, dst, src, oob_mode) for src in srcs]
    to, _, skips = ends[0]
    is_indirect = any(gather.indices.size > 1 for _, of, _ in ends for gather in of.gathers)
    if is_indirect and (len(srcs) != 2 or not unique_indices):
        rule = "with a vector_offset it takes exactly 2 sources, and unique indices"
        call.fail(rule, "Add one tensor at a time.", count=len(srcs), unique_indices=unique_indices)
    total = call.trace.derive("memset", "f32", to.shape, (0.0,))
    for _, of, _ in ends:
        call.trace.emit("dma", FREE if of[:4] == to[:4] else DMA, (total,), (of,), (skips,), "add", False)
    return call.trace.emit("dma", DMA, (to,), (total,), (skips,), by_rows=False)
