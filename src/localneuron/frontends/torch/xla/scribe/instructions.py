"""HLO's instructions, by name. Each takes its declared type, its operands and its protobuf's fields."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from localneuron import differences
from localneuron.frontends.torch.lazy import live
from localneuron.frontends.torch.lowerings import random
from localneuron.frontends.torch.xla.builder import computations, operators, shapes
from localneuron.frontends.torch.xla.builder.computations import Computation, Value, flattened, mapped
from localneuron.frontends.torch.xla.builder.operators import OPERATORS, as_tuples
from localneuron.frontends.torch.xla.refusals import DeviceNotImplementedError
from localneuron.frontends.torch.xla.scribe import collectives, custom_calls
from localneuron.graph import foreign, mlir, ops, printer, reader, rewrite
from localneuron.graph.attributes import ConvDims, DotDims, GatherDims, Raw, ScatterDims
from localneuron.graph.ir import Graph, Node, reachable
from localneuron.graph.types import NUMPY_TYPES, TensorType, is_float

Type = Any  # A `TensorType`, or a tuple of types.
Ints = Sequence[int]
Fields = Mapping[str, Any]  # A protobuf message, written as a dict.

_UNBUILT = differences.NotBuilt(
    "In `xla_hlo_call`: tokens and transfers, complex numbers, `Cholesky`, `Fusion`, `RngBitGenerator`, "
    "`ReplicaId`, `PartitionId`, `BatchNormGrad` and asynchronous instructions",
    "Hand-written HLO has no mapping of these to the graph's operators. Write that part in PyTorch.",
)
_UNSUPPORTED = differences.Refusal(
    "In `xla_hlo_call`: `Fft`, `DynamicReshape` and `SetDimensionSize`. The compiler has no Fourier "
    "transform, and takes only fixed shapes.",
    "manual",
    raises=DeviceNotImplementedError,
)
_UNBUILT_NAMES = """
AddDependency AfterAll AllGatherDone AllGatherStart AllReduceDone AllReduceStart AsyncDone AsyncStart
BatchNormGrad Bitcast Cholesky CollectivePermuteDone CollectivePermuteStart Complex CopyDone CopyStart Domain
Fusion Imag Infeed Outfeed PartitionId Real Recv RecvDone ReplicaId RngBitGenerator
RngGetAndUpdateState Send SendDone StochasticConvert
""".split()
differences.Matched(
    "HLO's `Rng` draws anew at each call of a traced model, where PyTorch's random operators repeat."
)

_UNARY = {
    **operators.UNARY,
    **{name: name.lower() for name in "Cbrt Cosine Exponential Logistic Negate Popcnt Sign Sine".split()},
    "CountLeadingZeros": "count_leading_zeros",
    "ExponentialMinusOne": "exponential_minus_one",
    "IsFinite": "is_finite",
    "LogPlusOne": "log_plus_one",
    "PopulationCount": "popcnt",
    "RoundNearestAfz": "round_nearest_afz",
    "RoundNearestEven": "round_nearest_even",
}
_BINARY = {
    **{op.title().replace("_", ""): op for op in operators.BINARY.values()},
    "ShiftRightArithmetic": "shift_right_arithmetic",
    "ShiftRightLogical": "shift_right_logical",
}
_DISTRIBUTIONS = {1: "UNIFORM", 2: "NORMAL", "RNG_UNIFORM": "UNIFORM", "RNG_NORMAL": "NORMAL"}
_HINTS = frozenset(  # None changes a value.
    "channel_id constrain_layout frontend_attributes indices_are_sorted metadata precision_config "
    "unique_indices use_global_device_ids".split()
)


def text_of(type: Type) -> str:
    return shapes.text_of(type) if isinstance(type, TensorType) else f"({', '.join(map(text_of, type))})"


def _arrays(type: Type) -> list[TensorType]:
    return [type] if isinstance(type, TensorType) else [x for item in type for x in _arrays(item)]


def _declared(out: Type, op: str, operands: Sequence[Node], *regions: Computation, **attrs: Any) -> Value:
    """Build a node that has the declared type, which MLIR's verifier then checks."""
    types = _arrays(out)
    graphs = tuple(each.graph for each in regions)
    node = Node(op, operands, types[0] if len(types) == 1 else tuple(types), attrs, graphs)
    _verify(node.results())
    results = reader.canonical(node)
    return results[0] if isinstance(out, TensorType) else tuple(results)


def _same_shapes(*operands: Node) -> tuple[Node, ...]:
    if len({x.shape for x in operands}) > 1:
        raise ValueError("the operands differ in shape, and HLO does not broadcast: use Broadcast")
    return operands


def _constant(out: TensorType, constant_value: Any = None, literal: Fields | None = None) -> Node:
    if literal is not None:
        (values,) = (value for name, value in literal.items() if name != "shape")
        dtype = NUMPY_TYPES[out.dtype]
        # The protobuf holds 8-bit and 16-bit types as bytes.
        array = np.frombuffer(values, dtype) if isinstance(values, bytes) else np.array(list(values), dtype)
        return ops.literal(array.reshape(out.shape))
    if constant_value is None:
        raise ValueError("it needs constant_value= or literal=")
    if np.ndim(constant_value):
        return ops.literal(np.array(constant_value, NUMPY_TYPES[out.dtype]).reshape(out.shape))
    return ops.full(out.shape, np.asarray(constant_value).item(), out.dtype)


def _rng(out: TensorType, first: Node, second: Node, distribution: int | str) -> Node:
    """Draw from [first, second), or with that mean and standard deviation."""
    kind = _DISTRIBUTIONS.get(distribution)
    if kind is None or (kind == "NORMAL" and not is_float(out.dtype)):
        raise ValueError("distribution must be 1, for uniform, or 2, for normal floats")
    if {first.type, second.type} != {out._replace(shape=())}:
        raise ValueError("its operands must be scalars of the result's element type")
    type = out._replace(dtype="f32")
    if live.state.is_tracking:  # From the device's generator, which `xm.set_rng_state` sets.
        unit = random.rand(type) if kind == "UNIFORM" else random.randn(type)
    else:
        operands = ops.full((), 0, "f32"), ops.full((), 1, "f32"), ops.literal(np.array(out.shape, np.int64))
        unit = Node("rng", operands, type, {"rng_distribution": Raw(f"#stablehlo<rng_distribution {kind}>")})
    if kind == "NORMAL":
        return ops.convert(unit * ops.convert(second, "f32") + ops.convert(first, "f32"), out.dtype)
    offsets = unit * (ops.convert(second, "f32") - ops.convert(first, "f32"))
    if is_float(out.dtype):
        values = ops.convert(offsets + ops.convert(first, "f32"), out.dtype)
    else:
        values = ops.convert(offsets, out.dtype) + first
    return ops.select(values >= second, first, values)  # Rounding may reach the open end.


def _columns(rows: Sequence[Fields], **defaults: int) -> list[tuple[int, ...]]:
    """Turn one message for each dimension into one tuple for each field."""
    if unknown := {name for row in rows for name in row} - defaults.keys():
        raise ValueError(f"a dimension has no field {min(unknown)!r}, only {', '.join(defaults)}")
    return [tuple(row.get(name, default) for row in rows) for name, default in defaults.items()]


def _window(window: Fields) -> tuple[Any, ...]:
    """Return the sizes, strides, padding, window and base dilations, and the reversed dimensions."""
    sizes, strides, low, high, *dilations, reversals = _columns(
        window.get("dimensions", ()),
        size=0,
        stride=1,
        padding_low=0,
        padding_high=0,
        window_dilation=1,
        base_dilation=1,
        window_reversal=False,
    )
    reversed_dims = [d for d, is_reversed in enumerate(reversals) if is_reversed]
    return sizes, strides, tuple(zip(low, high, strict=True)), *dilations, reversed_dims


def _reduce_window(out: Type, *operands: Node, window: Fields, to_apply: Computation) -> Value:
    names = "window_dimensions", "window_strides", "padding", "window_dilations", "base_dilations"
    return _declared(
        out, "reduce_window", operands, to_apply, **dict(zip(names, _window(window), strict=False))
    )


def _select_and_scatter(
    out: Type, *operands: Node, window: Fields, select: Computation, scatter: Computation
) -> Value:
    attrs = dict(zip(("window_dimensions", "window_strides", "padding"), _window(window), strict=False))
    return _declared(out, "select_and_scatter", operands, select, scatter, **attrs)


def _convolution(
    out: TensorType,
    x: Node,
    kernel: Node,
    window: Fields,
    convolution_dimension_numbers: Fields,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
) -> Node:
    def order(tensor: str, *leading: str) -> tuple[int, ...]:
        numbers = convolution_dimension_numbers
        first = (numbers.get(f"{tensor}_{name}_dimension", 0) for name in leading)
        return *first, *numbers.get(f"{tensor}_spatial_dimensions", ())

    dims = ConvDims(
        order("input", "batch", "feature"),
        order("kernel", "output_feature", "input_feature"),
        order("output", "batch", "feature"),
    )
    _, strides, padding, kernel_dilation, input_dilation, reversed_dims = _window(window)
    return _declared(
        out,
        "convolution",
        [x, ops.reverse(kernel, [dims.kernel[2 + d] for d in reversed_dims])],
        dimension_numbers=dims,
        window_strides=strides,
        padding=padding,
        lhs_dilation=input_dilation,
        rhs_dilation=kernel_dilation,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
    )


def _dot(out: TensorType, x: Node, y: Node, dot_dimension_numbers: Fields) -> Node:
    numbers = {name.replace("batch", "batching"): v for name, v in as_tuples(dot_dimension_numbers).items()}
    return _declared(out, "dot_general", [x, y], dot_dimension_numbers=DotDims(**numbers))


def _gather(out: Type, x: Node, at: Node, gather_dimension_numbers: Fields, gather_slice_sizes: Ints) -> Node:
    dims = GatherDims(**as_tuples(gather_dimension_numbers))
    return _declared(out, "gather", [x, at], dimension_numbers=dims, slice_sizes=tuple(gather_slice_sizes))


def _scatter(out: Type, *operands: Node, scatter_dimension_numbers: Fields, to_apply: Computation) -> Value:
    dims = ScatterDims(**as_tuples(scatter_dimension_numbers))
    return _declared(out, "scatter", operands, to_apply, scatter_dimension_numbers=dims)


def _starts(x: Node, starts: Sequence[Node]) -> Sequence[Node]:
    if len(starts) != x.rank or any(start.rank or start.dtype[0] not in "iu" for start in starts):
        raise ValueError(f"it needs {x.rank} starts, each an integer scalar")
    return starts


def _update_slice(out: Type, x: Node, update: Node, *starts: Node) -> Node:
    if update.dtype != x.dtype:
        raise ValueError("the update must have the operand's element type")
    return ops.update_slice(x, update, _starts(x, starts))


def _sort(
    out: Type, *operands: Node, dimensions: Ints, to_apply: Computation, is_stable: bool = False
) -> Value:
    (dimension,) = dimensions
    return _declared(out, "sort", operands, to_apply, dimension=dimension, is_stable=bool(is_stable))


def _conditional(
    out: Type,
    which: Node,
    *operands: Value,
    branch_computations: Sequence[Computation] = (),
    true_computation: Computation | None = None,
    false_computation: Computation | None = None,
) -> Value:
    branches = branch_computations or (true_computation, false_computation)
    if len(branches) != len(operands) or None in branches:
        raise ValueError("it needs one computation and one operand for each branch")
    return operators.branching("if" if which.dtype == "i1" else "case", which, operands, branches)


def _triangular_solve(out: Type, a: Node, b: Node, triangular_solve_options: Fields) -> Node:
    options = {"left_side": False, **triangular_solve_options}
    options["transpose_a"] = options.get("transpose_a") in (2, 3, "TRANSPOSE", "ADJOINT")
    return OPERATORS["TriangularSolve"](a, b, **options)


def _batch_norm(
    out: Type,
    x: Node,
    scale: Node,
    offset: Node,
    mean: Node,
    variance: Node,
    epsilon: float,
    feature_index: int,
) -> Node:
    scale, offset, mean, variance = (
        ops.broadcast_in_dim(vector, x.shape, [feature_index]) for vector in (scale, offset, mean, variance)
    )
    return (x - mean) * ops.rsqrt(variance + epsilon) * scale + offset


def _batch_norm_training(
    out: Type, x: Node, scale: Node, offset: Node, epsilon: float, feature_index: int
) -> Value:
    others, count = [d for d in range(x.rank) if d != feature_index], x.size // x.shape[feature_index]
    mean = ops.reduce("add", x, others) / count
    centred = x - ops.broadcast_in_dim(mean, x.shape, [feature_index])
    variance = ops.reduce("add", centred * centred, others) / count
    return _batch_norm(out, x, scale, offset, mean, variance, epsilon, feature_index), mean, variance


def _top_k(out: Type, x: Node, k: int, largest: bool = True) -> Value:
    if not 0 <= k <= x.shape[-1]:
        raise ValueError(f"k is {k}, and the last dimension has {x.shape[-1]} elements")
    return tuple(reader.canonical(ops.top_k(x, k)[0].producer.clone([x], largest=largest)))


def _only(dimensions: Ints) -> int:
    if len(dimensions) != 1:
        raise ValueError(f"dimensions must name one dimension, and is {list(dimensions)}")
    return dimensions[0]


def _unary(op: str) -> Callable[..., Node]:
    return lambda out, x: ops.unary(op, x)


def _binary(op: str) -> Callable[..., Node]:
    return lambda out, x, y: ops.binary(op, *_same_shapes(x, y))


def _slice(out: Type, x: Node, slice_dimensions: Sequence[Fields]) -> Node:
    return OPERATORS["Slice"](x, *_columns(slice_dimensions, start=0, limit=0, stride=1))


def _pad(out: Type, x: Node, value: Node, padding_config: Fields) -> Node:
    rows = padding_config["dimensions"]
    return ops.pad(x, value, *_columns(rows, edge_padding_low=0, edge_padding_high=0, interior_padding=0))


# These only compute, so they are built on parameters and verified before they join the graph.
_PURE: dict[str, Callable[..., Value]] = {
    **{name: _unary(op) for name, op in _UNARY.items()},
    **{name: _binary(op) for name, op in _BINARY.items()},
    "BatchNormInference": _batch_norm,
    "BatchNormTraining": _batch_norm_training,
    "BitcastConvert": lambda out, x: ops.bitcast(x, out.dtype),
    "Broadcast": lambda out, x, dimensions=(): _declared(
        out, "broadcast_in_dim", [x], broadcast_dimensions=tuple(dimensions)
    ),
    "Call": lambda out, *values, to_apply: to_apply.on(values),
    "Clamp": lambda out, low, x, high: _declared(out, "clamp", [low, x, high]),
    "Compare": lambda out, x, y, comparison_direction, comparison_type=None: ops.compare(
        comparison_direction, *_same_shapes(x, y)
    ),
    "Concatenate": lambda out, *parts, dimensions: ops.concatenate(parts, _only(dimensions)),
    "Conditional": _conditional,
    "Convert": lambda out, x: ops.convert(x, out.dtype),
    "Convolution": _convolution,
    "Dot": _dot,
    "DynamicSlice": lambda out, x, *starts, dynamic_slice_sizes: ops.dynamic_slice(
        x, _starts(x, starts), dynamic_slice_sizes
    ),
    "DynamicUpdateSlice": _update_slice,
    "Gather": _gather,
    "GetDimensionSize": lambda out, x, dimensions: ops.full((), x.shape[_only(dimensions)], "i32"),
    "Iota": lambda out, dimensions: ops.iota(out.shape, _only(dimensions), out.dtype),
    "Map": lambda out, *operands, to_apply, dimensions=None: OPERATORS["Map"](
        *operands, computation=to_apply, dimensions=range(len(out.shape))
    ),
    "OptimizationBarrier": lambda out, x: mapped(ops.optimization_barrier, x),
    "Pad": _pad,
    "Reduce": lambda out, *operands, dimensions, to_apply: _declared(
        out, "reduce", operands, to_apply, dimensions=tuple(sorted(dimensions))
    ),
    "ReducePrecision": lambda out, x, exponent_bits, mantissa_bits: ops.reduce_precision(
        x, exponent_bits, mantissa_bits
    ),
    "ReduceWindow": _reduce_window,
    "Reshape": lambda out, x: ops.reshape(x, out.shape),
    "Reverse": lambda out, x, dimensions: ops.reverse(x, tuple(dimensions)),
    "Scatter": _scatter,
    "Select": lambda out, *operands: _declared(out, "select", operands),
    "SelectAndScatter": _select_and_scatter,
    "Slice": _slice,
    "Sort": _sort,
    "TopK": _top_k,
    "Transpose": lambda out, x, dimensions: OPERATORS["Transpose"](x, dimensions),
    "While": lambda out, state, condition, body: OPERATORS["While"](state, condition, body),
}
_PURE["OptBarrier"], _PURE["Topk"] = _PURE["OptimizationBarrier"], _PURE["TopK"]

# These check their own operands, and are built in place.
_DIRECT: dict[str, Callable[..., Value]] = {
    **collectives.INSTRUCTIONS,
    "Constant": _constant,
    "Copy": lambda out, x: x,
    "CustomCall": lambda out, *operands, **options: custom_calls.build(
        _arrays(out), operands, is_tuple=not isinstance(out, TensorType), **options
    ),
    "GetTupleElement": lambda out, items, tuple_index: items[tuple_index],
    "Rng": _rng,
    "TriangularSolve": _triangular_solve,
    "Tuple": lambda out, *items: items,
}


def _verify(outputs: Sequence[Node]) -> None:
    leaves = [x for x in reachable(outputs) if x.op == "parameter"]
    _verify_text(printer.to_text(Graph(leaves, outputs), sources=False))


@lru_cache(maxsize=1024)
def _verify_text(text: str) -> None:
    try:
        mlir.parse(text)
    except mlir.UnreadableGraphError as error:
        raise ValueError(computations.first_complaint(error)) from None


def _pure(name: str, out: Type, operands: Value, options: Fields) -> Value:
    stand_ins = {x: ops.parameter(x.type) for x in flattened(operands) if x.op != "constant"}
    result = _PURE[name](out, *mapped(lambda x: stand_ins.get(x, x), operands), **options)
    graph = foreign.normalise(Graph(stand_ins.values(), flattened(result)))
    _verify(graph.outputs)
    return computations.arranged(rewrite.apply(graph, list(stand_ins)), result)


def build(name: str, out: Type, operands: Value, options: Fields) -> Value:
    """Build one instruction, and check that its result has the declared type `out`."""
    options = {key: value for key, value in options.items() if key not in _HINTS}
    if name in _PURE:
        result = _pure(name, out, operands, options)
    elif name in _DIRECT:
        result = _DIRECT[name](out, *operands, **options)
    elif name in ("Fft", "DynamicReshape", "SetDimensionSize"):
        raise _UNSUPPORTED.error(
            f"The compiler does not support {name}", cause="it is not among its operators"
        )
    elif name in _UNBUILT_NAMES:
        raise _UNBUILT.error(
            f"The HLO instruction {name} is not built", cause="the graph has no such operator"
        )
    else:
        close = difflib.get_close_matches(name, [*_PURE, *_DIRECT], 1)
        raise ValueError("HLO has no such instruction" + (f". Did you mean {close[0]}?" if close else ""))
    if (found := mapped(lambda x: x.type, result)) != out:
        raise ValueError(f"its operands give {text_of(found)}, which is not the declared {text_of(out)}")
    return result
