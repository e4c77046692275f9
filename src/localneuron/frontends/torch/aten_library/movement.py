"""Kernels for the operators that make, move or pick elements. Most give views."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from localneuron.frontends.torch.aten_library.elementwise import WIDE_UNSIGNED, Maker
from localneuron.frontends.torch.dtypes import TORCH_DTYPES
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.host.interpreter import Kernel


def _constant(node: Node) -> Kernel:
    data, dtype, shape = bytearray(node.attrs["value"].data), TORCH_DTYPES[node.dtype], node.shape
    return lambda: torch.frombuffer(data, dtype=dtype).view(shape).clone()


def _iota(node: Node) -> Kernel:
    shape, dim, dtype = node.shape, node.attrs["iota_dimension"], TORCH_DTYPES[node.dtype]
    line = [size if d == dim else 1 for d, size in enumerate(shape)]
    return lambda: torch.arange(shape[dim], device="cpu").to(dtype).view(line).expand(shape)


def _broadcast(node: Node) -> Kernel:
    shape, dims, sizes = node.shape, node.attrs["broadcast_dimensions"], node.operands[0].shape
    spread = [(d, dim) for d, dim in enumerate(dims) if sizes[d] != 1]

    def kernel(x: Tensor) -> Tensor:
        strides = [0] * len(shape)
        for d, dim in spread:
            strides[dim] = x.stride(d)
        return x.as_strided(shape, strides)

    return kernel


def _slice(node: Node) -> Kernel:
    index = tuple(map(slice, *(node.attrs[name] for name in ("start_indices", "limit_indices", "strides"))))
    return lambda x: x[index]


def _window(x: Tensor, starts: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Return a view of `sizes`, moved as far as is needed for it to lie within `x`."""
    for dim, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if room := x.shape[dim] - size:
            x = x.narrow(dim, min(max(int(start.item()), 0), room), size)
    return x


def _update_slice(x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    _window(x, starts, update.shape).copy_(update)
    return x


def padded(
    x: Tensor, fill: Tensor, low: Sequence[int], high: Sequence[int], interior: Sequence[int] | None = None
) -> Tensor:
    """StableHLO's `pad`, in which negative edges crop."""
    steps = [1 + between for between in interior or [0] * x.dim()]
    spans = [(size - 1) * step + 1 for size, step in zip(x.shape, steps, strict=True)]
    if tuple(spans) != x.shape or max(*low, *high) > 0:
        sizes = [max(a, 0) + span + max(b, 0) for a, span, b in zip(low, spans, high, strict=True)]
        places = zip(low, spans, steps, strict=True)
        whole = fill.expand(sizes).clone(memory_format=torch.contiguous_format)
        whole[tuple(slice(max(a, 0), max(a, 0) + span, step) for a, span, step in places)] = x
        x = whole
    return x[tuple(slice(max(-a, 0), n - max(-b, 0)) for a, n, b in zip(low, x.shape, high, strict=True))]


def _pad(node: Node) -> Kernel:
    edges = [node.attrs[name] for name in ("edge_padding_low", "edge_padding_high", "interior_padding")]
    return lambda x, fill: padded(x, fill, *edges)


def _rest_last(rank: int, rest: Sequence[int]) -> list[int]:
    return [*(d for d in range(rank) if d not in rest), *rest]


def _picks_whole_slices(node: Node, dims: Sequence[int], single: Sequence[int], sizes: Sequence[int]) -> bool:
    """Whether a gather or scatter is plain indexing, as `ops.gather` makes it."""
    indices, vector_dim, _ = ops.index_bounds(node)
    kept = [size for d, size in enumerate(node.operands[0].shape) if d not in dims]
    is_plain = bool(dims) and tuple(dims) == tuple(single) and list(sizes) == kept
    return is_plain and vector_dim == indices.rank - 1 and node.dtype not in WIDE_UNSIGNED


def _gather(node: Node) -> Kernel | None:
    numbers, shape = node.attrs["dimension_numbers"], node.operands[0].shape
    dims, offsets = numbers.start_index_map, numbers.offset_dims
    if not _picks_whole_slices(node, dims, numbers.collapsed_slice_dims, [node.shape[d] for d in offsets]):
        return None
    order = [*dims, *(d for d in range(len(shape)) if d not in dims)]
    back = ops.inverse_permutation(_rest_last(node.rank, offsets))

    def kernel(x: Tensor, vectors: Tensor) -> Tensor:
        parts = zip(vectors.long().unbind(-1), dims, strict=True)
        return x.permute(order)[tuple(part.clamp(0, shape[d] - 1) for part, d in parts)].permute(back)

    return kernel


def _scatter(node: Node) -> Kernel | None:
    numbers, combiner = node.attrs["scatter_dimension_numbers"], node.attrs.get("combiner")
    dims, windows = numbers.scatter_dims_to_operand_dims, numbers.update_window_dims
    kept, shape = [node.operands[2].shape[d] for d in windows], node.shape
    if combiner not in ("add", "replace") or not _picks_whole_slices(
        node, dims, numbers.inserted_window_dims, kept
    ):
        return None
    order = [*dims, *(d for d in range(len(shape)) if d not in dims)]
    count, limits = math.prod(node.operands[1].shape[:-1]), [shape[d] for d in dims]

    def kernel(x: Tensor, vectors: Tensor, updates: Tensor) -> Tensor:
        vectors = vectors.long().reshape(count, len(dims))
        updates = updates.permute(_rest_last(updates.dim(), windows)).reshape(count, *kept)
        is_inside = ((vectors >= 0) & (vectors < vectors.new_tensor(limits))).all(1)
        if not is_inside.all():
            vectors, updates = vectors[is_inside], updates[is_inside]
        x.permute(order).index_put_(vectors.unbind(1), updates, accumulate=combiner == "add")
        return x

    return kernel


def _reverse(node: Node) -> Kernel | None:
    return None if node.dtype in WIDE_UNSIGNED else lambda x: x.flip(node.attrs["dimensions"])


MAKERS: dict[str, Maker] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda node: lambda *parts: torch.cat(parts, node.attrs["dimension"]),
    "constant": _constant,
    "dynamic_slice": lambda node: lambda x, *starts: _window(x, starts, node.shape),
    "dynamic_update_slice": lambda node: _update_slice,
    "gather": _gather,
    "iota": _iota,
    "optimization_barrier": lambda node: lambda x: x,
    "pad": _pad,
    "reshape": lambda node: lambda x: x.reshape(node.shape),
    "reverse": _reverse,
    "scatter": _scatter,
    "slice": _slice,
    "transpose": lambda node: lambda x: x.permute(node.attrs["permutation"]),
}
