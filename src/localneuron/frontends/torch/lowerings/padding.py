"""Padding with a tensor's own elements: reflected, replicated or circular."""

import functools
from collections.abc import Callable, Sequence

from localneuron.frontends.torch.lowerings.differentiation import transposed
from localneuron.frontends.torch.lowerings.registry import aten, lowers
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType

# Takes a tensor, a dimension and two widths, and gives what goes before it and after it.
Margins = Callable[[Node, int, int, int], tuple[Node, Node]]


def _reflected(x: Node, dim: int, low: int, high: int) -> tuple[Node, Node]:
    last = x.shape[dim] - 1
    before, after = ops.slice_dim(x, dim, 1, 1 + low), ops.slice_dim(x, dim, last - high, last)
    return ops.reverse(before, [dim]), ops.reverse(after, [dim])


def _replicated(x: Node, dim: int, low: int, high: int) -> tuple[Node, Node]:
    def repeated(position: int, count: int) -> Node:
        edge = ops.slice_dim(x, dim, position, position + 1)
        return ops.broadcast_to(edge, (*x.shape[:dim], count, *x.shape[dim + 1 :]))

    return repeated(0, low), repeated(x.shape[dim] - 1, high)


def _wrapped(x: Node, dim: int, low: int, high: int) -> tuple[Node, Node]:
    return ops.slice_dim(x, dim, x.shape[dim] - low, x.shape[dim]), ops.slice_dim(x, dim, 0, high)


def _extended(margins: Margins, x: Node, widths: Sequence[int]) -> Node:
    for dim, low, high in zip(reversed(range(x.rank)), widths[::2], widths[1::2], strict=False):
        before, after = margins(x, dim, max(low, 0), max(high, 0))
        x = ops.concatenate([before, x, after], dim)
    return x


def _cropped(x: Node, widths: Sequence[int]) -> Node:
    """Negative widths crop."""
    crops = [*(min(width, 0) for width in widths), *[0] * (2 * x.rank - len(widths))]
    return ops.pad(x, 0, crops[-2::-2], crops[::-2])


def _pad(margins: Margins, out: TensorType, x: Node, widths: Sequence[int]) -> Node:
    return _cropped(_extended(margins, x, widths), widths)


def _pad_backward(margins: Margins, out: TensorType, grad: Node, x: Node, widths: Sequence[int]) -> Node:
    return transposed(functools.partial(_pad, margins), out, grad, widths)


for _mode, _margins in {"reflection": _reflected, "replication": _replicated}.items():
    for _name in (f"{_mode}_pad{rank}d" for rank in (1, 2, 3)):
        lowers(getattr(aten, _name))(functools.partial(_pad, _margins))
        lowers(getattr(aten, f"{_name}_backward"))(functools.partial(_pad_backward, _margins))


@lowers(aten._pad_circular)
def pad_circular(out: TensorType, x: Node, widths: Sequence[int]) -> Node:
    """Unlike the other modes, this one takes its margins from what is left after cropping."""
    return _extended(_wrapped, _cropped(x, widths), widths)
