"""Flatten a traced TorchScript graph to a plain list of operators.

Fused layers, autograd functions and calls are inlined. Scripted code is _specialize to the path that the
example takes, so the result has no branch, loop or container, and each read follows the last write.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences
from localneuron.errors import NotBuiltError
from localneuron.frontends.torch import private
from localneuron.frontends.torch.tracing.operators import bindings_in

COMPILED_PART = differences.NotBuilt(
    "`analyze` or the partitioner on a model with a part that is compiled",
    "That part's operators are inside its NEFF. Pass the original model.",
)


@contextmanager
def without_fused_layers() -> Iterator[None]:
    """Turn off the CPU fast path, under which a layer such as `nn.TransformerEncoderLayer` is one node."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def open_script_modules(modules: Sequence[tuple[str, nn.Module]]) -> None:
    """Replace each ScriptModule's `forward` by a function that can be traced. `swapped_tensors` undoes it."""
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
            raise unsupported_script("attributes that change, or are objects") from None


def flat_graph(traced: Any, arguments: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
    """Return the traced function's graph, with every call inlined."""
    graph = traced.inlined_graph
    _inline_autograd_functions(graph)
    calls = (traced.graph.findNode(f"prim::Call{kind}") for kind in ("Function", "Method"))
    return _specialize(graph, arguments, weights) if any(calls) else graph


def _replace_uses(old: Sequence[Any], new: Sequence[Any]) -> None:
    for value, replacement in zip(old, new, strict=True):
        value.replaceAllUsesWith(replacement)


def _inline_autograd_functions(graph: Any) -> None:
    """Inline each custom autograd function, whose `forward` the tracer keeps as a subgraph."""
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


# Operators that only move a container's items. They are evaluated here, on Python's containers.
_CONTAINER_OPS: dict[str, Callable[..., Any]] = {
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
_INDEXED_OPS = "aten::__getitem__ aten::_set_item aten::insert aten::pop prim::TupleIndex".split()
_STRUCTURAL_OPS: dict[str, Callable[..., Any]] = {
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
_SIZE_QUERIES = "aten::size", "aten::numel", "aten::stride"


def unsupported_script(what: str) -> NotBuiltError:
    return NotBuiltError(
        f"A graph with {what} cannot be analyzed or partitioned",
        cause="it comes from scripted code, which is followed only along a path that no input can change",
        fix="Pass the Python model, or the result of torch.jit.trace.",
    )


@dataclass(eq=False)
class _Symbol:
    """A tensor or a number that the new graph computes. Every other value is a constant or a container."""

    value: Any
    example: Any
    is_dynamic: bool = False  # Whether data can change the number, or the tensor's sizes.


def _symbols_in(item: Any) -> Iterator[_Symbol]:
    if isinstance(item, _Symbol):
        yield item
    elif isinstance(item, list | tuple | dict):
        for inner in item.values() if isinstance(item, dict) else item:
            yield from _symbols_in(inner)


def _mapped(function: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _mapped(function, inner) for key, inner in item.items()}
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(_mapped(function, inner) for inner in item)
    return function(item)


def _example(item: Any) -> Any:
    return item.example if isinstance(item, _Symbol) else item


def _on_meta(item: Any) -> Any:
    if isinstance(example := _example(item), Tensor):
        return example.to("meta")
    return torch.device("meta") if isinstance(example, torch.device) else example


def _static(item: Any, what: str) -> Any:
    if isinstance(item, _Symbol) and item.is_dynamic:
        raise unsupported_script(f"{what} that depends on data")
    return _example(item)


def copy_nodes(inputs: Iterable[Any], nodes: Iterable[Any], keep_shapes: bool) -> tuple[Any, dict[Any, Any]]:
    """Copy nodes into a new graph. Returns it, and the copy of each value."""
    graph: Any = torch.Graph()
    copies = {}
    for value in inputs:
        copies[value] = graph.addInput().setType(value.type())
    for node in nodes:
        clone = graph.appendNode(graph.createClone(node, copies.__getitem__))
        copies.update(zip(node.outputs(), clone.outputs(), strict=True))
    for copy in () if keep_shapes else copies.values():
        if isinstance(copy.type(), torch.TensorType):
            copy.setType(torch.TensorType.get())
    return graph, copies


def script_function(name: str, inputs: Iterable[Any], nodes: Iterable[Any], outputs: Iterable[Any]) -> Any:
    """Make a ScriptFunction that runs `nodes` on tensors of any size, and returns a tuple."""
    graph, copies = copy_nodes(inputs, nodes, keep_shapes=False)
    results = graph.appendNode(graph.create("prim::TupleConstruct", [copies[value] for value in outputs]))
    graph.registerOutput(results.output().setType(torch.TupleType([x.type() for x in results.inputs()])))
    return private.function_of_graph(name, graph)


def node_function(node: Any) -> Callable[..., tuple]:
    """Make a function that runs one node. It takes each distinct operand once."""
    return script_function("node", dict.fromkeys(node.inputs()), [node], node.outputs())


class _Specializer:
    """Interprets a TorchScript graph on the example, and emits the operators that run into a new graph."""

    def __init__(self) -> None:
        self.graph: Any = torch.Graph()
        self.known: dict[Any, Any] = {}  # For each value of the old graph.
        self._varying: dict[int, Tensor] = {}  # By address. Keeping each stops its address from being reused.

    def mark_varying(self, tensor: Tensor) -> None:
        self._varying[tensor.untyped_storage().data_ptr()] = tensor

    def _varies(self, symbol: _Symbol) -> bool:
        is_tensor = isinstance(symbol.example, Tensor)
        return symbol.is_dynamic or (
            is_tensor and symbol.example.untyped_storage().data_ptr() in self._varying
        )

    def run_block(self, block: Any) -> list:
        for node in block.nodes():
            results = self._results(node, [self.known[value] for value in node.inputs()])
            self.known.update(zip(node.outputs(), results, strict=True))
        return [self.known[value] for value in block.outputs()]

    def emit(self, item: Any, kind: Any = None) -> Any:
        """Return `item` as a value of the new graph. `kind` is the type of a list."""
        if isinstance(item, _Symbol):
            return item.value
        if not isinstance(item, list | tuple):
            return self.graph.insertConstant(item)
        items = [self.emit(inner) for inner in item]
        if isinstance(item, tuple):
            return self._append("prim::TupleConstruct", items, torch.TupleType([x.type() for x in items]))
        kind = kind.getElementType() if isinstance(kind, torch.OptionalType) else kind
        return self._append("prim::ListConstruct", items, kind or torch.ListType(items[0].type()))

    def _append(self, operator: str, operands: list, kind: Any) -> Any:
        return self.graph.appendNode(self.graph.create(operator, operands)).output().setType(kind)

    def _constant(self, item: Any) -> Any:
        return _Symbol(self.graph.insertConstant(item), item) if isinstance(item, Tensor) else item

    def _sizes(self, tensor: _Symbol) -> list[_Symbol]:
        return [
            _Symbol(
                self._append("aten::size", [tensor.value, self.emit(dim)], torch.IntType.get()),
                size,
                tensor.is_dynamic,
            )
            for dim, size in enumerate(tensor.example.shape)
        ]

    def _results(self, node: Any, operands: list) -> Sequence:
        kind = node.kind()
        if kind == "prim::Constant" and isinstance(node.output().type(), torch.TensorType):
            # Clone the node, because `toIValue` turns a wrapped scalar into a plain number.
            copy = self.graph.appendNode(self.graph.createClone(node, self.known.__getitem__)).output()
            return [_Symbol(copy, torch.as_tensor(copy.toIValue()).clone())]
        if kind == "prim::Constant":
            return [_mapped(self._constant, node.output().toIValue())]
        if kind == "prim::If":
            return self.run_block(list(node.blocks())[not _static(operands[0], "a branch")])
        if kind == "prim::Loop":
            return self._unroll(node, *operands)
        if kind in _STRUCTURAL_OPS:
            return _STRUCTURAL_OPS[kind](*operands)
        if kind in _CONTAINER_OPS and isinstance(operands[0], list | tuple | dict):
            keys = 1 + (len(operands) if kind == "aten::slice" else kind in _INDEXED_OPS)
            operands[1:keys] = (_static(key, "an index") for key in operands[1:keys])
            return [_CONTAINER_OPS[kind](*operands)][: node.outputsSize()]
        if kind in ("aten::size", "aten::len") and len(operands) == 1 and isinstance(operands[0], _Symbol):
            sizes = self._sizes(operands[0])
            return [sizes] if kind == "aten::size" else sizes[:1]
        changes_container = "!)" in node.schema() and isinstance(operands[0], list | dict)
        is_operator = node.schema() != "(no schema)" or kind == "prim::isinstance"
        if not is_operator or (changes_container and not kind.startswith("aten::_foreach")):
            raise unsupported_script(kind)
        return self._emit_operator(node, operands)

    def _unroll(self, node: Any, max_trips: Any, condition: Any, *carried: Any) -> Sequence:
        [body], trip = node.blocks(), 0
        while trip < _static(max_trips, "a loop") and _static(condition, "a loop"):
            self.known.update(zip(body.inputs(), (trip, *carried), strict=True))
            condition, *following = self.run_block(body)
            carried, trip = tuple(following), trip + 1
        return carried

    def _emit_operator(self, node: Any, operands: list) -> Sequence:
        run, distinct = node_function(node), [self.known[value] for value in dict.fromkeys(node.inputs())]
        symbols, is_size_query = list(_symbols_in(operands)), node.kind() in _SIZE_QUERIES
        tensors = [x for x in symbols if isinstance(x.example, Tensor)]
        varies = any(map(self._varies, symbols)) or node.isNondeterministic()
        reads_data = bool(tensors) and not is_size_query and self._reads_data(run, distinct)
        results = run(*_mapped(_example, distinct))
        gives_tensors = any("Tensor" in value.type().annotation_str for value in node.outputs())
        if not (gives_tensors or is_size_query or reads_data):  # Such as a tensor's type or rank.
            symbols = [x for x in symbols if x not in tensors]
        is_dynamic = any(x.is_dynamic for x in symbols) or (varies and reads_data)
        is_computed = all(type(x) in (int, float) or (type(x) is bool and is_dynamic) for x in results)
        if not gives_tensors and not (symbols and is_computed):
            if is_dynamic:
                raise unsupported_script(f"an {node.kind()} that depends on data")
            return results

        def outcome(value: Any, example: Any) -> Any:
            if isinstance(example, list):
                unpacked = self.graph.appendNode(self.graph.create("prim::ListUnpack", [value], len(example)))
                return list(map(outcome, unpacked.outputs(), example))
            if isinstance(example, Tensor) and varies:
                self.mark_varying(example)
            for operand in tensors:
                if operand.example is example and "!)" in node.schema():
                    operand.value = value
                    return operand
            is_scalar = isinstance(example, Tensor) and not example.dim()
            return _Symbol(value, example, is_dynamic and (not is_scalar or node.kind() == "aten::squeeze"))

        given = {value: self.emit(self.known[value], value.type()) for value in node.inputs()}
        clone = self.graph.appendNode(self.graph.createClone(node, given.__getitem__))
        return list(map(outcome, clone.outputs(), results))

    @staticmethod
    def _reads_data(run: Callable[..., tuple], operands: list) -> bool:
        try:
            run(*_mapped(_on_meta, operands))
        except RuntimeError:
            return True
        return False


def _specialize(graph: Any, arguments: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
    """Specialize a graph that takes the arguments and then the weights, and returns a tuple of tensors."""
    specializer = _Specializer()
    for index, (value, tensor) in enumerate(zip(graph.inputs(), (*arguments, *weights), strict=True)):
        symbol = specializer.known[value] = _Symbol(
            specializer.graph.addInput().setType(value.type()), tensor.clone()
        )
        if index < len(arguments):
            specializer.mark_varying(symbol.example)
    with torch.jit.optimized_execution(False):
        [results] = specializer.run_block(graph)
    specializer.graph.registerOutput(specializer.emit(results))
    return specializer.graph
