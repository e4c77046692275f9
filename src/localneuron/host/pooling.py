"""Spell a small pooling as one vector loop over shifted slices, which XLA runs several times faster."""

import functools
import itertools
import math

from localneuron.graph import ops
from localneuron.graph.ir import Node

_MOST_TAPS = 27
_FEWEST_ELEMENTS, _FEWEST_CHANNELS = 2**16, 8


def is_small_pooling(node: Node) -> bool:
    if node.op != "reduce_window" or node.attrs.get("combiner") not in ("add", "maximum"):
        return False
    (x, start), window = node.operands, node.attrs["window_dimensions"]
    if (
        x.dtype != "f32"
        or x.size < _FEWEST_ELEMENTS
        or not node.size
        or set(node.attrs.get("base_dilations", ())) - {1}
    ):
        return False
    is_plain = ops.splat_value(start) == ops.identity_of(node.attrs["combiner"], "f32")
    return (
        is_plain and window[-1] == 1 and x.shape[-1] >= _FEWEST_CHANNELS and math.prod(window) <= _MOST_TAPS
    )


def combined_taps(node: Node) -> Node:
    attrs, x = node.attrs, node.operands[0]
    ones, combiner = (1,) * x.rank, attrs["combiner"]
    strides, dilations = attrs.get("window_strides", ones), attrs.get("window_dilations", ones)
    low, high = zip(*attrs.get("padding", [(0, 0)] * x.rank), strict=True)
    x = ops.pad(x, ops.identity_of(combiner, "f32"), low, high)

    def under(tap: tuple[int, ...]) -> Node:
        starts = [at * step for at, step in zip(tap, dilations, strict=True)]
        limits = [at + (n - 1) * step + 1 for at, n, step in zip(starts, node.shape, strides, strict=True)]
        return ops.slice_(x, starts, limits, strides)

    taps = itertools.product(*map(range, attrs["window_dimensions"]))
    return functools.reduce(functools.partial(ops.binary, combiner), map(under, taps))
