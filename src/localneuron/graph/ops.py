"""Build nodes, with their types inferred.

Elementwise operators broadcast as NumPy does and take Python scalars, but never promote: both sides must
have one element type. Dimensions are never negative. Operators that would change nothing return their
operand.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from localneuron.graph.attributes import ConvDims, DotDims, GatherDims, ScatterDims
from localneuron.graph.ir import (
    ON_BOOLEANS,
    Graph,
    Ints,
    Node,
    Operand,
    Scalar,
    aligned_operands,
    binary,
    broadcast_to,
    compare,
    full,
    reachable,
    reshape,
    unary,
)
from localneuron.graph.ir import broadcast_in_dim as broadcast_in_dim
from localneuron.graph.ir import broadcast_shapes as broadcast_shapes
from localneuron.graph.ir import literal as literal
from localneuron.graph.types import TensorType, finite_range, is_complex, is_float, is_integer, itemsize

Padding = Sequence[tuple[int, int]]

TRANSCENDENTAL = frozenset(
    "atan2 cbrt cosine erf exponential exponential_minus_one log log_plus_one logistic power rsqrt sine "
    "sqrt tan tanh".split()
)
ELEMENTWISE = TRANSCENDENTAL | frozenset(
    "complex imag real "
    "abs add and ceil clamp compare convert count_leading_zeros divide floor is_finite maximum minimum "
    "multiply negate not or popcnt reduce_precision remainder round_nearest_afz round_nearest_even "
    "select shift_left shift_right_arithmetic shift_right_logical sign subtract xor".split()
)
MATRIX = frozenset({"convolution", "dot_general"})
COLLECTIVES = frozenset(
    "all_gather all_reduce all_to_all collective_broadcast collective_permute reduce_scatter".split()
)
KERNEL, CUSTOM_OPERATOR = "AwsNeuronCustomNativeKernel", "AwsNeuronCustomOp"  # Targets of custom calls.
COMPLEX_VIEWS = frozenset({"aten::conj", "aten::view_as_complex"})  # Likewise, of PyTorch's views.
# Operators that only move, repeat or pick elements.
MOVEMENT = frozenset(
    "broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather optimization_barrier pad "
    "reshape reverse slice transpose".split()
)


# Sources of values


def parameter(type: TensorType) -> Node:
    return Node("parameter", (), type)


def full_like(x: Node, value: Scalar) -> Node:
    return full(x.shape, value, x.dtype)


def iota(shape: Ints, dim: int, dtype: str = "i32") -> Node:
    return Node("iota", (), TensorType(tuple(shape), dtype), {"iota_dimension": dim})


def splat_value(x: Node) -> Scalar | None:
    """The one value that fills `x`, if it is such a constant."""
    while x.op in ("broadcast_in_dim", "reshape", "transpose", "slice"):
        x = x.operands[0]
    return x.attrs["value"].array.item() if x.op == "constant" and x.size == 1 else None


def optimization_barrier(x: Node) -> Node:
    """Return `x`, but keep what is computed from the result from being merged with other nodes."""
    return Node("optimization_barrier", (x,), x.type)


# Elementwise


def eq(x: Operand, y: Operand) -> Node:
    return compare("EQ", x, y)


def ne(x: Operand, y: Operand) -> Node:
    return compare("NE", x, y)


def maximum(x: Operand, y: Operand) -> Node:
    return binary("maximum", x, y)


def minimum(x: Operand, y: Operand) -> Node:
    return binary("minimum", x, y)


def clamp(x: Node, low: Operand, high: Operand) -> Node:
    return minimum(maximum(x, low), high)


def absolute(x: Node) -> Node:
    if is_complex(x.dtype):
        return real_valued("abs", x)
    return x if x.dtype == "i1" or x.dtype.startswith("u") else unary("abs", x)


def real_valued(op: str, x: Node) -> Node:
    """The `real`, `imag` or `abs` of complex numbers."""
    return Node(op, (x,), x.type._replace(dtype=x.dtype.removeprefix("complex<")[:-1]))


def complex_of(real: Node, imaginary: Node) -> Node:
    parts = aligned_operands(real, imaginary)
    return Node("complex", parts, parts[0].type._replace(dtype=f"complex<{real.dtype}>"))


def exp(x: Node) -> Node:
    return unary("exponential", x)


def log(x: Node) -> Node:
    return unary("log", x)


def sqrt(x: Node) -> Node:
    return unary("sqrt", x)


def rsqrt(x: Node) -> Node:
    return unary("rsqrt", x)


def floor(x: Node) -> Node:
    return unary("floor", x)


def select(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    """Choose elementwise between two branches, of which at least one must be a node."""
    branches = aligned_operands(if_true, if_false, shape=condition.shape)
    return Node("select", (broadcast_to(condition, branches[0].shape), *branches), branches[0].type)


def convert(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else Node("convert", (x,), TensorType(x.shape, dtype))


def bitcast(x: Node, dtype: str) -> Node:
    """Reinterpret bits. A narrower type adds a last dimension, and a wider one consumes it."""
    if x.dtype == dtype:
        return x
    old, new = itemsize(x.dtype), itemsize(dtype)
    shape = x.shape if old == new else (*x.shape, old // new) if old > new else x.shape[:-1]
    return Node("bitcast_convert", (x,), TensorType(shape, dtype))


def reduce_precision(x: Node, exponent_bits: int, mantissa_bits: int) -> Node:
    attrs = {"exponent_bits": exponent_bits, "mantissa_bits": mantissa_bits}
    return Node("reduce_precision", (x,), x.type, attrs)


# Moving elements


def unsqueeze(x: Node, dim: int) -> Node:
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def transpose(x: Node, permutation: Ints) -> Node:
    permutation = tuple(permutation)
    if x.op == "transpose":
        permutation = tuple(x.attrs["permutation"][d] for d in permutation)
        x = x.operands[0]
    shape = tuple(x.shape[d] for d in permutation)
    moved = [d for d in permutation if x.shape[d] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return Node("transpose", (x,), TensorType(shape, x.dtype), {"permutation": permutation})


def move_dim(x: Node, source: int, destination: int) -> Node:
    order = [d for d in range(x.rank) if d != source]
    order.insert(destination, source)
    return transpose(x, order)


def inverse_permutation(permutation: Ints) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def slice_(x: Node, starts: Ints, limits: Ints, strides: Ints | None = None) -> Node:
    strides = tuple(strides or (1,) * x.rank)
    shape = tuple(len(range(*bounds)) for bounds in zip(starts, limits, strides, strict=True))
    if shape == x.shape:
        return x
    attrs = {"start_indices": tuple(starts), "limit_indices": tuple(limits), "strides": strides}
    return Node("slice", (x,), TensorType(shape, x.dtype), attrs)


def slice_dim(x: Node, dim: int, start: int, limit: int, stride: int = 1) -> Node:
    starts, limits, strides = [0] * x.rank, list(x.shape), [1] * x.rank
    starts[dim], limits[dim], strides[dim] = start, limit, stride
    return slice_(x, starts, limits, strides)


def _index_nodes(starts: Sequence[Node | int]) -> list[Node]:
    return [convert(s, "i32") if isinstance(s, Node) else full((), s, "i32") for s in starts]


def dynamic_slice(x: Node, starts: Sequence[Node | int], sizes: Ints) -> Node:
    type = TensorType(tuple(sizes), x.dtype)
    return Node("dynamic_slice", (x, *_index_nodes(starts)), type, {"slice_sizes": type.shape})


def update_slice(x: Node, update: Node, starts: Sequence[Node | int]) -> Node:
    if update.shape == x.shape:
        return update
    return Node("dynamic_update_slice", (x, update, *_index_nodes(starts)), x.type)


def concatenate(parts: Sequence[Node], dim: int) -> Node:
    parts = [part for part in parts if part.shape[dim]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    first = parts[0]
    shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
    return Node("concatenate", parts, TensorType(shape, first.dtype), {"dimension": dim})


def stack(parts: Sequence[Node], dim: int) -> Node:
    return concatenate([unsqueeze(part, dim) for part in parts], dim)


def pad(x: Node, value: Operand, low: Ints, high: Ints, interior: Ints | None = None) -> Node:
    """Pad `x` with `value`. Negative edge padding crops."""
    interior = tuple(interior or (0,) * x.rank)
    if not any((*low, *high, *interior)):
        return x
    shape = tuple(
        before + size + after + max(size - 1, 0) * between
        for size, before, after, between in zip(x.shape, low, high, interior, strict=True)
    )
    fill = value if isinstance(value, Node) else full((), value, x.dtype)
    attrs = {"edge_padding_low": tuple(low), "edge_padding_high": tuple(high), "interior_padding": interior}
    return Node("pad", (x, fill), TensorType(shape, x.dtype), attrs)


def reverse(x: Node, dims: Ints) -> Node:
    dims = tuple(d for d in dims if x.shape[d] > 1)
    return Node("reverse", (x,), x.type, {"dimensions": dims}) if dims else x


def _index_vectors(indices: Sequence[Node]) -> Node:
    if len({index.dtype for index in indices}) > 1 or itemsize(indices[0].dtype) < 4:
        indices = [convert(index, "i64") for index in indices]
    aligned = aligned_operands(*indices)
    return stack(aligned, aligned[0].rank)


def gather(x: Node, dims: Ints, indices: Sequence[Node], at: int = 0) -> Node:
    """Index `dims` of `x`, in ascending order, by tensors that broadcast together.

    The result has the other dimensions of `x`, with the indices' shape inserted at position `at`.
    An index out of range, a negative one included, fails the execution.
    """
    vectors = _index_vectors(indices)
    batch = vectors.shape[:-1]
    kept = [size for d, size in enumerate(x.shape) if d not in dims]
    shape = (*kept[:at], *batch, *kept[at:])
    if not x.size or not math.prod(shape):
        return full(shape, 0, x.dtype)
    numbers = GatherDims(
        offset_dims=(*range(at), *range(at + len(batch), len(shape))),
        collapsed_slice_dims=tuple(dims),
        start_index_map=tuple(dims),
        index_vector_dim=len(batch),
    )
    sizes = tuple(1 if d in dims else size for d, size in enumerate(x.shape))
    attrs = {"dimension_numbers": numbers, "slice_sizes": sizes}
    return Node("gather", (x, vectors), TensorType(shape, x.dtype), attrs)


def take(x: Node, dim: int, index: Node) -> Node:
    """NumPy's `take` along `dim`."""
    return gather(x, (dim,), (index,), at=dim)


def scatter(
    x: Node, dims: Ints, indices: Sequence[Node], updates: Node, combiner: str = "replace", at: int = 0
) -> Node:
    """The inverse of `gather`: `updates` broadcasts to the shape that `gather` would give."""
    vectors = _index_vectors(indices)
    batch = vectors.shape[:-1]
    kept = [size for d, size in enumerate(x.shape) if d not in dims]
    updates = broadcast_to(updates, (*kept[:at], *batch, *kept[at:]))
    if not x.size or not updates.size:
        return x
    numbers = ScatterDims(
        update_window_dims=(*range(at), *range(at + len(batch), updates.rank)),
        inserted_window_dims=tuple(dims),
        scatter_dims_to_operand_dims=tuple(dims),
        index_vector_dim=len(batch),
    )
    attrs = {"scatter_dimension_numbers": numbers, "combiner": _combiner_for(combiner, x.dtype)}
    return Node("scatter", (x, vectors, updates), x.type, attrs)


def index_bounds(node: Node) -> tuple[Node, int, list[int]]:
    """The indices of a gather or scatter, their vectors' dimension, and the largest that each part may be."""
    x, indices = node.operands[0], node.operands[len(node.result_types)]
    if node.op == "gather":
        numbers = node.attrs["dimension_numbers"]
        dims, window = numbers.start_index_map, node.attrs["slice_sizes"]
    else:
        numbers = node.attrs["scatter_dimension_numbers"]
        dims = numbers.scatter_dims_to_operand_dims
        sizes = iter(node.operands[-1].shape[d] for d in numbers.update_window_dims)
        single = numbers.inserted_window_dims + numbers.input_batching_dims
        window = [1 if d in single else next(sizes) for d in range(x.rank)]
    return indices, numbers.index_vector_dim, [x.shape[d] - window[d] for d in dims]


# Reductions and contractions


def _combiner_for(combiner: str, dtype: str) -> str:
    return ON_BOOLEANS.get(combiner, combiner) if dtype == "i1" else combiner


def identity_of(combiner: str, dtype: str) -> Scalar:
    if combiner in ("maximum", "minimum"):
        lowest, highest = (-math.inf, math.inf) if is_float(dtype) else finite_range(dtype)
        return lowest if combiner == "maximum" else highest
    if combiner == "and" and is_integer(dtype):
        return -1
    return 1 if combiner in ("multiply", "and") else 0


def reduce(combiner: str, x: Node, dims: Iterable[int], keepdim: bool = False) -> Node:
    """Reduce over `dims`. `combiner` is one of add, multiply, maximum, minimum, and, or."""
    dims = tuple(sorted(dims))
    shape = tuple(size for d, size in enumerate(x.shape) if d not in dims)
    if any(x.shape[d] != 1 for d in dims):
        start = full((), identity_of(combiner, x.dtype), x.dtype)
        attrs = {"dimensions": dims, "combiner": _combiner_for(combiner, x.dtype)}
        result = Node("reduce", (x, start), TensorType(shape, x.dtype), attrs)
    else:
        result = x
    return reshape(result, [1 if d in dims else size for d, size in enumerate(x.shape)] if keepdim else shape)


def _window_count(size: int, window: int, stride: int, padding: tuple[int, int], dilation: int) -> int:
    return max((size + sum(padding) - (window - 1) * dilation - 1) // stride + 1, 0)


def reduce_window(
    combiner: str, x: Node, window: Ints, strides: Ints, padding: Padding, dilations: Ints | None = None
) -> Node:
    """Reduce over sliding windows, padded with the combiner's identity. Arguments cover every dimension."""
    dilations = tuple(dilations or (1,) * x.rank)
    shape = tuple(map(_window_count, x.shape, window, strides, padding, dilations))
    attrs = {
        "window_dimensions": tuple(window),
        "window_strides": tuple(strides),
        "window_dilations": dilations,
        "padding": tuple((low, high) for low, high in padding),
        "combiner": _combiner_for(combiner, x.dtype),
    }
    start = full((), identity_of(combiner, x.dtype), x.dtype)
    return Node("reduce_window", (x, start), TensorType(shape, x.dtype), attrs)


def top_k(x: Node, k: int) -> list[Node]:
    """The `k` largest values along the last dimension, and their i32 indices. Ties go to the lower index."""
    shape = (*x.shape[:-1], k)
    return Node("top_k", (x,), (TensorType(shape, x.dtype), TensorType(shape, "i32")), {"k": k}).results()


def dot_general(x: Node, y: Node, dims: DotDims, dtype: str | None = None) -> Node:
    """A general matmul. It runs on the tensor engine, so `--auto-cast` rounds its inputs."""
    shape = (
        *(x.shape[d] for d in dims.batch(0)),
        *(x.shape[d] for d in dims.free(0, x.rank)),
        *(y.shape[d] for d in dims.free(1, y.rank)),
    )
    return Node("dot_general", (x, y), TensorType(shape, dtype or x.dtype), {"dot_dimension_numbers": dims})


def matmul(x: Node, y: Node, dtype: str | None = None) -> Node:
    """Multiply matrices, or stacks of them with equal leading dimensions."""
    batch = tuple(range(x.rank - 2))
    return dot_general(x, y, DotDims(batch, batch, (x.rank - 1,), (y.rank - 2,)), dtype)


def convolution(
    x: Node,
    kernel: Node,
    strides: Ints,
    padding: Padding,
    *,
    input_dilation: Ints | None = None,
    kernel_dilation: Ints | None = None,
    groups: int = 1,
    dtype: str | None = None,
) -> Node:
    """A convolution in PyTorch's layouts. It runs on the tensor engine."""
    ones = (1,) * (x.rank - 2)
    input_dilation, kernel_dilation = tuple(input_dilation or ones), tuple(kernel_dilation or ones)
    dilated = [(size - 1) * step + 1 for size, step in zip(x.shape[2:], input_dilation, strict=True)]
    spatial = map(_window_count, dilated, kernel.shape[2:], strides, padding, kernel_dilation)
    order = tuple(range(x.rank))
    attrs = {
        "dimension_numbers": ConvDims(order, order, order),
        "window_strides": tuple(strides),
        "padding": tuple((low, high) for low, high in padding),
        "lhs_dilation": input_dilation,
        "rhs_dilation": kernel_dilation,
        "feature_group_count": groups,
        "batch_group_count": 1,
    }
    type = TensorType((x.shape[0], kernel.shape[0], *spatial), dtype or x.dtype)
    return Node("convolution", (x, kernel), type, attrs)


# Control


def repeat(count: int, body: Callable[..., Sequence[Node]], state: Sequence[Node]) -> list[Node]:
    """A loop of fixed length: `state = body(i, *state)`. The body may use nodes from around it."""
    start = [full((), 0, "i32"), *state]
    carried = [parameter(node.type) for node in start]
    step, captured = _closed(Graph(carried, [carried[0] + 1, *body(*carried)]))
    tested = [parameter(node.type) for node in step.inputs]
    attrs = {"captures": len(captured)} if captured else {}
    regions = Graph(tested, [tested[0] < count]), step
    loop = Node("while", [*start, *captured], tuple(node.type for node in start), attrs, regions)
    return loop.results()[1:]


def _closed(region: Graph) -> tuple[Graph, list[Node]]:
    """Put a new parameter in place of each node that is older than the region, and list those nodes."""
    born = region.inputs[0].serial
    nodes = reachable(region.outputs, stop=lambda node: node.serial < born)
    captured = [node for node in nodes if node.serial < born and node.op != "constant"]
    new = {node: node for node in region.inputs} | {node: parameter(node.type) for node in captured}
    inputs = list(new.values())
    for node in nodes:
        if node not in new:
            new[node] = node.clone([new[operand] for operand in node.operands])
    return Graph(inputs, [new[output] for output in region.outputs]), captured


def custom_call(
    target: str, operands: Sequence[Node], types: Sequence[TensorType], config: str = ""
) -> list[Node]:
    type = types[0] if len(types) == 1 else tuple(types)
    attrs = {"call_target_name": target} | ({"backend_config": config} if config else {})
    return Node("custom_call", operands, type, attrs).results()


def is_kernel(node: Node) -> bool:
    """Whether `node` is a kernel or C++ operator that localneuron recorded, and not the real SDK."""
    return (
        node.op == "custom_call"
        and node.attrs["call_target_name"] in (KERNEL, CUSTOM_OPERATOR)
        and str(node.attrs.get("backend_config")).startswith("localneuron-")
    )


def is_runtime_op(node: Node) -> bool:
    """Whether `node` is a collective or a kernel, which the runtime runs between XLA's executables."""
    return node.op in COLLECTIVES or is_kernel(node)


# Random bits, which depend on a seed and a position, and never on the number of threads

GOLDEN_RATIO = 0x9E3779B9


def mix(x: Node) -> Node:
    """A hash of ui32 values in which each bit of the input reaches each bit of the output."""
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = (x ^ binary("shift_right_logical", x, shift)) * multiplier
    return x ^ binary("shift_right_logical", x, 16)
