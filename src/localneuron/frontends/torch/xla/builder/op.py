"""`xla_builder.Op`, a value in a computation that is being built, and `xla_op_registry`."""

import builtins
import inspect
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from localneuron.errors import LocalNeuronError
from localneuron.frontends.torch.dtypes import TORCH_DTYPES, element_type, type_of
from localneuron.frontends.torch.lazy.tensor import Leaf, wrap
from localneuron.frontends.torch.xla.builder import computations, shapes
from localneuron.frontends.torch.xla.builder.computations import Builder, Computation, Handle, Value
from localneuron.frontends.torch.xla.builder.operators import OPERATORS
from localneuron.frontends.torch.xla.builder.shapes import Shape
from localneuron.graph import ops

_LAYOUT = """
input_batch_dimension input_feature_dimension kernel_input_feature_dimension kernel_output_feature_dimension
output_batch_dimension output_feature_dimension input_spatial_dimensions kernel_spatial_dimensions
output_spatial_dimensions
"""
_GROUPS = {"feature_group_count": 1, "batch_group_count": 1}
_WINDOW = "window_dimensions window_strides"


def mkop(name: str, ops: Sequence[Handle], **kwargs: Any) -> "Op":
    """Build the XLA operator of this name. An option that is None takes its default."""
    builder = kwargs.pop("builder", None) or ops[0].builder
    if name not in OPERATORS:
        raise computations.invalid(name, "XLA's builder has no such operator")
    if any(handle.builder is not builder for handle in ops):
        raise computations.invalid(name, "an operand belongs to another computation: pass it as a parameter")
    options = {key: value for key, value in kwargs.items() if value is not None}
    try:
        return Op(Handle(builder, OPERATORS[name](*(handle.value for handle in ops), **options)))
    except LocalNeuronError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise computations.invalid(name, error) from None


def mkleaf(name: str, builder: Builder, **kwargs: Any) -> "Op":
    return mkop(name, (), builder=builder, **kwargs)


def _method(operator: str, operands: str = "", options: str = "", **defaults: Any) -> Any:
    """Make a method of `Op`. It takes more operands, then required options, then options with defaults."""
    kind, names = inspect.Parameter.POSITIONAL_OR_KEYWORD, ["self", *operands.split()]
    required = [inspect.Parameter(name, kind) for name in (*names, *options.split())]
    optional = [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]
    signature = inspect.Signature([*required, *optional])

    def method(*args: Any, **kwargs: Any) -> "Op":
        given = defaults | signature.bind(*args, **kwargs).arguments
        handles = [given.pop(name).op for name in names]
        if operator.startswith(("Reduce", "SelectAndScatter")):  # These take plain functions of two scalars.
            scalars = [Op(handles[0]).shape().as_scalar()] * 2
            functions = [name for name in given if name.endswith("computation")]
            given |= {name: Op.make_computation(operator, given[name], scalars) for name in functions}
        return mkop(operator, handles, **given)

    method.__signature__ = signature  # type: ignore[attr-defined]
    return method


def _handles(ops: Sequence["Op"]) -> list[Handle]:
    return [each.op for each in ops]


class Op:
    def __init__(self, op: Handle) -> None:
        self.op = op

    def shape(self) -> Shape:
        return Shape(computations.mapped(lambda x: shapes.described(x.type), self.op.value))

    def builder(self) -> Builder:
        return self.op.builder

    def build(self, name: str) -> Computation:
        return computations.built(name, self.op)

    __add__, __sub__, __mul__, __matmul__, __truediv__, __pow__, __mod__ = (
        _method(name, "rhs") for name in "Add Sub Mul Dot Div Pow Rem".split()
    )
    __and__, __or__, __xor__, __lshift__, __rshift__ = (
        _method(name, "rhs") for name in "And Or Xor ShiftLeft ShiftRight".split()
    )
    __eq__, __ne__, __le__, __lt__, __ge__, __gt__ = (
        _method(name, "rhs") for name in "Eq Ne Le Lt Ge Gt".split()
    )
    atan2, max, min = (_method(name, "other") for name in ("Atan2", "Max", "Min"))
    __neg__, __not__, clz, conj, real, imag = map(_method, "Neg Not Clz Conj Real Imag".split())
    acos, asin, atan, cos, sin, tan = map(_method, "Acos Asin Atan Cos Sin Tan".split())
    cosh, sinh, tanh, erf, erfc, erfinf = map(_method, "Cosh Sinh Tanh Erf Erfc ErfInv".split())
    exp, expm1, log, log1p, sqrt, rsqrt = map(_method, "Exp Expm1 Log Log1p Sqrt Rsqrt".split())
    ceil, floor = _method("Ceil"), _method("Floor")
    select = _method("Select", "true_value false_value")
    clamp = _method("Clamp", "min_value max_value")
    cast, bitcast = _method("Convert", "", "to_type"), _method("BitcastConvert", "", "to_type")

    reshape = _method("Reshape", "", "sizes", dimensions=None, inferred_dimension=None)
    dynamic_reshape = _method("DynamicReshape", "", "sizes")
    broadcast = _method("Broadcast", "", "sizes")
    broadcast_in_dim = _method("BroadcastInDim", "", "sizes dimensions")
    transpose = _method("Transpose", "", "permutation")
    rev = _method("Rev", "", "dimensions")
    pad = _method("Pad", "value", "config")
    slice_in_dim = _method("SliceInDim", "", "start_index limit_index dimno", stride=1)
    get_tuple_element = _method("GetTupleElement", "", "index")
    get_dimension_size = _method("GetDimensionSize", "", "dimension")
    set_dimension_size = _method("SetDimensionSize", "size", "dimension")
    # As in torch-xla, this lacks the `slice_sizes` that the operator needs, so only `mkop` can gather.
    gather = _method(
        "Gather",
        "start_indices",
        "offset_dims collapsed_slice_dims start_index_map index_vector_dim",
        indices_are_sorted=None,
    )
    scatter = _method(
        "Scatter",
        "scatter_indices updates",
        "computation update_window_dims inserted_window_dims scatter_dims_to_operand_dims index_vector_dim",
        indices_are_sorted=None,
        unique_indices=None,
    )

    conv = _method("Conv", "kernel", "window_strides", **_GROUPS, padding="valid", precision_config=None)
    conv_with_general_padding = _method(
        "ConvWithGeneralPadding", "kernel", "window_strides padding", **_GROUPS, precision_config=None
    )
    conv_with_general_dimensions = _method(
        "ConvWithGeneralDimensions",
        "kernel",
        f"window_strides {_LAYOUT}",
        padding="valid",
        **_GROUPS,
        precision_config=None,
    )
    conv_general = _method(
        "ConvGeneral", "kernel", f"window_strides padding {_LAYOUT}", **_GROUPS, precision_config=None
    )
    conv_general_dilated = _method(
        "ConvGeneralDilated",
        "kernel",
        f"window_strides padding lhs_dilation rhs_dilation {_LAYOUT}",
        **_GROUPS,
        precision_config=None,
    )
    triangualr_solve = _method(  # torch-xla's spelling.
        "TriangularSolve", "b", left_side=None, lower=None, unit_diagonal=None, transpose_a=None
    )

    reduce = _method("Reduce", "init_value", "computation dimensions")
    reduce_all = _method("ReduceAll", "init_value", "computation")
    reduce_window = _method("ReduceWindow", "init_value", f"computation {_WINDOW}", padding="valid")
    max_pool = _method(
        "MaxPool",
        "",
        "kernel_size stride batch_dimension feature_dimension spatial_dimensions",
        padding="valid",
    )
    select_and_scatter = _method(
        "SelectAndScatter",
        "source init_value",
        f"{_WINDOW} select_computation scatter_computation",
        padding="valid",
    )
    select_and_scatter_with_general_padding = _method(
        "SelectAndScatterWithGeneralPadding",
        "source init_value",
        f"{_WINDOW} select_computation scatter_computation padding",
    )

    def slice(self, start_indices: Any, limit_indices: Any, strides: Any = None) -> "Op":
        bounds = {"start_indices": start_indices, "limit_indices": limit_indices}
        return mkop("Slice", [self.op], **bounds, strides=strides or [1] * len(start_indices))

    def dynamic_slice(self, start_indices: Sequence["Op"], slice_sizes: Sequence[int]) -> "Op":
        return mkop("DynamicSlice", [self.op], start_indices=_handles(start_indices), slice_sizes=slice_sizes)

    def dynamic_update_slice(self, update: "Op", start_indices: Sequence["Op"]) -> "Op":
        return mkop("DynamicUpdateSlice", [self.op, update.op], start_indices=_handles(start_indices))

    def conditional(
        self, true_operand: "Op", false_operand: "Op", true_computation: Any, false_computation: Any
    ) -> "Op":
        return mkop(
            "Conditional",
            _handles([self, true_operand, false_operand]),
            true_computation=Op.make_computation("CondTrue", true_computation, [true_operand]),
            false_computation=Op.make_computation("CondFalse", false_computation, [false_operand]),
        )

    def mkconditional(self, ops: Sequence["Op"], true_fn: Any, false_fn: Any, **kwargs: Any) -> "Op":
        return self.conditional(Op.tuple(ops), Op.tuple(ops), true_fn, false_fn)

    def while_loop(self, condition_computation: Any, body_computation: Any) -> "Op":
        return mkop(
            "While",
            [self.op],
            condition_computation=Op.make_computation("Condition", condition_computation, [self]),
            body_computation=Op.make_computation("Body", body_computation, [self]),
        )

    @classmethod
    def mkwhile(cls, ops: Sequence["Op"], condition_fn: Any, body_fn: Any, **kwargs: Any) -> "Op":
        return cls.tuple(ops).while_loop(condition_fn, body_fn)

    @classmethod
    def wrap_function(cls, fn: Callable[..., Any]) -> Callable[..., "Op"]:
        """Let `fn` take a tuple as separate arguments, and return one as a list."""

        def wrapped(*args: "Op", **kwargs: Any) -> "Op":
            if len(args) == 1 and (shape := args[0].shape()).is_tuple():
                args = builtins.tuple(map(args[0].get_tuple_element, range(shape.tuple_size())))
            result = fn(*args, **kwargs)
            return result if isinstance(result, Op) else cls.tuple(result)

        return wrapped

    @classmethod
    def make_computation(cls, name: str, computation: Any, args_or_shapes: Any, **kwargs: Any) -> Computation:
        if not callable(computation):
            return computation
        described = [each.shape() if isinstance(each, Op) else each for each in args_or_shapes]
        return create_computation(name, cls.wrap_function(computation), described, **kwargs)

    def scalar_like(self, value: float) -> "Op":
        return Op.scalar(self.builder(), value, self.shape().dtype).broadcast(self.shape().sizes)

    def zeros_like(self) -> "Op":
        return self.scalar_like(0)

    def ones_like(self) -> "Op":
        return self.scalar_like(1)

    @classmethod
    def tuple(cls, ops: Sequence["Op"], builder: Builder | None = None) -> "Op":
        return mkop("Tuple", _handles(ops), builder=builder)

    @classmethod
    def concat_in_dim(cls, ops: Sequence["Op"], dimension: int, builder: Builder | None = None) -> "Op":
        return mkop("ConcatInDim", _handles(ops), builder=builder, dimension=dimension)

    @classmethod
    def call(cls, computation: Any, ops: Sequence["Op"], builder: Builder | None = None) -> "Op":
        computation = cls.make_computation("Call", computation, ops)
        return mkop("Call", _handles(ops), builder=builder, computation=computation)

    @classmethod
    def constant(cls, builder: Builder, value: Tensor) -> "Op":
        return mkleaf("Constant", builder, value=value)

    @classmethod
    def scalar(cls, builder: Builder, value: float, dtype: str | None = None) -> "Op":
        return cls.constant(builder, torch.tensor(value, dtype=cls.to_torch_type(dtype), device="cpu"))

    @classmethod
    def zero(cls, builder: Builder, dtype: str | None = None) -> "Op":
        return cls.scalar(builder, 0, dtype)

    @classmethod
    def one(cls, builder: Builder, dtype: str | None = None) -> "Op":
        return cls.scalar(builder, 1, dtype)

    @classmethod
    def iota(cls, builder: Builder, shape: Shape, iota_dimension: int) -> "Op":
        return mkleaf("Iota", builder, shape=shape.shape, iota_dimension=iota_dimension)

    @classmethod
    def sort(cls, ops: Sequence["Op"], comparator: Any, dimension: Any = None, is_stable: Any = None) -> "Op":
        return mkop("Sort", _handles(ops), comparator=comparator, dimension=dimension, is_stable=is_stable)

    @classmethod
    def map(
        cls,
        ops: Sequence["Op"],
        computation: Computation,
        dimensions: Sequence[int],
        static_operands: Sequence["Op"] = (),
        builder: Builder | None = None,
    ) -> "Op":
        options = {"computation": computation, "dimensions": dimensions, "static_operands": static_operands}
        return mkop("Map", _handles(ops), builder=builder, **options)

    @classmethod
    def to_torch_type(cls, dtype: str | None) -> torch.dtype:
        """Convert an XLA type. As in torch-xla, a wide unsigned type becomes the signed one."""
        name = shapes.ELEMENT_TYPES[dtype or shapes.Type.F32]
        return TORCH_DTYPES[name if name == "ui8" else name.removeprefix("u")]

    @classmethod
    def from_torch_type(cls, dtype: torch.dtype) -> str:
        return shapes.XLA_NAMES[element_type(dtype)]


def create_builder(name: str) -> Builder:
    return Builder(name)


def _parameter(description: Any) -> Value:
    if isinstance(description, dict):
        return ops.parameter(shapes.tensor_type(description))
    return tuple(map(_parameter, description))


def mkparam(builder: Builder, param_no: int, shape: Shape) -> Op:
    if param_no in builder.parameters:
        raise computations.invalid(builder.name, f"parameter {param_no} is already registered")
    builder.parameters[param_no] = _parameter(shape.shape)
    return Op(Handle(builder, builder.parameters[param_no]))


def tensor_shape(tensor: Any, device: str = "") -> Any:
    """Return a tensor's shape, or a list of shapes for a list of tensors."""
    if isinstance(tensor, list | tuple):
        return [tensor_shape(each) for each in tensor]
    return Shape(shapes.described(type_of(tensor)))


def create_computation(
    name: str, fn: Callable[..., Op], shapes: Sequence[Shape], **kwargs: Any
) -> Computation:
    builder = Builder(name)
    return fn(*(mkparam(builder, *numbered) for numbered in enumerate(shapes)), **kwargs).build(name)


def create_placeholder_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Make a device tensor without data. Graphs that use it can be recorded but not executed."""
    return wrap(Leaf(torch.empty(shape, dtype=dtype, device="meta")))


class RegisteredOp:
    """A custom operator on device tensors. It caches a computation for each set of shapes and keywords."""

    def __init__(self, name: str, opfn: Callable[..., Op]) -> None:
        self._name, self._function = name, opfn
        self._built: dict[bytes, computations.Computation] = {}

    def __call__(self, *args: Tensor, **kwargs: Any) -> Any:
        shapes = tensor_shape(args)
        key = pickle.dumps(([shape.shape for shape in shapes], kwargs))
        if key not in self._built:
            self._built[key] = create_computation(self._name, self._function, shapes, **kwargs)
        results = computations.user_computation(f"xla::_op_{self._name}", args, self._built[key])
        return results[0] if len(results) == 1 else results


def register(name: str, opfn: Callable[..., Op]) -> RegisteredOp:
    return RegisteredOp(name, opfn)
