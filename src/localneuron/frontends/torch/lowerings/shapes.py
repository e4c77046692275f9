"""Joining, padding and flipping. Views need no lowering: see `lazy/views.py`."""

from collections.abc import Sequence

from localneuron.frontends.torch.lowerings.registry import aten, lowers, wrap_dim
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType


@lowers(aten.cat.default)
def cat(out: TensorType, tensors: Sequence[Node], dim: int = 0) -> Node:
    return ops.concatenate(
        [ops.convert(x, out.dtype) for x in tensors if x.size], wrap_dim(dim, len(out.shape))
    )


@lowers(aten.flip)
def flip(out: TensorType, x: Node, dims: Sequence[int]) -> Node:
    return ops.reverse(x, sorted(wrap_dim(d, x.rank) for d in dims)) if x.rank else x


@lowers(aten.constant_pad_nd)
def constant_pad_nd(out: TensorType, x: Node, pad: Sequence[int], value: float = 0) -> Node:
    widths = [*pad, *[0] * (2 * x.rank - len(pad))]
    return ops.pad(x, value, widths[-2::-2], widths[::-2])
