"""The tensor engine's instructions, and the quantization that feeds its MX matmul."""

from typing import Any

from localneuron.frontends.nki.toplevel import dtypes
from localneuron.frontends.nki.toplevel.isa import enums
from localneuron.frontends.nki.toplevel.isa.operands import Call
from localneuron.frontends.nki.toplevel.tracing import NkiInstruction, scratch
from localneuron.kernels.accumulation import INFERRED
from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.ir import FREE, PSUM, SBUF, TENSOR, VECTOR, Access
from localneuron.targets.chips import PARTITIONS
from localneuron.targets.formats import MX_GROUP_PARTITIONS, MX_PACK
from localneuron.targets.scratchpads import MOVING_COLUMNS, PSUM_BYTES, QUADRANT, STATIONARY_COLUMNS

_WIDE = ("f32", "tf32")
_SCALE_ROWS = QUADRANT // MX_GROUP_PARTITIONS  # At the start of each quadrant.


def _check_shapes(call: Call, dst: Access, x: Access, y: Access, folded: int = 1) -> None:
    """Check a matmul's sizes. `folded` rows of the contraction lie side by side in each partition."""
    rows, columns = x.columns // folded, y.columns // folded
    most = PSUM_BYTES // ITEMSIZES[dst.dtype] if call.trace.chip.has_mx else MOVING_COLUMNS
    if x.shape[0] != y.shape[0]:
        rule = "stationary and moving must have the same partition dimension, which is contracted"
        call.fail(rule, "Lay them out as [K, M] and [K, N].", stationary=x, moving=y)
    if rows > STATIONARY_COLUMNS:
        rule = f"the free dimension of stationary must be at most {STATIONARY_COLUMNS}"
        call.fail(rule, "Tile the loop over M.", stationary=x)
    if columns > most:
        call.trace.prefer_gen4()
        call.fail(f"the free dimension of moving must be at most {most}", "Tile the loop over N.", moving=y)
    if dst.shape[0] != rows or dst.columns != columns:
        rule = f"dst must have the shape ({rows}, {columns})"
        call.fail(rule, "[K, M] and [K, N] give [M, N].", dst=dst, stationary=x, moving=y)


def _share_of_array(call: Call, x: Access, position: Any, size: Any, folded: int = 1) -> float:
    """Return the share of the systolic array that a matmul uses. Separate array tiles run at once."""
    if not position and not size:
        return 1
    sides = (QUADRANT, 64, PARTITIONS) if call.trace.chip.has_gen3_instructions else (64, PARTITIONS)
    if not (position and size and len(position) == len(size) == 2) or not all(
        side in sides and at in range(0, PARTITIONS, side) and used <= side
        for at, side, used in zip(position, size, (x.shape[0], x.columns // folded), strict=True)
    ):
        call.fail(
            f"tile_size must be two of {sides} that cover stationary, and tile_position a multiple of it",
            "Set both, as in tile_position=(64, 0), tile_size=(64, 128).",
            tile_position=position,
            tile_size=size,
            stationary=x,
        )
    if size[1] != PARTITIONS and (folded > 1 or x.dtype in dtypes.PACKED):
        call.fail("this mode cannot tile the array's columns", "Make tile_size[1] 128.", tile_size=size)
    return int(size[0]) * int(size[1]) / PARTITIONS**2


def _combine(accumulate: bool | None) -> str | None:
    return INFERRED if accumulate is None else "add" if accumulate else None


def nc_matmul(
    dst: Any,
    stationary: Any,
    moving: Any,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: bool | None = None,
    tile_position: Any = (),
    tile_size: Any = (),
    perf_mode: Any = enums.matmul_perf_mode.none,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = stationary.T @ moving`, accumulated in float32."""
    call = Call("nc_matmul")
    trace, to = call.trace, call.tile("dst", dst, PSUM, QUADRANT)
    x, y = call.tile("stationary", stationary, SBUF, QUADRANT), call.tile("moving", moving, SBUF, QUADRANT)
    folded = 1
    is_plain = perf_mode is enums.matmul_perf_mode.none or not perf_mode
    if not is_plain and call.member("perf_mode", perf_mode, enums.matmul_perf_mode) != "none":
        trace.require_gen3("matmul_perf_mode.double_row")
        if any(each.dtype not in dtypes.FP8 or each.shape[1] != 2 for each in (x, y)):
            rule = "with double_row, both operands must be FP8 tiles of shape [K, 2, F]"
            call.fail(rule, "Split the contraction in two, or leave perf_mode out.", stationary=x, moving=y)
        folded = 2
    _check_shapes(call, to, x, y, folded)
    share = _share_of_array(call, x, tile_position, tile_size, folded)
    if is_transpose and trace.chip.has_gen3_instructions and not accumulate:
        call.same_type("stationary", x, to)
        return trace.emit("transpose", TENSOR, (to,), (x, y))
    call.typed("stationary", x, dtypes.FLOATS)
    call.typed("moving", y, dtypes.FLOATS)
    if to.dtype == "bf16":
        trace.prefer_gen4()
    call.typed("dst", to, ("f32", "bf16") if trace.chip.has_mx else ("f32",))
    if (x.dtype in _WIDE) != (y.dtype in _WIDE) or {x.dtype, y.dtype} == {"f8E4M3", "f8E4M3FN"}:
        rule = "float32 and tfloat32 mix only with each other, and the two kinds of float8_e4m3 never"
        call.fail(rule, "Convert one operand to the other's type.", stationary=x, moving=y)
    if "f8E4M3FN" in (x.dtype, y.dtype):
        trace.require_gen4("A matmul of float8_e4m3fn")
    if folded > 1:
        x, y = (trace.derive("copy", v.dtype, (2 * v.shape[0], v.columns // 2), (v,)) for v in (x, y))
    params = bool(is_stationary_onezero or is_moving_onezero or is_transpose), share
    return trace.emit("matmul", TENSOR, (to,), (x, y), params, _combine(accumulate))


def nc_transpose(dst: Any, data: Any, engine: Any = enums.engine.unknown, name: str | None = None) -> Any:
    """Swap a tile's partitions with its free dimensions, taken as one."""
    call = Call("nc_transpose")
    x = call.tile("data", data)
    to, side = call.sized("dst", dst, x.columns, x.shape[0]), max(x.shape[0], x.columns)
    suits_tensor = (x.buffer.space, to.buffer.space) == (SBUF, PSUM)
    chosen = call.engine(engine, TENSOR if suits_tensor or side > QUADRANT else VECTOR, (TENSOR, VECTOR))
    if chosen == VECTOR and side > QUADRANT:
        call.fail("the vector engine transposes at most 32 x 32", "Transpose into PSUM instead.", data=x)
    if chosen == TENSOR and not suits_tensor:
        rule = "beyond 32 x 32, or on the tensor engine, data must be in SBUF and dst in PSUM"
        call.fail(rule, "Transpose into PSUM, and copy the result to SBUF.", data=x, dst=to)
    if chosen == VECTOR or call.trace.chip.has_gen3_instructions:
        call.same_type("data", x, to)
    return call.trace.emit("transpose", chosen, (to,), (x,))


def _scale_rows(call: Call, name: str, scale: Any, partitions: int, columns: int) -> list[Access]:
    """Return the rows of a scale tile that belong to each quadrant of its data."""
    x = call.typed(name, call.tile(name, scale, SBUF, QUADRANT), ("f8E8M0", "ui8"))
    starts, buffer = range(0, partitions, QUADRANT), x.buffer
    if x.columns != columns or x.offset // buffer.row_bytes + starts[-1] + _SCALE_ROWS > buffer.partitions:
        rule = f"{name} needs {columns} columns, in {_SCALE_ROWS} partitions of each quadrant of the data"
        call.fail(rule, f"Allocate it as ({partitions}, {columns}).", **{name: x})
    if any(gather.indices.size > 1 for gather in x.gathers):
        x = call.trace.derive("copy", x.dtype, x.shape, (x,))
    return [
        x._replace(offset=x.offset + at * x.strides[0], shape=(_SCALE_ROWS, *x.shape[1:])) for at in starts
    ]


def _quadrants(packed: Access) -> list[Access]:
    """Split scales that lie in consecutive rows by the quadrant that they belong to."""
    rows, columns = packed.shape
    shape = _SCALE_ROWS, columns
    return [packed._replace(offset=at * columns, shape=shape) for at in range(0, rows, _SCALE_ROWS)]


def _dequantized(call: Call, name: str, x: Access, scale: Any) -> Access:
    rows = _scale_rows(call, name, scale, x.shape[0], x.columns)
    scales = scratch(rows[0].dtype, (x.shape[0] // MX_GROUP_PARTITIONS, x.columns))
    for to, of in zip(_quadrants(scales), rows, strict=True):
        call.trace.emit("copy", FREE, (to,), (of,))
    shape = MX_PACK * x.shape[0], x.columns
    return call.trace.derive("dequantize_mx", "bf16", shape, (x, scales), (dtypes.NAMES[x.dtype],))


def nc_matmul_mx(
    dst: Any,
    stationary: Any,
    moving: Any,
    stationary_scale: Any,
    moving_scale: Any,
    tile_position: Any = None,
    tile_size: Any = None,
    accumulate: bool | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """A matmul of MX tiles, which contracts the partitions and the four values of each element."""
    call = Call("nc_matmul_mx")
    call.trace.require_gen4(call.api)
    to = call.typed("dst", call.tile("dst", dst, PSUM, QUADRANT), ("f32", "bf16"))
    x = call.typed("stationary", call.tile("stationary", stationary, SBUF, QUADRANT), dtypes.PACKED)
    y = call.typed("moving", call.tile("moving", moving, SBUF, QUADRANT), dtypes.PACKED)
    _check_shapes(call, to, x, y)
    if x.shape[0] % QUADRANT or x.columns % 2:
        rule = "stationary must have a multiple of 32 partitions, and an even free dimension"
        call.fail(rule, "Pad it with zeros.", stationary=x)
    share = _share_of_array(call, x, tile_position, tile_size)
    x, y = (
        _dequantized(call, "stationary_scale", x, stationary_scale),
        _dequantized(call, "moving_scale", y, moving_scale),
    )
    return call.trace.emit("matmul", TENSOR, (to,), (x, y), (False, share), _combine(accumulate))


def quantize_mx(dst: Any, src: Any, dst_scale: Any, name: str | None = None) -> NkiInstruction:
    """Quantize to MXFP8, with one scale for each 8 partitions by 4 elements."""
    call = Call("quantize_mx")
    call.trace.require_gen4(call.api)
    x = call.typed("src", call.tile("src", src, SBUF), ("bf16", "f16"))
    partitions, (columns, rest) = x.shape[0], divmod(x.columns, MX_PACK)
    if partitions % QUADRANT or rest:
        call.fail("src must have a multiple of 32 partitions, and of 4 elements in each", "Pad it.", src=x)
    to = call.typed("dst", call.sized("dst", dst, partitions, columns, SBUF), ("f8E4M3FNx4", "f8E5M2x4"))
    rows = _scale_rows(call, "dst_scale", dst_scale, partitions, columns)
    scales = scratch(rows[0].dtype, (partitions // MX_GROUP_PARTITIONS, columns))
    params = dtypes.NAMES[to.dtype], not call.trace.version.doubles_mx_scale
    handle = call.trace.emit("quantize_mx", VECTOR, (to, scales), (x,), params)
    # The rows between the scales mean nothing, and kernels move them along.
    call.trace.emit("define", FREE, (whole := dst_scale.access(),), (whole,))
    for row, of in zip(rows, _quadrants(scales), strict=True):
        call.trace.emit("copy", FREE, (row,), (of,))
    return handle
