"""Trace a function with TorchScript into a list of operator calls, under their `aten::` names."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from localneuron import errors
from localneuron.errors import Source
from localneuron.frontends.torch import private
from localneuron.frontends.torch.inference import inlining
from localneuron.frontends.torch.inference.inlining import node_function, unsupported_script
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves
from localneuron.frontends.torch.tracing import structure
from localneuron.frontends.torch.tracing.modules import modules_of, swapped_tensors

Node = Any  # Of a TorchScript graph.
Value = Any  # Likewise.

_SIZE_QUERIES = frozenset({"aten::size", "aten::numel", "aten::stride", "aten::dim"})
_BUILDERS: dict[str, Callable[[list], Any]] = {
    "prim::ListConstruct": list,
    "prim::TupleConstruct": tuple,
    "prim::NumToTensor": lambda args: torch.tensor(args[0]),
}
_READERS: dict[str, Callable[[Tensor], Any]] = {
    "aten::Int": int,
    "aten::IntImplicit": int,
    "aten::Float": float,
    "aten::FloatImplicit": float,
    "aten::Bool": bool,
    "aten::ScalarImplicit": Tensor.item,
}
_INTERNAL = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, errors))


@dataclass(eq=False)
class OpCall:
    """One call of an operator that computes tensors."""

    nodes: list[Node]  # The operator, and the node that unpacks its result if that is a list.
    outputs: list[Value]

    @property
    def node(self) -> Node:
        return self.nodes[0]

    @property
    def kind(self) -> str:
        return self.node.kind()

    @property
    def source(self) -> Source | None:
        place = re.match(r"(.*)\((\d+)\)", self.call)
        module = self.node.scopeName().rpartition("[")[2].removesuffix("]")  # If `named_scopes` was on.
        return Source(place[1], int(place[2]), module) if place else None

    @property
    def call(self) -> str:
        """The stack frames of the user's code that made this call, innermost first."""
        frames = self.node.sourceRange().splitlines(keepends=True)
        return "".join(frame for frame in frames if not frame.startswith(_INTERNAL))


@dataclass
class OperatorGraph:
    """A traced function: its operator calls, and the example value of every node.

    A node that is no operator call is "glue": a constant, a list, or arithmetic on sizes. Glue belongs to
    no partition, and is copied into each one that needs it.
    """

    graph: Any
    inputs: list[Value]
    weights: dict[Value, str]  # With their labels.
    outputs: list[Value]
    structure: Any  # The example's results.
    examples: dict[Value, Any]
    returned: Any = None  # The results as the function gave them.
    ops: list[OpCall] = field(default_factory=list)
    glue: set[Value] = field(default_factory=set)
    written: dict[OpCall, list[Value]] = field(default_factory=dict)

    def glue_behind(self, values: Iterable[Value]) -> list[Node]:
        """Return the glue nodes that compute `values`, in topological order."""
        found: dict[Node, None] = {}

        def visit(value: Value) -> None:
            if value in self.glue and value.node() not in found:
                for operand in value.node().inputs():
                    visit(operand)
                found[value.node()] = None

        for value in values:
            visit(value)
        return list(found)

    def returned_values(self) -> list[Value]:
        """The outputs, and the values from which glue outputs, such as a size, are computed."""
        behind = (x for node in self.glue_behind(self.outputs) for x in node.inputs())
        return list(dict.fromkeys([*self.outputs, *behind]))

    def overwritten_storages(self) -> set[Any]:
        return {self.storage(x) for written in self.written.values() for x in written}

    def operands(self, op: OpCall) -> list[Value]:
        """Return the tensors that the operator takes, directly or in lists."""
        return [x for value in op.node.inputs() for x in _list_items(value) if x not in self.glue]

    def scalar_sources(self, op: OpCall) -> Iterator[tuple[Value, bool]]:
        """Yield the tensors that the scalar arguments come from, and whether only their size is read."""
        items = (x for value in op.node.inputs() for x in _list_items(value))
        for node in self.glue_behind(items):
            yield from ((x, node.kind() in _SIZE_QUERIES) for x in node.inputs() if x not in self.glue)

    def storage(self, value: Value) -> Any:
        """Return a key that is equal for tensors that share memory."""
        example = self.examples[value]
        is_dense = isinstance(example, Tensor) and example.layout == torch.strided
        return (is_dense and example.untyped_storage().data_ptr()) or value

    def run_on_device(self, op: OpCall, known: Mapping[Value, Tensor]) -> list[Tensor]:
        """Record the operator on the device. An operand that is not in `known` keeps its example value."""

        def argument(value: Value) -> Any:
            if value in known:
                return known[value]
            if value.node().kind() == "prim::ListConstruct":
                return [argument(item) for item in value.node().inputs()]
            example = self.examples[value]
            if isinstance(example, Tensor) and (example.dim() or value not in self.glue):
                return example.to(private.DEVICE)
            return private.DEVICE if isinstance(example, torch.device) else example

        return _results(op, _call(op.node, [argument(value) for value in op.node.inputs()]))

    def has_data_dependent_shape(self, op: OpCall) -> bool:
        """Whether the operator's output shape depends on data, and not only on its input shapes."""

        def bare(x: Any) -> Any:
            return x.to("meta" if x.dim() else "cpu", copy=True) if isinstance(x, Tensor) else x

        try:
            _call(op.node, list(map_leaves(bare, tuple(self.examples[x] for x in op.node.inputs()))))
        except RuntimeError:
            return True
        return False


def _list_items(value: Value) -> list[Value]:
    return list(value.node().inputs()) if value.node().kind() == "prim::ListConstruct" else [value]


def operator_of(node: Node) -> private.Op:
    if node.schema() == "(no schema)":
        raise unsupported_script(node.kind())
    return private.find_op(node.schema().partition("(")[0])


def _call(node: Node, arguments: list) -> Any:
    if "(t[] " in node.schema():  # Such as `torch.tensor`. Only TorchScript can pass a list of any type.
        return node_function(node)(*dict(zip(node.inputs(), arguments, strict=True)).values())[0]
    op = operator_of(node)
    declared = list(zip(private.schema(op).arguments, arguments, strict=True))
    return op(
        *(x for d, x in declared if not d.kwarg_only), **{d.name: x for d, x in declared if d.kwarg_only}
    )


def _results(op: OpCall, returned: Any) -> list:
    return list(returned) if len(op.nodes) > 1 or len(op.outputs) > 1 else [returned]


class _ParameterFinder(TorchFunctionMode):
    """Finds the parameters that no known module holds. TorchScript takes them as inputs only."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        for x in leaves((args, kwargs or {})):
            if isinstance(x, Tensor) and x.requires_grad:
                self.found[id(x)] = x
        return func(*args, **(kwargs or {}))


def _detached(tensor: Tensor) -> Tensor:
    """Detach a parameter, and copy a buffer, because the traced call may write to it."""
    return tensor.detach() if isinstance(tensor, nn.Parameter) else tensor.detach().clone()


def _traced(func: Callable[..., Any], inputs: tuple) -> tuple[Any, list[Tensor], list[str], Any]:
    """Trace `func`. Returns the graph, its inputs, the weights' labels, and (plain, original) results."""
    modules = modules_of(func)
    weights: dict[int, tuple[str, Tensor]] = {}
    results: list[tuple[Any, Any]] = []

    def lend(tensor: Tensor, label: str) -> Tensor:
        return weights.setdefault(id(tensor), (label, _detached(tensor)))[1]

    def copies() -> tuple:
        return structure.map_inputs(lambda x: x.detach().clone(), inputs)

    def flat(*_: Tensor) -> tuple[Tensor, ...]:
        # The tracer knows a tensor by its identity, however the function comes by it.
        returned = func(*arguments)
        results.append((structure.plain_outputs(returned), returned))
        return tuple(structure.tensors_of(results[-1][0]))

    with swapped_tensors(modules, lambda tensor, _: _detached(tensor)), _ParameterFinder() as trainable:
        func(*copies())
    with swapped_tensors(modules, lend), inlining.without_fused_layers(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit.trace` is deprecated")
        inlining.open_script_modules(modules)
        # Negative keys, because the function may reach one tensor both through its module and directly.
        weights |= {-key: (f"weight{i}", x) for i, (key, x) in enumerate(trainable.found.items())}
        arguments = copies()
        lent = [tensor for _, tensor in weights.values()]
        given, held = list(structure.tensors_of(copies())), [x.detach() for x in lent]
        traced = torch.jit.trace(flat, (*structure.tensors_of(arguments), *lent), check_trace=False)
        # While the ScriptModules' functions are alive: a call in a graph does not keep one so.
        graph = inlining.flat_graph(traced, given, held)
    return graph, [*given, *held], [label for label, _ in weights.values()], results[-1]


@torch.no_grad()
def operator_graph(
    func: Callable[..., Any], inputs: tuple, edit: Callable[[Any], None] = lambda graph: None
) -> OperatorGraph:
    """Trace `func` on `inputs`. `edit` may change the TorchScript graph before it is evaluated."""
    graph, tensors, labels, (results, as_given) = _traced(func, inputs)
    edit(graph)
    values = list(graph.inputs())
    count = len(values) - len(labels)
    [returned] = graph.outputs()
    found = OperatorGraph(
        graph,
        values[:count],
        dict(zip(values[count:], labels, strict=True)),
        list(returned.node().inputs()),
        results,
        dict(zip(values, tensors, strict=True)),
        as_given,
    )
    for node in graph.nodes():
        if node.kind() != "prim::ListUnpack":
            _add(found, node)
    return found


def _add(found: OperatorGraph, node: Node) -> None:
    """Run the node on the example, and classify it as an operator call or as glue."""
    kind, operands, outputs = node.kind(), list(node.inputs()), list(node.outputs())
    arguments = [found.examples[value] for value in operands]
    if kind == "prim::Constant":
        result = node.output().toIValue()
    elif kind in _BUILDERS:
        result = _BUILDERS[kind](arguments)
    elif kind in _READERS:
        result = _READERS[kind](arguments[0])
    else:
        result = _call(node, arguments)
        if not _is_size_arithmetic(found, node, result):
            unpackers = [use.user for use in outputs[0].uses() if use.user.kind() == "prim::ListUnpack"]
            op = OpCall([node, *unpackers], list(unpackers[0].outputs()) if unpackers else outputs)
            found.ops.append(op)
            found.examples.update(zip(op.outputs, _results(op, result), strict=True))
            declared = zip(private.schema(operator_of(node)).arguments, operands, strict=True)
            written = [value for d, value in declared if d.alias_info and d.alias_info.is_write]
            found.written[op] = [x for value in written for x in _list_items(value)]
            return
    found.examples[outputs[0]] = result
    # A tensor that the function holds is data like any other, unless it is a plain number.
    if not (kind == "prim::Constant" and isinstance(result, Tensor) and result.dim()):
        found.glue.add(outputs[0])


def _is_size_arithmetic(found: OperatorGraph, node: Node, result: Any) -> bool:
    if not isinstance(result, Tensor):
        return isinstance(result, int | float)
    behind = found.glue_behind(node.inputs())
    return (
        not result.dim()
        and not node.isNondeterministic()
        and all(x in found.glue for value in node.inputs() for x in _list_items(value))
        and any(other.kind() == "prim::NumToTensor" for other in behind)
    )
