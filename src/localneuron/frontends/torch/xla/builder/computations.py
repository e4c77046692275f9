"""XLA computations: graphs whose parameters and result may be nested tuples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from localneuron import differences
from localneuron.errors import DeviceError
from localneuron.frontends.torch import kernels
from localneuron.frontends.torch.lazy.tensor import is_lazy, read
from localneuron.graph import foreign, hlo, mlir, printer, rewrite
from localneuron.graph.ir import Graph, Node

Value = Any  # A node, or a tuple of values.

_INVALID = differences.Refusal(
    "`xla_builder` and `xla_hlo_call` refuse what XLA does: operands of different ranks or types, and shapes "
    "that do not fit.",
    "real library",
    fix="XLA broadcasts only scalars and dimensions of size 1. Use broadcast_in_dim and cast for the rest.",
)


def invalid(name: str, cause: object, fix: str = "") -> DeviceError:
    return _INVALID.error(f"INVALID_ARGUMENT: {name} cannot be built", cause=str(cause), fix=fix)


def not_on_device(name: str, tensor: Tensor) -> DeviceError:
    cause, fix = f"{name} runs on the device", "Move the tensor with .to(device)."
    return _INVALID.error(f"Input tensor is not an XLA tensor: {tensor.type()}", cause=cause, fix=fix)


def first_complaint(error: mlir.UnreadableGraphError) -> str:
    return str(error).partition("error: ")[2].partition("\n")[0] or str(error)


def flattened(value: Value) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    else:
        for item in value:
            yield from flattened(item)


def mapped(function: Callable[[Node], Any], value: Value) -> Any:
    return function(value) if isinstance(value, Node) else tuple(mapped(function, item) for item in value)


def arranged(nodes: Sequence[Node], like: Value) -> Value:
    remaining = iter(nodes)
    return mapped(lambda _: next(remaining), like)


@dataclass(eq=False)
class Builder:
    name: str
    parameters: dict[int, Value] = field(default_factory=dict)


class Handle(NamedTuple):
    builder: Builder
    value: Value


class Computation(NamedTuple):
    name: str
    graph: Graph
    result: Value  # Only its nesting matters.

    def check(self, arguments: Sequence[Node]) -> None:
        wanted, given = ([str(x.type) for x in each] for each in (self.graph.inputs, arguments))
        if wanted != given:
            raise invalid(f"A call of {self.name}", f"it takes {wanted}, and got {given}")

    def on(self, arguments: Value) -> Value:
        self.check(nodes := list(flattened(arguments)))
        return arranged(rewrite.apply(self.graph, nodes), self.result)


def built(name: str, root: Handle) -> Computation:
    parameters = root.builder.parameters
    if sorted(parameters) != list(range(len(parameters))):
        raise invalid(name, f"its parameters must be numbered from 0, and are {sorted(parameters)}")
    inputs = flattened([parameters[number] for number in sorted(parameters)])
    try:
        graph = foreign.normalise(rewrite.inline(Graph(inputs, flattened(root.value))))
        mlir.parse(printer.to_text(graph, sources=False))
    except mlir.UnreadableGraphError as error:
        raise invalid(name, first_complaint(error)) from None
    return Computation(name, graph, root.value)


def computation_from_module_proto(name: str, proto: bytes) -> Computation:
    graph = foreign.normalise(hlo.read(proto))
    return Computation(name, graph, graph.outputs if len(graph.outputs) != 1 else graph.outputs[0])


def get_computation_hlo(computation: Computation) -> str:
    return mlir.hlo_text(hlo.write(computation.graph))


def user_computation(name: str, tensors: Sequence[Tensor], computation: Computation) -> list[Tensor]:
    """Record a call of `computation` on device tensors. The results have no gradients."""
    for tensor in tensors:
        if not is_lazy(tensor):
            raise not_on_device(name, tensor)
    computation.check(operands := [read(tensor) for tensor in tensors])
    types = tuple(output.type for output in computation.graph.outputs)
    call = Node("call", operands, types[0] if len(types) == 1 else types, {}, (computation.graph,))
    return kernels.tensors_of(call.results(), name)
