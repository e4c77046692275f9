"""The instructions that choose elements: by a predicate, by an index, or by a search."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from localneuron.frontends.nki.toplevel import dtypes, scalars
from localneuron.frontends.nki.toplevel.isa import enums
from localneuron.frontends.nki.toplevel.isa.operands import UNDEFINED, Call
from localneuron.frontends.nki.toplevel.tensors import NkiTensor
from localneuron.frontends.nki.toplevel.tracing import NkiInstruction
from localneuron.kernels.functions import COMPARISONS
from localneuron.kernels.ir import FREE, GPSIMD, SBUF, VECTOR, Access
from localneuron.kernels.semantics import UNCHANGED
from localneuron.targets.chips import PARTITIONS
from localneuron.targets.scratchpads import GPSIMD_CORES, QUADRANT

_GROUP = PARTITIONS // GPSIMD_CORES
_LOWEST = float(np.finfo(np.float32).min)
_MOST_INDICES = 4096
_MOST_SEARCHED = 16384


def _pattern(call: Call, to: Access, pattern: Sequence[Sequence[int]], multiplier: int) -> tuple:
    """Return the steps and the counts of an affine pattern, with the partitions first."""
    steps, counts = (tuple(operator.index(pair[part]) for pair in pattern) for part in (0, 1))
    if len(pattern) > 4 or math.prod(counts) != to.columns:
        rule = "pattern must have at most 4 [step, count] pairs, whose counts cover a partition of dst"
        call.fail(rule, f"Make the counts multiply to {to.columns}.", pattern=pattern, dst=to)
    return (operator.index(multiplier), *steps), (to.shape[0], *counts)


def iota(
    dst: Any, pattern: Any, offset: Any = 0, channel_multiplier: int = 0, name: str | None = None
) -> Any:
    """Write `offset + partition * channel_multiplier`, plus each of the pattern's steps times its index."""
    call = Call("iota")
    params = _pattern(call, to := call.tile("dst", dst, SBUF), pattern, channel_multiplier)
    return call.trace.emit("pattern", GPSIMD, (to,), (scalars.operand(offset),), params)


def affine_select(
    dst: Any,
    pattern: Any,
    channel_multiplier: int,
    on_true_tile: Any,
    on_false_value: Any,
    cmp_op: Any = None,
    offset: Any = 0,
    name: str | None = None,
) -> NkiInstruction:
    """Keep the elements for which `cmp_op(v, 0)` holds, where `v` is what `iota` would write."""
    call = Call("affine_select")
    x = call.like("on_true_tile", on_true_tile, to := call.tile("dst", dst, SBUF), SBUF)
    op = "equal" if cmp_op is None else call.operator("cmp_op", cmp_op, COMPARISONS)
    srcs = x, float(call.number("on_false_value", on_false_value)), scalars.operand(offset)
    params = op, *_pattern(call, to, pattern, channel_multiplier)
    return call.trace.emit("pattern_select", GPSIMD, (to,), srcs, params)


def range_select(
    dst: Any,
    on_true_tile: Any,
    comp_op0: Any,
    comp_op1: Any,
    bound0: Any,
    bound1: Any,
    reduce_cmd: Any = enums.reduce_cmd.reset_reduce,
    reduce_res: Any = None,
    reduce_op: Any = None,
    range_start: int = 0,
    on_false_value: float = _LOWEST,
    name: str | None = None,
) -> NkiInstruction:
    """Keep the elements whose position passes both bounds, and put the lowest float32 in the others."""
    call = Call("range_select")
    call.trace.require_gen3(call.api)
    x = call.typed(
        "on_true_tile", call.like("on_true_tile", on_true_tile, to := call.tile("dst", dst)), dtypes.FLOATS
    )
    if not math.isclose(on_false_value, _LOWEST, rel_tol=1e-7):
        call.fail("on_false_value must be the lowest float32", "Leave it out.", on_false_value=on_false_value)
    bounds = [
        call.typed(label, call.sized(label, bound, to.shape[0], 1), ("f32",))
        for label, bound in (("bound0", bound0), ("bound1", bound1))
    ]
    ops = [call.operator("a comparison", op, COMPARISONS - {"not_equal"}) for op in (comp_op0, comp_op1)]
    total, _, command = call.reduction(to, reduce_op, ("maximum",), reduce_res, reduce_cmd)
    return call.trace.emit(
        call.api, VECTOR, (to, total), (x, *bounds), (*ops, operator.index(range_start), command)
    )


def tensor_copy_predicated(
    dst: Any, src: Any, predicate: Any, reverse_pred: bool = False, name: str | None = None
) -> NkiInstruction:
    """Copy the elements whose predicate is not zero, and leave the others."""
    call = Call("tensor_copy_predicated")
    test = call.like("predicate", predicate, to := call.tile("dst", dst))
    call.typed("predicate", test, ("i1", "ui8", "ui16", "ui32"))
    if type(src) is NkiTensor:
        call.same_type("src", src := call.like("src", src, to), to)
        call.not_both_in_psum(src=src, predicate=test)
    else:
        src = call.number("src", src)
    return call.trace.emit("select", VECTOR, (to,), (test, to, src) if reverse_pred else (test, src, to))


def select_reduce(
    dst: Any,
    predicate: Any,
    on_true: Any,
    on_false: Any,
    reduce_res: Any = None,
    reduce_cmd: Any = enums.reduce_cmd.idle,
    reduce_op: Any = None,
    reverse_pred: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = where(predicate, on_true, on_false)`, whose maximum may go into the accumulators."""
    call = Call("select_reduce")
    test, x = (
        call.like("predicate", predicate, to := call.tile("dst", dst)),
        call.like("on_true", on_true, to),
    )
    call.typed("predicate", test, ("i1", "i8", "ui8", "i16", "ui16"))
    call.typed("on_true", x, (dtypes.FLOATS | dtypes.INTEGERS) - {"i32", "ui32", "tf32"})
    call.not_both_in_psum(on_true=x, predicate=test)
    other = call.vector("on_false", on_false, to, None)
    total, reduction, command = call.reduction(to, reduce_op, ("maximum",), reduce_res, reduce_cmd)
    srcs = (test, other, x) if reverse_pred else (test, x, other)
    chosen = call.trace.derive("select", "f32", (to.shape[0], to.columns), srcs)
    params = "copy", reduction and "maximum", command
    return call.trace.emit("activation", VECTOR, (to, total), (chosen, 1, None), params)


def _same_partitions(call: Call, multiple: int = 1, **tiles: Access) -> None:
    counts = {x.shape[0] for x in tiles.values()}
    if len(counts) > 1 or counts.pop() % multiple:
        rule = f"{' and '.join(tiles)} must have the same partitions" + f", a multiple of {multiple}" * (
            multiple > 1
        )
        call.fail(rule, "Slice or pad them alike.", **tiles)


def nc_n_gather(dst: Any, data: Any, indices: Any, name: str | None = None) -> NkiInstruction:
    """In each partition, the elements of `data` at `indices`."""
    call = Call("nc_n_gather")
    to, x = call.tile("dst", dst, SBUF), call.tile("data", data, SBUF)
    places = call.typed("indices", call.like("indices", indices, to, SBUF), ("ui32",))
    _same_partitions(call, data=x, dst=to)
    call.same_type("data", x, to)
    return call.trace.emit("gather", GPSIMD, (to,), (x, places))


def local_gather(
    dst: Any,
    src_buffer: Any,
    index: Any,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Gather runs of elements. Each 16 partitions share their indices, which are read column by column."""
    call, width = Call("local_gather"), operator.index(num_elem_per_idx)
    x = call.tile("src_buffer", src_buffer, SBUF)
    places = call.typed("index", call.tile("index", index, SBUF), ("ui16",))
    _same_partitions(call, _GROUP, src_buffer=x, index=places)
    if num_valid_indices is None and call.trace.version.needs_index_count:
        text, fix = (
            "local_gather needs num_valid_indices",
            f"Pass {places.columns * _GROUP} to use every index.",
        )
        call.trace.once(
            UNDEFINED.warn, text, cause="without it, NKI 0.8 leaves the result undefined", fix=fix
        )
    count = operator.index(num_valid_indices or places.columns * _GROUP)
    if width not in (1, 2, 4, 8, 16, 32) or not 0 < count <= min(places.columns * _GROUP, _MOST_INDICES):
        rule = f"it gathers 1, 2, 4, 8, 16 or 32 elements for each of at most {_MOST_INDICES} indices"
        call.fail(
            rule, "Gather in several calls.", num_elem_per_idx=width, num_valid_indices=count, index=places
        )
    call.same_type("src_buffer", x, to := call.sized("dst", dst, x.shape[0], count * width, SBUF))
    return call.trace.emit(call.api, GPSIMD, (to,), (x, places), (width, count))


def nc_stream_shuffle(dst: Any, src: Any, shuffle_mask: Sequence[int], name: str | None = None) -> Any:
    """In each quadrant, give partition `i` of `dst` the partition `shuffle_mask[i]` of `src`."""
    call, order = Call("nc_stream_shuffle"), tuple(map(operator.index, shuffle_mask))
    to, x = call.tile("dst", dst), call.tile("src", src)
    call.same_type("src", x, to)
    if x.columns != to.columns:
        call.fail("src and dst must have the same elements per partition", "Slice them alike.", src=x, dst=to)
    if len(order) != QUADRANT or not all(0 <= each < QUADRANT or each == UNCHANGED for each in order):
        rule = f"shuffle_mask must have {QUADRANT} entries, each below {QUADRANT} or {UNCHANGED}"
        call.fail(rule, f"Pad it with {UNCHANGED}, which leaves a partition alone.", shuffle_mask=order)
    return call.trace.emit("shuffle", VECTOR, (to,), (x, to), (order,))


def _searched(call: Call, name: str, data: Any) -> Access:
    if not 8 <= (x := call.tile(name, data)).columns <= _MOST_SEARCHED:
        rule = f"{name} must have 8 to {_MOST_SEARCHED} elements per partition"
        call.fail(rule, "Pad it, or search it in parts.", **{name: x})
    return x


def max8(dst: Any, src: Any, name: str | None = None) -> NkiInstruction:
    """Each partition's eight largest elements, in descending order."""
    x = _searched(call := Call("max8"), "src", src)
    return call.trace.emit(call.api, VECTOR, (call.sized("dst", dst, x.shape[0], 8),), (x,))


def nc_find_index8(dst: Any, data: Any, vals: Any, name: str | None = None) -> NkiInstruction:
    """Where each of eight values occurs in its partition, or all ones."""
    x = _searched(call := Call("nc_find_index8"), "data", data)
    to = call.typed("dst", call.sized("dst", dst, x.shape[0], 8), ("ui16", "ui32"))
    return call.trace.emit("match8", VECTOR, (to,), (x, call.sized("vals", vals, x.shape[0], 8)))


def nc_match_replace8(
    dst: Any, data: Any, vals: Any, imm: float, dst_idx: Any = None, name: str | None = None
) -> NkiInstruction:
    """`data` with one occurrence of each of eight values replaced. `dst_idx` takes their positions."""
    x = _searched(call := Call("nc_match_replace8"), "data", data)
    call.like("data", data, to := call.tile("dst", dst))
    places = None if dst_idx is None else call.sized("dst_idx", dst_idx, x.shape[0], 8)
    srcs = x, call.sized("vals", vals, x.shape[0], 8), float(call.number("imm", imm))
    return call.trace.emit("replace8", VECTOR, (to, places), srcs)


def topk(
    val_dst: Any, idx_dst: Any, src: Any, n: int, name: str | None = None, *, sorted: bool = False
) -> Any:
    """The largest of the first `n` values of each 16 partitions, which are read column by column."""
    call = Call("topk")
    call.trace.require(call.api)
    x = call.typed("src", call.tile("src", src, SBUF), ("bf16",))
    values = call.typed("val_dst", call.tile("val_dst", val_dst, SBUF), ("bf16",))
    places = call.typed("idx_dst", call.like("idx_dst", idx_dst, values, SBUF), ("ui32",))
    _same_partitions(call, _GROUP, src=x, val_dst=values)
    if not max(8, values.columns) <= n <= min(2**16 - 1, _GROUP * x.columns) or values.columns >= 2**15:
        rule = (
            "n must be from 8 to 65535, fit in 16 partitions of src, and be at least K, which is below 32768"
        )
        call.fail(rule, "Search in parts, or pad src.", n=n, src=x, val_dst=values)
    return call.trace.emit(call.api, GPSIMD, (values, places), (x,), (operator.index(n), bool(sorted)))


def nonzero_with_count(
    dst: Any, src: Any, index_offset: int = 0, padding_val: int = -1, name: str | None = None
) -> NkiInstruction:
    """In partitions 0, 16 and so on: the positions of the nonzero elements, padding, and their count."""
    call = Call("nonzero_with_count")
    call.trace.require_gen3(call.api)
    x = call.typed("src", call.tile("src", src, SBUF), ("f32", "i32"))
    call.typed("dst", call.sized("dst", dst, x.shape[0], x.columns + 1, SBUF), ("i32",))
    params = operator.index(index_offset), operator.index(padding_val)
    for row in reversed(range(0, x.shape[0], _GROUP)):  # The GpSimd cores work at once, so one is timed.
        handle = call.trace.emit(
            "nonzero", FREE if row else GPSIMD, (dst[row].access(),), (src[row].access(),), params
        )
    return handle


def sequence_bounds(dst: Any, segment_ids: Any, name: str | None = None) -> NkiInstruction:
    """For each element, where its segment starts and ends. The id 0 is padding."""
    call = Call("sequence_bounds")
    x = call.typed("segment_ids", call.tile("segment_ids", segment_ids, SBUF), ("f32", "i32"))
    if x.shape[0] != 1:
        call.fail("segment_ids must have one partition", "Take one sequence at a time.", segment_ids=x)
    to = call.typed("dst", call.sized("dst", dst, 1, 2 * x.columns, SBUF), ("f32", "i32"))
    return call.trace.emit(call.api, GPSIMD, (to,), (x,))
