"""Convolutions, plain and transposed."""

from collections.abc import Sequence

from localneuron.frontends.torch.lowerings.registry import aten, lowers, opmath
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType

Ints = Sequence[int]


def per_dimension(values: Ints, count: int) -> list[int]:
    return list(values) * count if len(values) == 1 else list(values)


def _as_forward_kernel(weight: Node, groups: int) -> Node:
    """A transposed convolution's (in, out / groups, ...) kernel as a plain one's (out, in / groups, ...)."""
    inputs, outputs, *taps = weight.shape
    grouped = ops.move_dim(ops.reshape(weight, (groups, inputs // groups, outputs, *taps)), 2, 1)
    return ops.reverse(
        ops.reshape(grouped, (groups * outputs, inputs // groups, *taps)), range(2, weight.rank)
    )


@lowers(aten.convolution)
def convolution(
    out: TensorType,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Node:
    if x.dtype != weight.dtype:
        raise RuntimeError(f"Input type ({x.dtype}) and weight type ({weight.dtype}) should be the same")
    stride, padding, dilation, output_padding = (
        per_dimension(values, x.rank - 2) for values in (stride, padding, dilation, output_padding)
    )
    edges, spread = [(edge, edge) for edge in padding], None
    if transposed:
        reach = [
            (taps - 1) * step - edge
            for taps, step, edge in zip(weight.shape[2:], dilation, padding, strict=True)
        ]
        edges = [(edge, edge + extra) for edge, extra in zip(reach, output_padding, strict=True)]
        weight, spread, stride = _as_forward_kernel(weight, groups), stride, [1] * len(stride)
    y = ops.convolution(
        x,
        weight,
        stride,
        edges,
        input_dilation=spread,
        kernel_dilation=dilation,
        groups=groups,
        dtype=opmath(x.dtype),
    )
    return y if bias is None else y + ops.broadcast_in_dim(ops.convert(bias, y.dtype), y.shape, [1])
