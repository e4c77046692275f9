"""The values that a hand-written function sees, and the decorator that records such a function.

`dtype[sizes]` is a type, and `dtype[sizes].Add(x, y)` is an instruction whose result has that type.
"""

import builtins
import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from localneuron.errors import LocalNeuronError
from localneuron.frontends.torch import kernels
from localneuron.frontends.torch.dispatch.recorder import node_of
from localneuron.frontends.torch.lazy import recording
from localneuron.frontends.torch.lazy.tensor import is_lazy
from localneuron.frontends.torch.xla.builder import computations, shapes
from localneuron.frontends.torch.xla.builder.computations import Builder, Computation, Value
from localneuron.frontends.torch.xla.scribe import instructions
from localneuron.frontends.torch.xla.scribe.instructions import Type
from localneuron.graph import ops
from localneuron.graph.types import TensorType

# The numbers of XLA's `PrimitiveType`.
_NUMBERS = dict(enumerate("pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 tuple".split(), 1))
_NUMBERS |= {15: "c64", 16: "bf16", 18: "c128", 19: "f8e5m2", 20: "f8e4m3fn"}
_NUMBER_OF = {name: number for number, name in _NUMBERS.items()}

invalid = functools.partial(
    computations.invalid,
    fix="See https://openxla.org/xla/operation_semantics for what each instruction takes.",
)


class Scribe:
    """Has each scalar type as an attribute, such as `f32`, and knows which computation is being written."""

    def __init__(self, name: str) -> None:
        self.builder = Builder(name)
        for xla_name, dtype in shapes.ELEMENT_TYPES.items():
            setattr(self, xla_name, Shape(self, TensorType((), dtype)))

    def tuple(self, *items: "Shape") -> "Shape":
        return Shape(self, builtins.tuple(item.type for item in items))

    def get_dtype(self, element_type: int) -> "Shape":
        return getattr(self, _NUMBERS[element_type])

    def computation(self, function: Callable[["Scribe"], "Shape"]) -> Computation:
        """Write the computation that an instruction applies, such as a reduction's."""
        name = getattr(function, "__name__", "A computation")
        outer, self.builder = self.builder, Builder(name)
        try:
            root = computations.Handle(self.builder, self.value_of(name, function(self)))
            return computations.built(name, root)
        finally:
            self.builder = outer

    def value_of(self, user: str, given: Any) -> Value:
        if not isinstance(given, Shape) or given.builder is None:
            raise invalid(
                user, f"{given!r} is no instruction. A number needs dtype.Constant(constant_value=)"
            )
        if given.builder is not self.builder:
            raise invalid(user, f"{given!r} belongs to another computation: pass it as a parameter")
        return given.value


@dataclass(frozen=True, repr=False)
class Shape:
    """A type, or an instruction's result. Either can be the type of a new instruction."""

    scribe: Scribe = field(compare=False)
    type: Type
    value: Value = None
    builder: Builder | None = None

    def __repr__(self) -> str:
        return instructions.text_of(self.type)

    @property
    def _array(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise invalid(repr(self), "a tuple has no dtype or sizes: use GetTupleElement")
        return self.type

    @property
    def dtype(self) -> "Shape":
        return getattr(self.scribe, shapes.XLA_NAMES[self._array.dtype])

    @property
    def sizes(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def shape_proto(self) -> SimpleNamespace:
        if isinstance(self.type, TensorType):
            number = _NUMBER_OF[shapes.XLA_NAMES[self.type.dtype]]
            return SimpleNamespace(element_type=number, dimensions=list(self.sizes), tuple_shapes=[])
        items = [Shape(self.scribe, item).shape_proto for item in self.type]
        return SimpleNamespace(element_type=_NUMBER_OF["tuple"], dimensions=[], tuple_shapes=items)

    __iter__ = None  # Or Python would iterate by indexing, without end.

    def __getitem__(self, sizes: int | Iterable[int]) -> "Shape":
        shape = tuple(map(operator.index, sizes if isinstance(sizes, Iterable) else [sizes]))
        if any(size < 0 for size in shape):
            raise invalid(f"{self.dtype!r}", f"sizes cannot be negative, and are {list(shape)}")
        return Shape(self.scribe, self._array._replace(shape=shape))

    def __getattr__(self, name: str) -> Callable[..., "Shape"]:
        if not name[0].isupper():
            raise AttributeError(f"An HLO value has no attribute {name!r}")
        return functools.partial(self._instruction, name)

    def Parameter(self, parameter_number: int) -> "Shape":
        builder = self.scribe.builder
        if parameter_number in builder.parameters:
            raise invalid(builder.name, f"parameter {parameter_number} is already registered")
        builder.parameters[parameter_number] = _parameter(self.type)
        return Shape(self.scribe, self.type, builder.parameters[parameter_number], builder)

    def get_tuple_element(self, index: int) -> "Shape":
        if isinstance(self.type, TensorType):
            raise invalid("GetTupleElement", f"{self!r} is no tuple")
        return Shape(self.scribe, self.type[index]).GetTupleElement(self, tuple_index=index)

    def _instruction(self, name: str, *operands: "Shape", **options: Any) -> "Shape":
        scribe = self.scribe
        values = tuple(scribe.value_of(name, operand) for operand in operands)
        try:
            options = {key: self._option(value) for key, value in options.items()}
            value = instructions.build(name, self.type, values, options)
        except LocalNeuronError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise invalid(f"{self!r}.{name}({', '.join(map(repr, operands))})", error) from None
        return Shape(scribe, self.type, value, scribe.builder)

    def _option(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self._option, value))
        return self.scribe.computation(value) if callable(value) else value


def _parameter(type: Type) -> Value:
    return ops.parameter(type) if isinstance(type, TensorType) else tuple(map(_parameter, type))


def xla_hlo_call(func: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of device tensors from one that writes HLO. Its results have no gradients."""

    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> Any:
        name = getattr(func, "__name__", "xla_hlo_call")
        scribe = Scribe(name)

        def handle(argument: Any) -> Any:
            if not isinstance(argument, Tensor):
                return argument
            if not is_lazy(argument) and not recording.current():  # In a trace, it is a constant.
                raise computations.not_on_device(name, argument)
            node = node_of(argument)
            return Shape(scribe, node.type, node, scribe.builder)

        root = func(*map(handle, args), **{key: handle(value) for key, value in kwargs.items()})
        if scribe.builder.parameters:
            raise invalid(name, "its parameters are its arguments, so it cannot call Parameter")
        value = scribe.value_of(name, root)
        tensors = kernels.tensors_of(list(computations.flattened(value)), f"xla::{name}")
        return computations.arranged(tensors, value)  # type: ignore[arg-type]

    return call
