"""Random numbers, from a hash of a seed and each element's position.

They have PyTorch's distributions and follow `torch.manual_seed`, but are not the numbers that the CPU draws.
"""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import torch
from torch import Tensor

from localneuron.compiler.passes.demote import warn_of_truncation
from localneuron.frontends.torch.lazy import seeds, sources
from localneuron.frontends.torch.lowerings.reductions import scan
from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, upcast
from localneuron.frontends.torch.lowerings.searching import insertion_points
from localneuron.graph import ops
from localneuron.graph.ir import Node, Operand
from localneuron.graph.ops import mix
from localneuron.graph.types import NUMPY_TYPES, TensorType, finite_range, is_float

_FRACTION_BITS = 24  # As many as fp32 holds.


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _bits(shape: Sequence[int]) -> Node:
    # With one seed, two draws could be the same sequence at an offset.
    counters = ops.iota((math.prod(shape),), 0, "ui32")
    return ops.reshape(mix(mix(counters + seeds.draw()) ^ seeds.draw()), shape)


def _fractions(shape: Sequence[int]) -> Node:
    """Uniform in [0, 1)."""
    whole = ops.binary("shift_right_logical", _bits(shape), 32 - _FRACTION_BITS)
    return ops.convert(whole, "f32") * 2.0**-_FRACTION_BITS


def _exponentials(shape: Sequence[int]) -> Node:
    """Of rate one, and never zero: samplers divide by them."""
    return -ops.unary("log_plus_one", -ops.maximum(_fractions(shape), 2.0 ** -(_FRACTION_BITS + 1)))


def _normals(shape: Sequence[int]) -> Node:
    """By the Box-Muller transform."""
    return ops.sqrt(_exponentials(shape) * 2) * ops.unary("cosine", _fractions(shape) * math.tau)


@lowers(aten.uniform.default)
def uniform(out: TensorType, x: Node | None, low: float = 0, high: float = 1, **_: Any) -> Node:
    _require(low <= high, f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    values = ops.convert(_fractions(out.shape) * (high - low) + low, out.dtype)
    return ops.select(values >= high, low, values)  # Rounding may reach the open end.


@lowers(aten.rand, aten.rand_like)
def rand(out: TensorType, *_: Any, **__: Any) -> Node:
    return uniform(out, None)


@lowers(aten.randn, aten.randn_like)
def randn(out: TensorType, *_: Any, **__: Any) -> Node:
    return _normals(out.shape)


@lowers(aten.normal)
def normal(out: TensorType, mean: Operand, std: Operand = 1, *_: Any, **__: Any) -> Node:
    _require(isinstance(std, Node) or std >= 0, f"normal expects std >= 0.0, but found std {std}")
    mean, std = (ops.convert(x, "f32") if isinstance(x, Node) else x for x in (mean, std))
    return _normals(out.shape) * std + mean


@decomposes(aten.normal_.default)
def normal_(x: Tensor, mean: float = 0, std: float = 1, **_: Any) -> Tensor:
    return x.copy_(torch.normal(mean, std, x.shape, dtype=x.dtype, device=x.device))


@lowers(aten.log_normal.default)
def log_normal(out: TensorType, x: Node, mean: float = 1, std: float = 2, **_: Any) -> Node:
    return ops.exp(normal(out, mean, std))


@lowers(aten.exponential.default)
def exponential(out: TensorType, x: Node, rate: float = 1, **_: Any) -> Node:
    return _exponentials(out.shape) / rate


@lowers(aten.cauchy.default)
def cauchy(out: TensorType, x: Node, median: float = 0, sigma: float = 1, **_: Any) -> Node:
    return ops.unary("tan", (_fractions(out.shape) - 0.5) * math.pi) * sigma + median


@lowers(aten.geometric.default)
def geometric(out: TensorType, x: Node, p: float, **_: Any) -> Node:
    return ops.unary("ceil", _exponentials(out.shape) / -math.log1p(-p))


@lowers(aten.bernoulli)
def bernoulli(out: TensorType, x: Node, p: Operand | None = None, **_: Any) -> Node:
    p = x if p is None else p
    if isinstance(p, Node):
        return _fractions(out.shape) < ops.convert(p, "f32")
    _require(0 <= p <= 1, f"bernoulli_ expects p to be in [0, 1], but got p={p}")
    return _fractions(out.shape) < p


@decomposes(aten.bernoulli_.float)
def bernoulli_(x: Tensor, p: float = 0.5, **_: Any) -> Tensor:
    return x.copy_(aten.bernoulli.p(x, p))


def _largest_whole(dtype: str) -> int:
    """Up to which the type holds every integer on the device."""
    if is_float(dtype):
        return 2 ** min(ml_dtypes.finfo(NUMPY_TYPES[dtype]).nmant + 1, _FRACTION_BITS)
    return int(min(finite_range(dtype)[1], finite_range("i32")[1]))


def _integers(out: TensorType, low: int = 0, high: int | None = None) -> Node:
    high = _largest_whole(out.dtype) + 1 if high is None else high
    _require(low < high, f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")
    if low < -(2**31) or high > 2**31:
        warn_of_truncation("The range of these random integers", sources.source_of(""))
    bits = _bits(out.shape)
    offsets = ops.binary("remainder", bits, high - low) if high - low < 2**32 else bits
    return ops.convert(offsets + low % 2**32, "i32")


def _between(out: TensorType, bounds: Sequence[Any]) -> Node:
    """`bounds` is empty, an upper bound, or both bounds."""
    if any(isinstance(bound, Node) for bound in bounds):
        return ops.binary("remainder", _bits(out.shape), ops.convert(bounds[0], "ui32"))
    return _integers(out, 0, *bounds) if len(bounds) < 2 else _integers(out, *bounds)


lowers(aten.randint)(lambda out, *args, **_: _between(out, args[:-1]))
lowers(aten.random, aten.randint_like)(lambda out, x, *bounds, **_: _between(out, bounds))


@lowers(aten.randperm)
def randperm(out: TensorType, n: int, **_: Any) -> Node:
    return ops.top_k(ops.convert(_bits((n,)), "i32"), n)[1]


@lowers(aten.multinomial.default)
def multinomial(out: TensorType, weights: Node, count: int, replacement: bool = False, **_: Any) -> Node:
    weights, last = ops.convert(upcast(weights), "f32"), weights.rank - 1
    length = weights.shape[last]
    if not replacement:
        _require(count <= length, "cannot sample n_sample > prob_dist.size(-1) samples without replacement")
        return ops.top_k(weights / _exponentials(weights.shape), count)[1]
    # Rounding must not leave a step where the weight is zero.
    totals = scan("maximum", ops.select(weights > 0, scan("add", weights, last), 0), last)
    targets = (1 - _fractions(out.shape)) * ops.slice_dim(totals, last, length - 1, length)
    return insertion_points(totals, targets, right=False)
