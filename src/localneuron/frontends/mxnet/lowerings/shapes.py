"""Operators that make, move or pick elements."""

import math
from collections.abc import Sequence
from functools import partial, reduce

from localneuron.frontends.mxnet.lowerings.registry import LOWERINGS, MAX_PARTS, Attributes, lowers, require
from localneuron.graph import ops
from localneuron.graph.ir import Node


def _filled(value: float | None, attrs: Attributes) -> Node:
    # Gluon leaves the batch size of a recurrent layer's first state as 0. That layer broadcasts it.
    shape = [size or 1 for size in attrs.wholes("shape")]
    return ops.full(shape, attrs.number("value") if value is None else value, attrs.dtype())


LOWERINGS.update(_zeros=partial(_filled, 0), _ones=partial(_filled, 1), _full=partial(_filled, None))


def _counted(attrs: Attributes, start: float, count: int, dtype: str) -> Node:
    steps = ops.convert(ops.iota([count], 0) / attrs.count("repeat", 1), "f32")
    return ops.convert(steps * attrs.number("step", 1) + start, dtype)


@lowers("_arange")
def _arange(attrs: Attributes) -> Node:
    start = attrs.number("start", 0)
    start, stop = (start, attrs.number("stop")) if "stop" in attrs else (0, start)
    count = math.ceil((stop - start) / attrs.number("step", 1))
    return _counted(attrs, start, count * attrs.count("repeat", 1), attrs.dtype())


@lowers("_contrib_arange_like")
def _arange_like(attrs: Attributes, x: Node) -> Node:
    shape = [x.shape[attrs.axis("axis", x.rank)]] if "axis" in attrs else x.shape
    return ops.reshape(_counted(attrs, attrs.number("start", 0), math.prod(shape), x.dtype), shape)


def _decoded(codes: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """Decode the special sizes of MXNet's `Reshape`.

    0 copies a size, -1 is inferred, -2 copies the rest, -3 joins two, and -4 splits one in two.
    """
    shape: list[int] = []
    codes, sizes = list(codes), list(sizes)
    while codes:
        code = codes.pop(0)
        require(code >= -4 and len(sizes) >= {0: 1, -3: 2, -4: 1}.get(code, 0), "its shape does not fit")
        if code == -2:
            shape, sizes = shape + sizes, []
        elif code == -3:
            shape, sizes = [*shape, sizes[0] * sizes[1]], sizes[2:]
        elif code == -4:
            require(len(codes) > 1 and max(codes[:2]) > 0, "its -4 needs two sizes after it")
            shape += [sizes[0] // max(codes[:2]) if part == -1 else part for part in codes[:2]]
            codes, sizes = codes[2:], sizes[1:]
        else:
            shape, sizes = [*shape, code or sizes[0]], sizes[1:]
    require(shape.count(-1) < 2 and min(shape, default=0) >= -1, "its shape has several unknown sizes")
    return shape


@lowers("Reshape reshape")
def _reshape(attrs: Attributes, x: Node) -> Node:
    order, codes = -1 if attrs.flag("reverse") else 1, attrs.wholes("shape")
    if not codes:  # The old spelling, in which 0 is inferred.
        codes = [size or -1 for size in attrs.wholes("target_shape")]
        codes[:1] = [0] if attrs.flag("keep_highest") else codes[:1]
    return ops.reshape(x, _decoded(codes[::order], x.shape[::order])[::order])


@lowers("reshape_like")
def _reshape_like(attrs: Attributes, x: Node, like: Node) -> Node:
    shape = list(x.shape)
    own = slice(attrs.whole("lhs_begin", 0), attrs.whole("lhs_end", x.rank))
    shape[own] = like.shape[attrs.whole("rhs_begin", 0) : attrs.whole("rhs_end", like.rank)]
    return ops.reshape(x, shape)


@lowers("Flatten flatten")
def flatten(attrs: Attributes, x: Node) -> Node:
    return ops.reshape(x, (x.shape[0], -1))


@lowers("expand_dims")
def _expand_dims(attrs: Attributes, x: Node) -> Node:
    return ops.unsqueeze(x, attrs.axis("axis", x.rank + 1))


@lowers("squeeze")
def _squeeze(attrs: Attributes, x: Node) -> Node:
    dims = attrs.axes("axis", x.rank) or [d for d, size in enumerate(x.shape) if size == 1]
    return ops.reshape(x, [size for d, size in enumerate(x.shape) if d not in dims] or [1])


@lowers("transpose")
def _transpose(attrs: Attributes, x: Node) -> Node:
    order = attrs.axes("axes", x.rank) or range(x.rank)[::-1]
    require(len(order) == x.rank, "its axes must name every dimension")
    return ops.transpose(x, order)


@lowers("SwapAxis")
def _swap_axes(attrs: Attributes, x: Node) -> Node:
    first, second = attrs.axis("dim1", x.rank, 0), attrs.axis("dim2", x.rank, 0)
    return ops.transpose(x, [{first: second, second: first}.get(d, d) for d in range(x.rank)])


@lowers("reverse")
def _reverse(attrs: Attributes, x: Node) -> Node:
    return ops.reverse(x, attrs.axes("axis", x.rank))


def joined(parts: Sequence[Node], dim: int) -> Node:
    kinds = {(x.dtype, x.rank, x.shape[:dim], x.shape[dim + 1 :]) for x in parts}
    require(len(kinds) == 1, f"its operands may differ only in dimension {dim}")
    return ops.concatenate(parts, dim)


@lowers("Concat concat _rnn_param_concat")
def _concat(attrs: Attributes, first: Node, *others: Node) -> Node:
    return joined([first, *others], attrs.axis("dim", first.rank, 1))


@lowers("stack")
def _stack(attrs: Attributes, first: Node, *others: Node) -> Node:
    dim = attrs.axis("axis", first.rank + 1, 0)
    return joined([ops.unsqueeze(x, dim) for x in (first, *others)], dim)


@lowers("SliceChannel split")
def _split(attrs: Attributes, x: Node) -> list[Node]:
    dim, count = attrs.axis("axis", x.rank, 1), attrs.count("num_outputs")
    width, rest = divmod(x.shape[dim], count)
    require(not rest and count <= MAX_PARTS, f"it cannot cut {x.shape[dim]} into {count} equal parts")
    parts = [ops.slice_dim(x, dim, i * width, (i + 1) * width) for i in range(count)]
    squeezed = (*x.shape[:dim], *x.shape[dim + 1 :]) or (1,)
    return [ops.reshape(part, squeezed) for part in parts] if attrs.flag("squeeze_axis") else parts


def _sliced(x: Node, dim: int, begin: int | None, end: int | None, step: int | None = None) -> Node:
    picked = range(x.shape[dim])[begin:end:step]
    require(picked, f"it leaves nothing of dimension {dim}")
    low, high = sorted((picked[0], picked[-1]))
    return ops.reverse(ops.slice_dim(x, dim, low, high + 1, abs(picked.step)), [dim] * (picked.step < 0))


@lowers("slice crop")
def _slice(attrs: Attributes, x: Node) -> Node:
    begins, ends = attrs.bounds("begin"), attrs.bounds("end")
    steps = attrs.bounds("step") or [None] * len(begins)
    require(
        len(begins) == len(ends) == len(steps) <= x.rank, "its begin, end and step do not fit its operand"
    )
    for dim, bounds in enumerate(zip(begins, ends, steps, strict=True)):
        x = _sliced(x, dim, *bounds)
    return x


@lowers("slice_axis")
def _slice_axis(attrs: Attributes, x: Node) -> Node:
    dim = attrs.axis("axis", x.rank)
    return _sliced(x, dim, attrs.whole("begin"), attrs.whole("end", x.shape[dim]))


@lowers("slice_like")
def _slice_like(attrs: Attributes, x: Node, like: Node) -> Node:
    for dim in attrs.axes("axes", x.rank) or range(x.rank):
        require(dim < like.rank and like.shape[dim] <= x.shape[dim], "its second operand is the larger")
        x = ops.slice_dim(x, dim, 0, like.shape[dim])
    return x


def _stretched(x: Node, sizes: dict[int, int]) -> Node:
    require(all(x.shape[d] in (1, size) for d, size in sizes.items()), "it can stretch only sizes of 1")
    return ops.broadcast_to(x, [sizes.get(d, size) for d, size in enumerate(x.shape)])


@lowers("broadcast_axis broadcast_axes")
def _broadcast_axis(attrs: Attributes, x: Node) -> Node:
    dims = attrs.axes("axis", x.rank)
    return _stretched(x, dict(zip(dims, attrs.sizes("size", len(dims), 1), strict=True)))


@lowers("broadcast_to")
def _broadcast_to(attrs: Attributes, x: Node) -> Node:
    return _stretched(x, {d: size for d, size in enumerate(attrs.sizes("shape", x.rank, 0)) if size})


@lowers("broadcast_like")
def _broadcast_like(attrs: Attributes, x: Node, like: Node) -> Node:
    own, others = attrs.axes("lhs_axes", x.rank), attrs.axes("rhs_axes", like.rank)
    pairs = list(zip(own or range(x.rank), others or range(like.rank), strict=True))
    return _stretched(x, {d: like.shape[other] for d, other in pairs})


def repeated(x: Node, dim: int, times: int, *, whole: bool = False) -> Node:
    """Repeat each element along `dim`. With `whole`, tile the whole dimension instead."""
    at = dim + (not whole)
    copies = _stretched(ops.unsqueeze(x, at), {at: times})
    return ops.reshape(copies, (*x.shape[:dim], x.shape[dim] * times, *x.shape[dim + 1 :]))


@lowers("repeat")
def _repeat(attrs: Attributes, x: Node) -> Node:
    x = x if "axis" in attrs else ops.reshape(x, [-1])
    return repeated(x, attrs.axis("axis", x.rank, 0), attrs.count("repeats"))


@lowers("tile")
def _tile(attrs: Attributes, x: Node) -> Node:
    counts = attrs.sizes("reps", len(attrs.wholes("reps")), 1)
    x = ops.reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    dims = enumerate(counts, x.rank - len(counts))
    return reduce(lambda x, each: repeated(x, *each, whole=True), dims, x)


@lowers("Pad pad")
def _pad(attrs: Attributes, x: Node) -> Node:
    widths, mode = attrs.sizes("pad_width", 2 * x.rank, 0), attrs.one_of("mode", "constant edge reflect")
    if mode == "constant":
        return ops.pad(x, attrs.number("constant_value", 0), widths[::2], widths[1::2])
    for dim, (low, high) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        size = x.shape[dim]
        if mode == "edge":
            before = repeated(ops.slice_dim(x, dim, 0, 1), dim, low)
            after = repeated(ops.slice_dim(x, dim, size - 1, size), dim, high)
        else:
            require(max(low, high) < size, "it reflects more than there is")
            before = ops.reverse(ops.slice_dim(x, dim, 1, low + 1), [dim])
            after = ops.reverse(ops.slice_dim(x, dim, size - 1 - high, size - 1), [dim])
        x = ops.concatenate([before, x, after], dim)
    return x


def _indices(index: Node, size: int, mode: str) -> Node:
    index = ops.convert(index, "i32")
    if mode == "clip":
        return ops.clamp(index, 0, size - 1)
    index = ops.binary("remainder", index, size) if mode == "wrap" else index
    return ops.select(index < 0, index + size, index)


@lowers("take")
def _take(attrs: Attributes, x: Node, index: Node) -> Node:
    dim = attrs.axis("axis", x.rank, 0)
    return ops.take(x, dim, _indices(index, x.shape[dim], attrs.one_of("mode", "clip wrap raise")))


@lowers("Embedding")
def _embedding(attrs: Attributes, index: Node, weight: Node) -> Node:
    require(weight.rank == 2, "its weight must be a matrix")
    return ops.take(weight, 0, _indices(index, weight.shape[0], "clip"))


@lowers("gather_nd")
def _gather_nd(attrs: Attributes, x: Node, index: Node) -> Node:
    require(index.rank > 1 and index.shape[0] <= x.rank, "its indices do not fit its data")
    dims = range(index.shape[0])
    rows = (ops.reshape(ops.slice_dim(index, 0, d, d + 1), index.shape[1:]) for d in dims)
    return ops.gather(
        x, dims, [_indices(row, size, "raise") for row, size in zip(rows, x.shape, strict=False)]
    )


@lowers("one_hot")
def _one_hot(attrs: Attributes, index: Node) -> Node:
    shape = (*index.shape, attrs.count("depth"))
    is_on = ops.eq(ops.unsqueeze(ops.convert(index, "i32"), index.rank), ops.iota(shape, index.rank))
    on = ops.full(shape, attrs.number("on_value", 1), attrs.dtype())
    return ops.select(is_on, on, attrs.number("off_value", 0))
