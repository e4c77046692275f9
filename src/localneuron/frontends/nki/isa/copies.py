"""The instructions that copy, fill and select."""

from typing import Any

from localneuron.frontends.nki import signatures
from localneuron.frontends.nki.core import accesses, assignment, dtypes, emit
from localneuron.frontends.nki.core.indices import Mask
from localneuron.frontends.nki.core.loop_index import TRUTHS, concrete
from localneuron.frontends.nki.core.masks import NOTHING, box_of, condition_of, region_of
from localneuron.frontends.nki.core.tensors import Tensor, sizes_of
from localneuron.frontends.nki.core.trace import current, refuse
from localneuron.frontends.nki.isa import enums
from localneuron.frontends.nki.isa.arithmetic import column, result_column
from localneuron.frontends.nki.language import movement
from localneuron.frontends.nki.language.creation import fp32
from localneuron.frontends.nki.signatures import operator_name
from localneuron.kernels.errors import KernelError, listed
from localneuron.kernels.formats import FLOATS
from localneuron.kernels.functions import COMPARISONS
from localneuron.kernels.ir import EITHER, FREE, GPSIMD, HBM, PSUM, SBUF, SCALAR, VECTOR
from localneuron.kernels.semantics import UNCHANGED
from localneuron.targets.chips import PARTITIONS
from localneuron.targets.scratchpads import QUADRANT

_UNKNOWN = enums.engine.unknown
_TRANSPOSES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}


def _copied(api: str, src: Tensor, mask: Any, dtype: Any, engine: Any) -> Tensor:
    chosen = enums.engine_of(engine, api, EITHER, VECTOR, SCALAR, GPSIMD)
    if chosen == GPSIMD and src.storage.space != SBUF:
        raise emit.wrong_memory(src, "src", api, SBUF)
    return emit.elementwise("copy", chosen, [src], (), src.sizes, src.format, mask, dtype)


@signatures.api
def tensor_copy(src: Any, *, mask: Any = None, dtype: Any = None, engine: Any = _UNKNOWN) -> Tensor:
    """A copy of a tile. On the scalar engine it passes through fp32."""
    return _copied("tensor_copy", emit.on_chip(src, "src", "tensor_copy"), mask, dtype, engine)


@signatures.api
def tensor_copy_dynamic_src(
    src: Any, *, mask: Any = None, dtype: Any = None, engine: Any = _UNKNOWN
) -> Tensor:
    """A copy of a tile whose subscript holds an offset from SBUF."""
    api = "tensor_copy_dynamic_src"
    return _copied(api, emit.on_chip(src, "src", api, is_dynamic=True), mask, dtype, engine)


def _fitted(api: str, dst: Tensor, **operands: Any) -> None:
    emit.same_partitions(api, dst=dst, **operands)
    for value in operands.values():
        if type(value) is Tensor and emit.fit_to_shape(value, dst.sizes) is None:
            raise assignment.does_not_fit(dst, value)


@signatures.api
def tensor_copy_dynamic_dst(
    *, dst: Any, src: Any, mask: Any = None, dtype: Any = None, engine: Any = _UNKNOWN
) -> None:
    """Copy a tile to a place whose subscript holds an offset from SBUF."""
    api, trace = "tensor_copy_dynamic_dst", current()
    dst, src = emit.on_chip(dst, "dst", api, is_dynamic=True), emit.on_chip(src, "src", api)
    _fitted(api, dst, src=src)
    chosen, region = enums.engine_of(engine, api, EITHER, VECTOR, SCALAR, GPSIMD), region_of(mask, dst.sizes)
    if region is not NOTHING:
        srcs, keep = [emit.engine_operand(trace, src, dst.sizes, region)], region.keep if region else None
        emit.perform("copy", chosen, [accesses.written(trace, dst, region)], srcs, keep=keep)


@signatures.api
def tensor_copy_predicated(
    *, src: Any, dst: Any, predicate: Any, mask: Any = None, dtype: Any = None, reverse_pred: bool = False
) -> None:
    """Copy the elements for which `predicate` holds. The others of `dst` stay."""
    api, trace = "tensor_copy_predicated", current()
    src, dst = emit.tile_or_number(src, "src", api), emit.on_chip(dst, "dst", api)
    predicate = emit.on_chip(predicate, "predicate", api)
    _fitted(api, dst, src=src, predicate=predicate)
    if predicate.format not in ("i1", "ui8", "ui16", "ui32") or (
        type(src) is Tensor and src.format != dst.format
    ):
        refuse(
            f"'{api}' needs a predicate of type uint8, uint16 or uint32, and a src of the type of dst",
            cause=f"they are {predicate.dtype}, {getattr(src, 'dtype', 'a number')} and {dst.dtype}",
            fix="Cast them first.",
        )
    if type(src) is Tensor and src.storage.space == PSUM:
        emit.require_sbuf(api, predicate=predicate)
    operands = [predicate, dst, src] if reverse_pred else [predicate, src, dst]
    trace.is_reducing = True
    try:
        chosen = emit.elementwise("select", VECTOR, operands, (), dst.sizes, dst.format, mask)
    finally:
        trace.is_reducing = False
    assignment.assign(dst, chosen, accesses.REDUCE)


@signatures.closed_api
def dma_copy(
    *,
    dst: Any,
    src: Any,
    mask: Any = None,
    dst_rmw_op: Any = None,
    oob_mode: Any = enums.oob_mode.error,
    dge_mode: Any = enums.dge_mode.unknown,
) -> None:
    """Copy between any two of HBM and SBUF."""
    for name, tensor in (("dst", dst), ("src", src)):
        if type(tensor) is not Tensor:
            raise emit.not_a_tensor(tensor, name, "dma_copy")
    if dge_mode == enums.dge_mode.hwdge:
        enums.require_gen3("dge_mode.hwdge")
    if dge_mode != enums.dge_mode.unknown:
        signatures.note_hint("dge_mode")
    emit.require_sbuf("dma_copy", src=src)
    skips = oob_mode == enums.oob_mode.skip
    combine = None if dst_rmw_op is None else operator_name(dst_rmw_op, ["add"], "dst_rmw_op", "dma_copy")
    if combine and skips:
        refuse(
            "If dst_rmw_op of 'dma_copy' is specified, only oob_mode.error is allowed",
            cause="the engine cannot both accumulate and skip",
        )
    assignment.transfer(dst, src, mask, "dma_copy", skips, combine)


@signatures.api
def dma_transpose(src: Any, *, axes: Any = None, mask: Any = None, dtype: Any = None) -> Tensor:
    """A tile in SBUF whose first and last axes are those of `src`, swapped."""
    if type(src) is not Tensor:
        raise emit.not_a_tensor(src, "src", "dma_transpose")
    src = src if src.storage.space == HBM else emit.in_sbuf(emit.on_chip(src, "src", "dma_transpose"))
    movement.check_rank("dma_transpose", "src", src, 4)
    order = _TRANSPOSES.get(len(src.sizes))
    if order is None or (axes is not None and sizes_of(axes) != order):
        raise KernelError(
            f"Unsupported axes for 'src{listed(src.sizes)}' of 'dma_transpose'",
            cause=f"it can only permute as one of {', '.join(map(listed, _TRANSPOSES.values()))}",
        )
    return movement.permuted(src, order, mask, dtype)


@signatures.api
def memset(shape: Any, value: Any, dtype: Any, *, mask: Any = None, engine: Any = _UNKNOWN) -> Tensor:
    """A tile of one value."""
    sizes, chosen = sizes_of(shape), enums.engine_of(engine, "memset", VECTOR, VECTOR, GPSIMD)
    return emit.filled(sizes + (1,) * (2 - len(sizes)), value, dtypes.name_of(dtype), mask, chosen)


@signatures.api
def iota(expr: Any, dtype: Any, *, mask: Any = None) -> Tensor:
    """A tile of the values of an index expression."""
    return emit.iota(expr, dtypes.name_of(dtype), mask)


@signatures.api
def affine_select(
    pred: Any, on_true_tile: Any, on_false_value: Any, *, mask: Any = None, dtype: Any = None
) -> Tensor:
    """The tile where one comparison of index expressions holds, and a number elsewhere."""
    api = "affine_select"
    x = emit.in_sbuf(emit.on_chip(on_true_tile, "on_true_tile", api))
    if type(pred) is not Mask:
        if not isinstance(pred, TRUTHS):
            raise KernelError(
                f"Parameter 'pred' of '{api}' must be a comparison of affine expressions",
                cause=f"it is a {type(pred).__name__}",
                fix="To choose by a tile's values, use nl.where.",
            )
    elif not pred.is_single:
        refuse(
            f"Parameter 'pred' of '{api}' cannot be multiple masks combined using logical operators",
            cause="the engine evaluates one affine expression",
            fix="Use one affine_select for each comparison, or nl.where.",
        )
    if x.format in ("i32", "ui32"):
        current().warn_may_refuse(
            f"'{api}' does not take 32-bit integers",
            cause="the device may refuse them, or round them to fp32",
        )
    region, other = region_of(mask, x.sizes), float(dtypes.immediate(on_false_value))
    box = region.box if region and region is not NOTHING else None
    condition = condition_of(pred, x.sizes, box) if type(pred) is Mask else ((),) * bool(concrete(pred))
    return emit.elementwise(api, GPSIMD, [x, other], (condition,), x.sizes, x.format, mask, dtype)


@signatures.api
def range_select(
    *,
    on_true_tile: Any,
    comp_op0: Any,
    comp_op1: Any,
    bound0: Any,
    bound1: Any,
    reduce_cmd: Any = enums.reduce_cmd.idle,
    reduce_res: Any = None,
    reduce_op: Any = max,
    range_start: int = 0,
    on_false_value: float = fp32.min,
    mask: Any = None,
    dtype: Any = None,
) -> Tensor:
    """The elements whose position compares as asked with both of a partition's bounds, and their maximum."""
    api, legal = "range_select", COMPARISONS - {"not_equal"}
    enums.require_gen3(f"'{api}'")
    x = emit.on_chip(on_true_tile, "on_true_tile", api)
    bounds = [column(bound, x, f"bound{number}", api) for number, bound in enumerate((bound0, bound1))]
    operator_name(reduce_op, ["maximum"], "reduce_op", api)
    if (
        x.format not in FLOATS
        or any(getattr(b, "format", "f32") != "f32" for b in bounds)
        or on_false_value > -3.4e38
    ):
        refuse(
            f"'{api}' needs a float tile, float32 bounds, and nl.fp32.min as on_false_value",
            cause=f"the tile is {x.dtype}, and on_false_value is {on_false_value}",
        )
    region = box_of(mask, x.sizes, api)
    start = int(concrete(range_start)) + (region.box[1][0] if region and region is not NOTHING else 0)
    comparisons = (
        operator_name(comp_op0, legal, "comp_op0", api),
        operator_name(comp_op1, legal, "comp_op1", api),
    )
    params, reduced = (*comparisons, start, int(reduce_cmd)), result_column(reduce_res, x, api)
    return emit.elementwise(api, VECTOR, [x, *bounds], params, x.sizes, x.format, mask, dtype, reduced)


@signatures.api
def nc_stream_shuffle(src: Any, dst: Any, shuffle_mask: Any, *, dtype: Any = None, mask: Any = None) -> None:
    """Within each 32 partitions, copy partition `shuffle_mask[i]` to partition `i`. 255 leaves one alone."""
    api, trace = "nc_stream_shuffle", current()
    src = emit.on_chip(src, "src", api)
    dst = emit.on_chip(dst, "dst", api)
    order = sizes_of(map(concrete, shuffle_mask))
    active = -(-max(src.sizes[0], dst.sizes[0]) // QUADRANT) * QUADRANT
    starts = [x.offset // x.storage.row % x.storage.partitions for x in (src, dst)]
    rules = {
        f"shuffle_mask must be {QUADRANT} partition numbers": len(order) == QUADRANT
        and all(0 <= row < QUADRANT or row == UNCHANGED for row in order),
        "dst must have the data type of src": src.format == dst.format,
        "dst must have as many elements per partition as src": src.size * dst.sizes[0]
        == dst.size * src.sizes[0],
        f"{active} active partitions cannot start at {starts}": not any(
            start % (active if active <= PARTITIONS // 2 else PARTITIONS) for start in starts
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise KernelError(f"In '{api}', {rule}", cause=f"it has {emit.described(src=src, dst=dst)}")
    region = box_of(mask, dst.sizes, api)
    if region is NOTHING:
        return
    target = dst if region is None else emit.new_tile(trace, dst.sizes, dst.format, SBUF, trace.source())
    srcs = [accesses.read(trace, src), accesses.untracked(trace, dst)]
    emit.perform("shuffle", VECTOR, [accesses.written(trace, target)], srcs, (order,))
    if region:
        part = accesses.untracked(trace, target, region)
        emit.perform("copy", FREE, [accesses.written(trace, dst, region)], [part])
