"""Flatten a traced TorchScript graph to a plain list of operators.

Fused layers, autograd functions and calls are inlined. Scripted code is specialized to the path that the
example takes, so the result has no branch, loop or container, and each read follows the last write.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences
from localneuron.errors import NotBuiltError
from localneuron.frontends.torch import private
from localneuron.frontends.torch.tracing.operators import bindings_in

COMPILED_PART = differences.NotBuilt("`analyze` or the partitioner on a model with a part that is compiled")


@contextmanager
def without_fused_layers() -> Iterator[None]:
    """On the CPU alone, `nn.TransformerEncoderLayer` and its kin would each be one operator."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def open_script_modules(modules: Sequence[tuple[str, nn.Module]]) -> None:
    """The tracer refuses a ScriptModule that it does not own. `swapped_tensors` undoes this."""
    scripted = [module for _, module in modules if isinstance(module, torch.jit.ScriptModule)]
    inner = {child for module in scripted for child in module.children()}
    for module in (module for module in scripted if module not in inner):
        if bindings_in(module):
            raise COMPILED_PART.error(
                "A model with a part that is compiled for Neuron cannot be analyzed or partitioned",
                cause="that part's operators are inside its NEFF",
                fix="Pass the original model.",
            )
        try:
            vars(module)["forward"] = private.as_function(module)
        except RuntimeError:
            raise scripted_logic("attributes that change, or are objects") from None


def flat_graph(traced: Any, arguments: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
    """The traced function's graph, with no call in it."""
    graph = traced.inlined_graph
    _inline_autograd_functions(graph)
    calls = (traced.graph.findNode(f"prim::Call{kind}") for kind in ("Function", "Method"))
    return specialized(graph, arguments, weights) if any(calls) else graph


def _replace_uses(old: Sequence[Any], new: Sequence[Any]) -> None:
    for value, replacement in zip(old, new, strict=True):
        value.replaceAllUsesWith(replacement)


def _inline_autograd_functions(graph: Any) -> None:
    """The tracer keeps the operators of a custom function's `forward` in a graph within its node."""
    while node := next((x for x in graph.nodes() if x.kind() == "prim::PythonOp"), None):
        with graph.insert_point_guard(node):
            results = graph.insertGraph(node.g("Subgraph"), list(node.inputs()))
        outputs = list(node.outputs())
        unpacker = outputs[0].uses()[0].user if isinstance(outputs[0].type(), torch.TupleType) else None
        if unpacker:
            outputs = list(unpacker.outputs())
        _replace_uses(outputs, results)
        for each in filter(None, (unpacker, node)):
            each.destroy()


# What moves items about without looking at them. It is done here, on Python's containers.
_ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": lambda items, key, item: items.__setitem__(key, item) or items,
    "aten::add": operator.add,
    "aten::add_": operator.iadd,
    "aten::append": lambda items, item: operator.iadd(items, [item]),
    "aten::copy": lambda items: items.copy(),
    "aten::extend": list.extend,
    "aten::insert": list.insert,
    "aten::items": lambda items: list(items.items()),
    "aten::keys": list,
    "aten::len": len,
    "aten::list": list,
    "aten::pop": lambda items, *key: items.pop(*key),
    "aten::reverse": list.reverse,
    "aten::slice": lambda items, *bounds: items[slice(*bounds)],
    "aten::values": lambda items: list(items.values()),
    "prim::TupleIndex": operator.getitem,
}
_TAKE_AN_INDEX = "aten::__getitem__ aten::_set_item aten::insert aten::pop prim::TupleIndex".split()
_ON_ANYTHING: dict[str, Callable[..., Any]] = {
    "aten::warn": lambda *_: [],
    "prim::DictConstruct": lambda *items: [dict(zip(items[::2], items[1::2], strict=True))],
    "prim::ListConstruct": lambda *items: [list(items)],
    "prim::ListUnpack": list,
    "prim::Print": lambda *_: [],
    "prim::TupleConstruct": lambda *items: [items],
    "prim::TupleUnpack": list,
    "prim::Uninitialized": lambda: [None],
    "prim::type": lambda device: [private.DEVICE.type],  # Or attention would take the CPU's fused path.
    "prim::unchecked_cast": lambda item: [item],
}
_MEASURES = "aten::size", "aten::numel", "aten::stride"


def scripted_logic(what: str) -> NotBuiltError:
    return NotBuiltError(
        f"A graph with {what} cannot be analyzed or partitioned",
        cause="it comes from scripted code, which is followed only along a path that no input can change",
        fix="Pass the Python model, or the result of torch.jit.trace.",
    )


@dataclass(eq=False)
class _Held:
    """A tensor or a number that the new graph computes. All else is a constant, or a container."""

    value: Any
    example: Any
    is_unsettled: bool = False  # Whether data can change the number, or the tensor's sizes.


def _held_in(item: Any) -> Iterator[_Held]:
    if isinstance(item, _Held):
        yield item
    elif isinstance(item, list | tuple | dict):
        for inner in item.values() if isinstance(item, dict) else item:
            yield from _held_in(inner)


def _mapped(function: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _mapped(function, inner) for key, inner in item.items()}
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(_mapped(function, inner) for inner in item)
    return function(item)


def _example(item: Any) -> Any:
    return item.example if isinstance(item, _Held) else item


def _without_data(item: Any) -> Any:
    if isinstance(example := _example(item), Tensor):
        return example.to("meta")
    return torch.device("meta") if isinstance(example, torch.device) else example


def _settled(item: Any, what: str) -> Any:
    if isinstance(item, _Held) and item.is_unsettled:
        raise scripted_logic(f"{what} that depends on data")
    return _example(item)


def alone(node: Any) -> Callable[..., tuple]:
    """A function that runs the node on each of its distinct operands."""
    graph: Any = torch.Graph()
    inputs = {value: graph.addInput().setType(value.type()) for value in dict.fromkeys(node.inputs())}
    outputs = list(graph.appendNode(graph.createClone(node, inputs.__getitem__)).outputs())
    for value in (*inputs.values(), *outputs):
        if isinstance(value.type(), torch.TensorType):
            value.setType(torch.TensorType.get())
    results = graph.appendNode(graph.create("prim::TupleConstruct", outputs)).output()
    graph.registerOutput(results.setType(torch.TupleType([value.type() for value in outputs])))
    return private.function_of_graph("node", graph)


class _Follower:
    def __init__(self) -> None:
        self.graph: Any = torch.Graph()
        self.known: dict[Any, Any] = {}  # For each value of the old graph.
        self._varying: dict[int, Tensor] = {}  # By address. Each is kept, so that no other takes that.

    def vary(self, tensor: Tensor) -> None:
        self._varying[tensor.untyped_storage().data_ptr()] = tensor

    def _varies(self, held: _Held) -> bool:
        is_tensor = isinstance(held.example, Tensor)
        return held.is_unsettled or (is_tensor and held.example.untyped_storage().data_ptr() in self._varying)

    def follow(self, block: Any) -> list:
        for node in block.nodes():
            results = self._results(node, [self.known[value] for value in node.inputs()])
            self.known.update(zip(node.outputs(), results, strict=True))
        return [self.known[value] for value in block.outputs()]

    def written(self, item: Any, kind: Any = None) -> Any:
        """As a value of the new graph. `kind` is a list's type."""
        if isinstance(item, _Held):
            return item.value
        if not isinstance(item, list | tuple):
            return self.graph.insertConstant(item)
        items = [self.written(inner) for inner in item]
        if isinstance(item, tuple):
            return self._added("prim::TupleConstruct", items, torch.TupleType([x.type() for x in items]))
        kind = kind.getElementType() if isinstance(kind, torch.OptionalType) else kind
        return self._added("prim::ListConstruct", items, kind or torch.ListType(items[0].type()))

    def _added(self, operator: str, operands: list, kind: Any) -> Any:
        return self.graph.appendNode(self.graph.create(operator, operands)).output().setType(kind)

    def _constant(self, item: Any) -> Any:
        return _Held(self.graph.insertConstant(item), item) if isinstance(item, Tensor) else item

    def _sizes(self, tensor: _Held) -> list[_Held]:
        return [
            _Held(
                self._added("aten::size", [tensor.value, self.written(dim)], torch.IntType.get()),
                size,
                tensor.is_unsettled,
            )
            for dim, size in enumerate(tensor.example.shape)
        ]

    def _results(self, node: Any, operands: list) -> Sequence:
        kind = node.kind()
        if kind == "prim::Constant" and isinstance(node.output().type(), torch.TensorType):
            # Copied, since Python sees a plain number in a tensor that stands for one.
            copy = self.graph.appendNode(self.graph.createClone(node, self.known.__getitem__)).output()
            return [_Held(copy, torch.as_tensor(copy.toIValue()).clone())]
        if kind == "prim::Constant":
            return [_mapped(self._constant, node.output().toIValue())]
        if kind == "prim::If":
            return self.follow(list(node.blocks())[not _settled(operands[0], "a branch")])
        if kind == "prim::Loop":
            return self._unrolled(node, *operands)
        if kind in _ON_ANYTHING:
            return _ON_ANYTHING[kind](*operands)
        if kind in _ON_CONTAINERS and isinstance(operands[0], list | tuple | dict):
            keys = 1 + (len(operands) if kind == "aten::slice" else kind in _TAKE_AN_INDEX)
            operands[1:keys] = (_settled(key, "an index") for key in operands[1:keys])
            return [_ON_CONTAINERS[kind](*operands)][: node.outputsSize()]
        if kind in ("aten::size", "aten::len") and len(operands) == 1 and isinstance(operands[0], _Held):
            sizes = self._sizes(operands[0])
            return [sizes] if kind == "aten::size" else sizes[:1]
        changes_container = "!)" in node.schema() and isinstance(operands[0], list | dict)
        is_operator = node.schema() != "(no schema)" or kind == "prim::isinstance"
        if not is_operator or (changes_container and not kind.startswith("aten::_foreach")):
            raise scripted_logic(kind)
        return self._computed(node, operands)

    def _unrolled(self, node: Any, most: Any, goes_on: Any, *carried: Any) -> Sequence:
        [body], trip = node.blocks(), 0
        while trip < _settled(most, "a loop") and _settled(goes_on, "a loop"):
            self.known.update(zip(body.inputs(), (trip, *carried), strict=True))
            goes_on, *following = self.follow(body)
            carried, trip = tuple(following), trip + 1
        return carried

    def _computed(self, node: Any, operands: list) -> Sequence:
        run, distinct = alone(node), [self.known[value] for value in dict.fromkeys(node.inputs())]
        held, is_measure = list(_held_in(operands)), node.kind() in _MEASURES
        tensors = [x for x in held if isinstance(x.example, Tensor)]
        varies = any(map(self._varies, held)) or node.isNondeterministic()
        reads_data = bool(tensors) and not is_measure and self._reads_data(run, distinct)
        results = run(*_mapped(_example, distinct))
        gives_tensors = any("Tensor" in value.type().annotation_str for value in node.outputs())
        if not (gives_tensors or is_measure or reads_data):  # Such as a tensor's type or rank.
            held = [x for x in held if x not in tensors]
        is_unsettled = any(x.is_unsettled for x in held) or (varies and reads_data)
        is_computed = all(type(x) in (int, float) or (type(x) is bool and is_unsettled) for x in results)
        if not gives_tensors and not (held and is_computed):
            if is_unsettled:
                raise scripted_logic(f"an {node.kind()} that depends on data")
            return results

        def outcome(value: Any, example: Any) -> Any:
            if isinstance(example, list):
                unpacked = self.graph.appendNode(self.graph.create("prim::ListUnpack", [value], len(example)))
                return list(map(outcome, unpacked.outputs(), example))
            if isinstance(example, Tensor) and varies:
                self.vary(example)
            for operand in tensors:
                if operand.example is example and "!)" in node.schema():
                    operand.value = value
                    return operand
            is_scalar = isinstance(example, Tensor) and not example.dim()
            return _Held(value, example, is_unsettled and (not is_scalar or node.kind() == "aten::squeeze"))

        given = {value: self.written(self.known[value], value.type()) for value in node.inputs()}
        clone = self.graph.appendNode(self.graph.createClone(node, given.__getitem__))
        return list(map(outcome, clone.outputs(), results))

    @staticmethod
    def _reads_data(run: Callable[..., tuple], operands: list) -> bool:
        try:
            run(*_mapped(_without_data, operands))
        except RuntimeError:
            return True
        return False


def specialized(graph: Any, arguments: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
    """`graph` takes the arguments and then the weights, and returns a tuple of tensors."""
    follower = _Follower()
    for index, (value, tensor) in enumerate(zip(graph.inputs(), (*arguments, *weights), strict=True)):
        held = follower.known[value] = _Held(follower.graph.addInput().setType(value.type()), tensor.clone())
        if index < len(arguments):
            follower.vary(held.example)
    with torch.jit.optimized_execution(False):
        [results] = follower.follow(graph)
    follower.graph.registerOutput(follower.written(results))
    return follower.graph
