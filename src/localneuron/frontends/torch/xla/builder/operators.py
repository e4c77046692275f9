"""The operators of XLA's builder, by name. Each is a function that builds graph nodes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from localneuron.frontends.torch.dtypes import to_numpy
from localneuron.frontends.torch.lazy import live
from localneuron.frontends.torch.lazy.tensor import read, wrap
from localneuron.frontends.torch.xla.builder import shapes
from localneuron.frontends.torch.xla.builder.computations import (
    Computation,
    Handle,
    Value,
    arranged,
    flattened,
)
from localneuron.graph import ops, reader, rewrite
from localneuron.graph.attributes import DotDims, GatherDims, ScatterDims
from localneuron.graph.ir import Graph, Node
from localneuron.graph.types import TensorType, is_complex

Ints = Sequence[int]

UNARY = {
    **{name: name.lower() for name in "Abs Acos Asin Atan Ceil Cosh Erf Erfc Floor Log Not Rsqrt".split()},
    **{name: name.lower() for name in "Sinh Sqrt Tan Tanh".split()},
    "Clz": "count_leading_zeros",
    "Cos": "cosine",
    "ErfInv": "erf_inv",
    "Exp": "exponential",
    "Expm1": "exponential_minus_one",
    "Log1p": "log_plus_one",
    "Neg": "negate",
    "Sin": "sine",
}
BINARY = {
    **{name: name.lower() for name in "Add And Atan2 Or Xor".split()},
    "Div": "divide",
    "Max": "maximum",
    "Min": "minimum",
    "Mul": "multiply",
    "Pow": "power",
    "Rem": "remainder",
    "ShiftLeft": "shift_left",
    "Sub": "subtract",
}


def _aligned(*operands: Node) -> list[Node]:
    """Check the operands' ranks. XLA broadcasts only scalars and dimensions of size 1."""
    if len({x.rank for x in operands} - {0}) > 1:
        raise ValueError(f"the operands differ in rank: {[shapes.text_of(x.type) for x in operands]}")
    return list(operands)


def _elementwise(build: Callable[..., Node], *first: Any) -> Callable[..., Node]:
    return lambda *operands: build(*first, *_aligned(*operands))


def _part(name: str, x: Node) -> Node:
    """Build `Real`, `Imag` or `Conj`. The compiler refuses complex numbers, by these names."""
    if not is_complex(x.dtype):
        return ops.full_like(x, 0) if name == "imag" else x
    type = x.type if name == "conj" else x.type._replace(dtype=x.dtype[len("complex<") : -1])
    return ops.custom_call(f"aten::{name}", [x], [type])[0]


def _dot(x: Node, y: Node) -> Node:
    return ops.dot_general(x, y, DotDims((), (), (x.rank - 1,), (0,)))


def _reshape(x: Node, sizes: Ints, dimensions: Ints | None = None, inferred_dimension: Any = None) -> Node:
    if any(size < 0 for size in sizes):
        raise ValueError(f"sizes cannot be negative, and are {list(sizes)}")
    return ops.reshape(x if dimensions is None else _transpose(x, dimensions), sizes)


def _transpose(x: Node, permutation: Ints) -> Node:
    if sorted(permutation) != list(range(x.rank)):
        raise ValueError(f"{list(permutation)} is no permutation of {x.rank} dimensions")
    return ops.transpose(x, permutation)


def _slice(x: Node, start_indices: Ints, limit_indices: Ints, strides: Ints) -> Node:
    for start, limit, size in zip(start_indices, limit_indices, x.shape, strict=True):
        if not 0 <= start <= limit <= size:
            raise ValueError(f"{start}:{limit} is no slice of a dimension of size {size}")
    return ops.slice_(x, start_indices, limit_indices, strides)


def _slice_in_dim(x: Node, start_index: int, limit_index: int, dimno: int, stride: int = 1) -> Node:
    bounds = [(0, size, 1) for size in x.shape]
    bounds[dimno] = start_index, limit_index, stride
    return _slice(x, *zip(*bounds, strict=True))


def _values(handles: Sequence[Handle]) -> list[Node]:
    return [handle.value for handle in handles]


def _pad(x: Node, value: Node, config: Sequence[Ints]) -> Node:
    return ops.pad(x, value, *zip(*config, strict=True))


def _gather(
    x: Node, indices: Node, slice_sizes: Ints, indices_are_sorted: Any = None, **numbers: Any
) -> Node:
    dims = GatherDims(**as_tuples(numbers))
    batch = (size for d, size in enumerate(indices.shape) if d != dims.index_vector_dim)
    offsets = (size for d, size in enumerate(slice_sizes) if d not in dims.collapsed_slice_dims)
    rank = len(dims.offset_dims) + indices.rank - (dims.index_vector_dim < indices.rank)
    shape = tuple([next(offsets if d in dims.offset_dims else batch, 0) for d in range(rank)])
    attrs = {"dimension_numbers": dims, "slice_sizes": tuple(slice_sizes)}
    return Node("gather", (x, indices), TensorType(shape, x.dtype), attrs)


def as_tuples(numbers: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if isinstance(value, int) else tuple(value) for name, value in numbers.items()}


def _combining(op: str, operands: Sequence[Node], shape: Ints, attrs: Any, *regions: Computation) -> Node:
    type = TensorType(tuple(shape), operands[0].dtype)
    return reader.canonical(Node(op, operands, type, attrs, tuple(each.graph for each in regions)))[0]


def _scatter(
    *operands: Node,
    computation: Computation,
    indices_are_sorted: Any = None,
    unique_indices: Any = None,
    **numbers: Any,
) -> Node:
    attrs = {"scatter_dimension_numbers": ScatterDims(**as_tuples(numbers))}
    return _combining("scatter", operands, operands[0].shape, attrs, computation)


def _reduce(x: Node, start: Node, computation: Computation, dimensions: Ints) -> Node:
    shape = [size for d, size in enumerate(x.shape) if d not in dimensions]
    return _combining("reduce", (x, start), shape, {"dimensions": tuple(sorted(dimensions))}, computation)


def _padding(padding: Any, sizes: Ints, window: Ints, strides: Ints) -> tuple[tuple[int, int], ...]:
    if not isinstance(padding, str):
        return tuple((low, high) for low, high in padding)
    if padding not in ("same", "valid"):
        raise ValueError(f"Invalid padding: {padding}")
    each = zip(sizes, window, strides, strict=True)
    totals = [max((size - 1) // step * step + width - size, 0) for size, width, step in each]
    return tuple((total // 2, total - total // 2) if padding == "same" else (0, 0) for total in totals)


def _max_pool(x: Node, kernel_size: Ints, stride: Ints, padding: Any, **layout: Any) -> Node:
    edges = _padding(padding, x.shape, kernel_size, stride)
    return ops.reduce_window("maximum", x, kernel_size, stride, edges)


def _window(x: Node, window_dimensions: Ints, window_strides: Ints, padding: Any) -> dict[str, Any]:
    edges = _padding(padding, x.shape, window_dimensions, window_strides)
    sizes = {"window_dimensions": tuple(window_dimensions), "window_strides": tuple(window_strides)}
    return {**sizes, "padding": edges}


def _reduce_window(x: Node, start: Node, computation: Computation, **window: Any) -> Node:
    attrs = _window(x, **window)
    shape = ops.reduce_window("add", x, *attrs.values()).shape
    return _combining("reduce_window", (x, start), shape, attrs, computation)


def _select_and_scatter(
    *operands: Node, select_computation: Computation, scatter_computation: Computation, **window: Any
) -> Node:
    x, regions = operands[0], (select_computation, scatter_computation)
    return _combining("select_and_scatter", operands, x.shape, _window(x, **window), *regions)


def _convolution(
    x: Node,
    kernel: Node,
    window_strides: Ints,
    padding: Any,
    lhs_dilation: Ints | None = None,
    rhs_dilation: Ints | None = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision_config: Any = None,
    **layout: Any,
) -> Node:
    def order(tensor: str, first: str, second: str) -> Ints:
        """Return the permutation from the tensor's layout to PyTorch's."""
        if not layout:
            return range(x.rank)
        leading = (layout[f"{tensor}_{name}_dimension"] for name in (first, second))
        return *leading, *layout[f"{tensor}_spatial_dimensions"]

    x = _transpose(x, order("input", "batch", "feature"))
    kernel = _transpose(kernel, order("kernel", "output_feature", "input_feature"))
    edges = _padding(padding, x.shape[2:], kernel.shape[2:], window_strides)
    dilations = {"input_dilation": lhs_dilation, "kernel_dilation": rhs_dilation}
    options: Any = {**dilations, "groups": feature_group_count}
    groups = zip(_split(x, batch_group_count), _split(kernel, batch_group_count), strict=True)
    result = ops.concatenate([ops.convolution(*pair, window_strides, edges, **options) for pair in groups], 1)
    return _transpose(result, ops.inverse_permutation(order("output", "batch", "feature")))


def _split(x: Node, count: int) -> list[Node]:
    rows, rest = divmod(x.shape[0], count)
    if rest:
        raise ValueError(f"{x.shape[0]} does not divide into {count} batch groups")
    return [ops.slice_dim(x, 0, part * rows, (part + 1) * rows) for part in range(count)]


def _triangular_solve(
    a: Node,
    b: Node,
    left_side: bool = True,
    lower: bool = False,
    unit_diagonal: bool = False,
    transpose_a: bool = False,
) -> Node:
    options = {"upper": bool(lower) == bool(transpose_a), "left": left_side, "unitriangular": unit_diagonal}
    with live.untracked():  # PyTorch's operator has a lowering, and StableHLO's has none.
        return read(torch.linalg.solve_triangular(wrap(a).mT if transpose_a else wrap(a), wrap(b), **options))


def _results(op: str, operands: Sequence[Node], like: Value, attrs: Any, *regions: Graph) -> Value:
    types = tuple(x.type for x in flattened(like))
    return arranged(
        Node(op, operands, types[0] if len(types) == 1 else types, attrs, regions).results(), like
    )


def _conditional(
    test: Node, if_true: Value, if_false: Value, true_computation: Computation, false_computation: Computation
) -> Value:
    return branching("if", test, (if_true, if_false), (true_computation, false_computation))


def branching(op: str, which: Node, operands: Sequence[Value], branches: Sequence[Any]) -> Value:
    """Build an `if` or a `case`, where each branch is a computation of its own operand."""
    captured = list(flattened(operands))

    def graph(side: int, computation: Computation) -> Graph:
        inputs = [ops.parameter(x.type) for x in captured]
        return Graph(inputs, flattened(computation.on(arranged(inputs, operands)[side])))

    graphs = [graph(*numbered) for numbered in enumerate(branches)]
    return _results(op, [which, *captured], branches[0].result, {"captures": len(captured)}, *graphs)


def _while(state: Value, condition_computation: Computation, body_computation: Computation) -> Value:
    # Copies, since a region's parameters belong to one loop.
    graphs = (each.graph for each in (condition_computation, body_computation))
    return _results("while", list(flattened(state)), state, {}, *map(_copied, graphs))


def _copied(graph: Graph) -> Graph:
    inputs = [ops.parameter(x.type) for x in graph.inputs]
    return Graph(inputs, rewrite.apply(graph, inputs))


def _sort(*operands: Node, comparator: Computation, dimension: int = -1, is_stable: bool = False) -> Value:
    attrs = {"dimension": dimension % operands[0].rank, "is_stable": bool(is_stable)}
    return _results("sort", operands, operands if len(operands) > 1 else operands[0], attrs, comparator.graph)


def _map(*operands: Node, computation: Computation, dimensions: Ints, static_operands: Any = ()) -> Node:
    if static_operands:
        raise ValueError("static_operands is not supported in Map")
    type = TensorType(operands[0].shape, computation.graph.outputs[0].dtype)
    return Node("map", operands, type, {"dimensions": tuple(dimensions)}, (computation.graph,))


def _iota(shape: Any, iota_dimension: int) -> Node:
    type = shapes.tensor_type(shape)
    return ops.iota(type.shape, iota_dimension, type.dtype)


def _set_dimension_size(x: Node, size: Node, dimension: int) -> Node:
    if ops.splat_value(size) != x.shape[dimension]:
        cause = "every graph has fixed shapes"
        raise shapes.DYNAMIC_SHAPES.error("The compiler does not support set_dimension_size", cause=cause)
    return x


OPERATORS: dict[str, Callable[..., Value]] = {
    **{name: partial(ops.unary, op) for name, op in UNARY.items()},
    **{name: _elementwise(ops.binary, op) for name, op in BINARY.items()},
    **{name: _elementwise(ops.compare, name.upper()) for name in "Eq Ge Gt Le Lt Ne".split()},
    **{name: partial(_part, name.lower()) for name in ("Conj", "Imag", "Real")},
    **{f"Conv{form}": _convolution for form in ("", "General", "GeneralDilated")},
    **{f"ConvWithGeneral{form}": _convolution for form in ("Dimensions", "Padding")},
    **{f"SelectAndScatter{form}": _select_and_scatter for form in ("", "WithGeneralPadding")},
    "BitcastConvert": lambda x, to_type: ops.bitcast(x, shapes.ELEMENT_TYPES[to_type]),
    "Broadcast": lambda x, sizes: ops.broadcast_to(x, (*sizes, *x.shape)),
    "BroadcastInDim": lambda x, sizes, dimensions: ops.broadcast_in_dim(x, sizes, dimensions),
    "Call": lambda *values, computation: computation.on(values),
    "Clamp": _elementwise(ops.clamp),
    "ConcatInDim": lambda *parts, dimension: ops.concatenate(parts, dimension),
    "Conditional": _conditional,
    "Constant": lambda value: ops.literal(to_numpy(value.cpu())),
    "Convert": lambda x, to_type: ops.convert(x, shapes.ELEMENT_TYPES[to_type]),
    "Dot": _dot,
    "DynamicReshape": _reshape,
    "DynamicSlice": lambda x, start_indices, slice_sizes: ops.dynamic_slice(
        x, _values(start_indices), slice_sizes
    ),
    "DynamicUpdateSlice": lambda x, part, start_indices: ops.update_slice(x, part, _values(start_indices)),
    "Gather": _gather,
    "GetDimensionSize": lambda x, dimension: ops.full((), x.shape[dimension], "i32"),
    "GetTupleElement": lambda items, index: items[index],
    "Iota": _iota,
    "Map": _map,
    "MaxPool": _max_pool,
    "Pad": _pad,
    "Reduce": _reduce,
    "ReduceAll": lambda x, start, computation: _reduce(x, start, computation, range(x.rank)),
    "ReduceWindow": _reduce_window,
    "Reshape": _reshape,
    "Rev": lambda x, dimensions: ops.reverse(x, dimensions),
    "Scatter": _scatter,
    "Select": lambda test, *branches: ops.select(test, *_aligned(*branches)),
    "SetDimensionSize": _set_dimension_size,
    "Slice": _slice,
    "SliceInDim": _slice_in_dim,
    "Sort": _sort,
    "Square": lambda x: x * x,
    "Transpose": _transpose,
    "TriangularSolve": _triangular_solve,
    "Tuple": lambda *items: items,
    "While": _while,
}
