"""Convolutions, plain and transposed, and `unfold` and `fold` (`im2col` and `col2im`)."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, opmath, upcast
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


def _check_operands(x: Node, weight: Node, bias: Node | None, transposed: bool, groups: int) -> None:
    """What PyTorch's meta kernel lets through, and its real ones do not."""
    given = (
        f"Given {'transposed=1' if transposed else f'groups={groups}'}, weight of size {list(weight.shape)}"
    )
    whole, per_group = weight.shape[0], weight.shape[1] * groups
    inputs, outputs = (whole, per_group) if transposed else (per_group, whole)
    if whole % groups:
        raise RuntimeError(f"{given}, expected weight to be divisible by {groups} at dimension 0")
    if x.shape[1] != inputs:
        raise RuntimeError(
            f"{given}, expected input{list(x.shape)} to have {inputs} channels, but got {x.shape[1]} "
            "channels instead"
        )
    if bias is not None and bias.shape != (outputs,):
        raise RuntimeError(
            f"{given}, expected bias to be 1-dimensional with {outputs} elements, but got bias of size "
            f"{list(bias.shape)} instead"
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
    stride, padding, dilation, output_padding = (
        per_dimension(values, x.rank - 2) for values in (stride, padding, dilation, output_padding)
    )
    _check_operands(x, weight, bias, transposed, groups)
    if any(extra >= max(pair) for extra, *pair in zip(output_padding, stride, dilation, strict=True)):
        raise RuntimeError("output padding must be smaller than either stride or dilation")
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


@decomposes(aten._convolution.default)
def _convolution(*args: Any) -> Tensor:
    """As TorchScript's tracer spells it. The last four arguments choose among cuDNN's algorithms."""
    return aten.convolution(*args[:-4])


def _span(size: int, taps: int, dilation: int, stride: int) -> int:
    """From the first position that one tap meets to just past its last, in a padded dimension."""
    return (size - (taps - 1) * dilation - 1) // stride * stride + 1


@lowers(aten.im2col)
def im2col(out: TensorType, x: Node, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Node:
    x = ops.pad(ops.reshape(x, (-1, *x.shape[-2:])), 0, (0, *padding), (0, *padding))
    for d in range(2):
        # Each pass puts its taps after those of the one before, and ahead of both image dimensions.
        dim = x.rank - 2 + d
        span = _span(x.shape[dim], kernel_size[d], dilation[d], stride[d])
        starts = range(0, kernel_size[d] * dilation[d], dilation[d])
        x = ops.stack([ops.slice_dim(x, dim, start, start + span, stride[d]) for start in starts], 1 + d)
    return ops.reshape(x, out.shape)


def _spread(x: Node, dim: int, start: int, stride: int, size: int) -> Node:
    """The inverse of a strided slice, with zeros between."""
    after = size - start - (x.shape[dim] - 1) * stride - 1
    return ops.pad(x, 0, *([n * (d == dim) for d in range(x.rank)] for n in (start, after, stride - 1)))


@lowers(aten.col2im)
def col2im(
    out: TensorType, x: Node, sizes: Ints, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Node:
    padded = [size + 2 * edge for size, edge in zip(sizes, padding, strict=True)]
    counts = [_span(padded[d], kernel_size[d], dilation[d], stride[d]) - 1 for d in range(2)]
    counts = [count // step + 1 for count, step in zip(counts, stride, strict=True)]
    x = ops.reshape(upcast(x), (math.prod(out.shape[:-2]), *kernel_size, *counts))
    for d in range(2):
        taps = (ops.slice_dim(x, 1 + d, tap, tap + 1) for tap in range(kernel_size[d]))
        placed = (_spread(part, 3 + d, i * dilation[d], stride[d], padded[d]) for i, part in enumerate(taps))
        x = functools.reduce(operator.add, placed)
    margins = (0, 0, 0, -padding[0], -padding[1])
    return ops.reshape(ops.pad(x, 0, margins, margins), out.shape)
