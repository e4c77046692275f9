"""Elementwise operators, reductions and products."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from localneuron.frontends.mxnet.lowerings.registry import (
    LOWERINGS,
    Attributes,
    lowers,
    require,
    require_floats,
)
from localneuron.graph import ops
from localneuron.graph.attributes import DotDims
from localneuron.graph.ir import Node
from localneuron.graph.types import is_float, itemsize

Unary = Callable[[Node], Node]
Binary = Callable[[Node, Node], Node]


def sigmoid(x: Node) -> Node:
    return ops.unary("logistic", x)


def softplus(x: Node) -> Node:
    return ops.maximum(x, 0) + ops.unary("log_plus_one", ops.exp(-ops.absolute(x)))


def _modulo(x: Node, y: Node) -> Node:
    """The remainder with the sign of the divisor, or 0 where the divisor is 0."""
    rest = ops.binary("remainder", x, y)
    rest = ops.select(ops.ne(rest, 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)
    return ops.select(ops.eq(y, 0), 0, rest)


def _compared(direction: str, x: Node, y: Node) -> Node:
    return ops.convert(ops.compare(direction, x, y), x.dtype)


_ON_FLOATS: dict[str, Unary] = {
    **{name: partial(ops.unary, name) for name in "ceil erf floor log rsqrt sqrt tan tanh".split()},
    "arctan": lambda x: ops.binary("atan2", x, 1),
    "cos": partial(ops.unary, "cosine"),
    "exp": ops.exp,
    "expm1": partial(ops.unary, "exponential_minus_one"),
    "log1p": partial(ops.unary, "log_plus_one"),
    "reciprocal": lambda x: 1 / x,
    "round": partial(ops.unary, "round_nearest_afz"),
    "sigmoid": sigmoid,
    "sign": partial(ops.unary, "sign"),
    "sin": partial(ops.unary, "sine"),
    "softrelu": softplus,
    "softsign": lambda x: x / (1 + ops.absolute(x)),
    "_contrib_div_sqrt_dim": lambda x: x / math.sqrt(x.shape[-1]),
}
UNARY: dict[str, Unary] = {
    **_ON_FLOATS,
    **dict.fromkeys(["_copy", "BlockGrad", "MakeLoss", "make_loss", "stop_gradient"], lambda x: x),
    "abs": ops.absolute,
    "negative": operator.neg,
    "ones_like": lambda x: ops.full_like(x, 1),
    "relu": lambda x: ops.maximum(x, 0),
    "square": lambda x: x * x,
    "zeros_like": lambda x: ops.full_like(x, 0),
}
_COMPARISONS = "equal EQ not_equal NE greater GT greater_equal GE lesser LT lesser_equal LE".split()
_BINARY: dict[str, Binary] = {
    **{
        name: partial(_compared, how) for name, how in zip(_COMPARISONS[::2], _COMPARISONS[1::2], strict=True)
    },
    **dict.fromkeys(["add", "plus"], operator.add),
    **dict.fromkeys(["sub", "minus"], operator.sub),
    **dict.fromkeys(["pow", "power"], partial(ops.binary, "power")),
    "div": operator.truediv,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "mod": _modulo,
    "mul": operator.mul,
}


def _unary(name: str, attrs: Attributes, x: Node) -> Node:
    require(x.dtype != "i1", "it takes numbers")
    if name in _ON_FLOATS:
        require_floats(x)
    return UNARY[name](x)


def _broadcast(function: Binary, attrs: Attributes, x: Node, y: Node) -> Node:
    require(x.dtype != "i1", "it takes numbers")
    return function(x, y)


def _elementwise(function: Binary, attrs: Attributes, x: Node, y: Node) -> Node:
    require(x.shape == y.shape, "its operands must have one shape")
    return _broadcast(function, attrs, x, y)


def _with_scalar(function: Binary, is_reversed: bool, attrs: Attributes, x: Node) -> Node:
    scalar = ops.full_like(x, attrs.number("scalar"))
    return _broadcast(function, attrs, *((scalar, x) if is_reversed else (x, scalar)))


LOWERINGS.update({name: partial(_unary, name) for name in UNARY})
for _name, _function in _BINARY.items():
    lowers(f"broadcast_{_name}")(partial(_broadcast, _function))
    lowers(f"elemwise_{_name} _{_name}")(partial(_elementwise, _function))
    lowers(f"_{_name}_scalar __{_name}_scalar__")(partial(_with_scalar, _function, False))
    lowers(f"_r{_name}_scalar __r{_name}_scalar__")(partial(_with_scalar, _function, True))


@lowers("add_n")
def _add_n(attrs: Attributes, first: Node, *others: Node) -> Node:
    return reduce(partial(_elementwise, operator.add, attrs), others, first)


@lowers("clip")
def _clip(attrs: Attributes, x: Node) -> Node:
    return ops.clamp(x, attrs.number("a_min"), attrs.number("a_max"))


@lowers("hard_sigmoid")
def _hard_sigmoid(attrs: Attributes, x: Node) -> Node:
    return ops.clamp(x * attrs.number("alpha", 0.2) + attrs.number("beta", 0.5), 0, 1)


@lowers("Cast amp_cast")
def _cast(attrs: Attributes, x: Node) -> Node:
    return ops.convert(x, attrs.dtype())


@lowers("amp_multicast")
def _multicast(attrs: Attributes, *operands: Node) -> list[Node]:
    choose = min if attrs.flag("cast_narrow") else max
    dtype = choose((x.dtype for x in operands if is_float(x.dtype)), key=itemsize, default="")
    return [ops.convert(x, dtype) if is_float(x.dtype) else x for x in operands]


@lowers("where")
def _where(attrs: Attributes, condition: Node, x: Node, y: Node) -> Node:
    require(x.shape == y.shape and condition.shape in (x.shape, x.shape[:1]), "its operands' shapes differ")
    return ops.select(ops.broadcast_in_dim(ops.ne(condition, 0), x.shape, range(condition.rank)), x, y)


def mean(x: Node, dims: list[int]) -> Node:
    return ops.reduce("add", x, dims, keepdim=True) / math.prod(x.shape[d] for d in dims)


def _without(x: Node, dims: list[int], attrs: Attributes) -> Node:
    """Drop the reduced dimensions. MXNet has no scalars, so at least one dimension stays."""
    kept = [size for d, size in enumerate(x.shape) if d not in dims]
    return x if attrs.flag("keepdims") else ops.reshape(x, kept or [1])


def _reduction(combiner: str, attrs: Attributes, x: Node) -> Node:
    named = attrs.axes("axis", x.rank)
    dims = [d for d in range(x.rank) if not named or (d in named) != attrs.flag("exclude")]
    return _without(mean(x, dims) if combiner == "mean" else ops.reduce(combiner, x, dims, True), dims, attrs)


_COMBINERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum", "mean": "mean"}
LOWERINGS.update({name: partial(_reduction, combiner) for name, combiner in _COMBINERS.items()})


def _position(combiner: str, attrs: Attributes, x: Node) -> Node:
    x = x if "axis" in attrs else ops.reshape(x, [1] * (x.rank - 1) + [-1])
    dims = [dim := attrs.axis("axis", x.rank, -1)]
    is_best = ops.eq(x, ops.reduce(combiner, x, dims, keepdim=True))
    first = ops.reduce("minimum", ops.select(is_best, ops.iota(x.shape, dim), x.shape[dim]), dims, True)
    return _without(ops.convert(first, x.dtype), dims if "axis" in attrs else list(range(x.rank)), attrs)


LOWERINGS.update(argmax=partial(_position, "maximum"), argmin=partial(_position, "minimum"))


def contract(x: Node, y: Node, left: int, right: int, batch: int = 0) -> Node:
    """Sum the products along one dimension of each. The first `batch` dimensions are shared."""
    require_floats(x, y)
    require(
        x.shape[left] == y.shape[right] and x.shape[:batch] == y.shape[:batch],
        f"it cannot multiply {list(x.shape)} by {list(y.shape)}",
    )
    shared = tuple(range(batch))
    return ops.dot_general(x, y, DotDims(shared, shared, (left,), (right,)))


@lowers("batch_dot")
def _batch_dot(attrs: Attributes, x: Node, y: Node) -> Node:
    require(x.rank == y.rank >= 3, "it takes two stacks of matrices")
    batch = x.rank - 2
    return contract(x, y, batch + 1 - attrs.flag("transpose_a"), batch + attrs.flag("transpose_b"), batch)


@lowers("dot")
def _dot(attrs: Attributes, x: Node, y: Node) -> Node:
    left = 0 if attrs.flag("transpose_a") else x.rank - 1
    right = y.rank - 1 if attrs.flag("transpose_b") else 0
    product = contract(x, y, left, right)
    return ops.reshape(product, product.shape or [1])
