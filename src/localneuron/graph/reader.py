"""Read a StableHLO module into a graph, with calls inlined, tuples flattened and operators canonical."""

import math
import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from localneuron.errors import NotBuiltError, Source
from localneuron.graph import ops
from localneuron.graph.attributes import ConvDims, DotDims, GatherDims, Literal, Raw, ScatterDims
from localneuron.graph.ir import Graph, Node
from localneuron.graph.mlir import UnreadableGraphError, ir
from localneuron.graph.printer import MARK_PREFIX, RANK_TABLES, SCOPE_SEPARATOR
from localneuron.graph.rewrite import attribute_to
from localneuron.graph.types import NUMPY_TYPES, TensorType, is_complex, is_float, is_narrow_float

_COMBINERS = frozenset({"add", "and", "maximum", "minimum", "multiply", "or"})
_COMBINING = frozenset({"all_reduce", "reduce", "reduce_scatter", "reduce_window", "scatter"})
_DIMENSION_NUMBERS = {kind.mnemonic: kind for kind in (DotDims, GatherDims, ScatterDims)}
# Hints to other back ends. The device's precision comes from the compiler's flags alone.
_IGNORED_ATTRIBUTES = frozenset(
    {"algorithm", "indices_are_sorted", "precision_config", "result_accuracy", "unique_indices"}
)
_RENAMED = {"topk": "top_k"}

Locator = Callable[[str], Source | None]


class DynamicShapeError(ValueError):
    """The module has a tensor whose shape is not fixed."""


class UnknownTypeError(NotBuiltError):
    """The module has a type that a graph cannot hold."""

    dtype = ""  # Of the elements, if it is a tensor.


def read(module: ir.Module, locate: Locator | None = None) -> Graph:
    """Read `module`. `locate` converts a location's text to a source, where locations are not lines."""
    functions = {
        op.attributes["sym_name"].value: op for op in module.body if op.OPERATION_NAME == "func.func"
    }
    if "main" not in functions:
        raise UnreadableGraphError("the module has no entry function")
    block = functions["main"].regions[0].blocks[0]
    arguments = [_parameters(argument.type) for argument in block.arguments]
    outputs = _Reader(functions, locate or _source).block(block, arguments, {})
    return Graph(_flatten(arguments), _flatten(outputs))


def _flatten(values: list) -> Iterator[Node]:
    for value in values:
        yield from _flatten(value) if isinstance(value, list) else (value,)


def _parameters(type: Any) -> Node | list:
    if isinstance(type, ir.TupleType):
        return [_parameters(type.get_type(i)) for i in range(type.num_types)]
    return ops.parameter(_tensor_type(str(type)))


def _tensor_type(text: str) -> TensorType:
    if "?" in text or "*" in text:
        raise DynamicShapeError(text)
    match = re.fullmatch(r"tensor<((?:\d+x)*)(.+)>", text)
    if not match or match[2] not in NUMPY_TYPES:
        error = UnknownTypeError(f"Values of type {text} are not built", cause="the graph has such a value")
        error.dtype = match[2] if match else ""
        raise error
    return TensorType(tuple(int(size) for size in match[1].split("x")[:-1]), match[2])


def _integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"-?\d+", text)))


def _dense(text: str) -> tuple[np.ndarray, TensorType]:
    """The elements of a `dense<...>` attribute, flat (just one for a splat), and its type."""
    body, _, type_text = text.removeprefix("dense<").rpartition("> : ")
    type = _tensor_type(type_text)
    dtype = NUMPY_TYPES[type.dtype]
    if body.startswith('"'):
        data = np.frombuffer(bytes.fromhex(body[3:-1]), np.uint8)
        if type.dtype == "i1" and data.size != type.size:
            data = np.unpackbits(data, count=type.size, bitorder="little")
        return data.view(dtype), type
    words = re.findall(r"[^\[\](),\s]+", body)
    if type.dtype == "i1":
        return np.array([word == "true" for word in words], dtype), type
    if not is_float(type.dtype) and not is_complex(type.dtype):
        return np.array([int(word) for word in words], dtype), type
    part = np.finfo(dtype).dtype if is_complex(type.dtype) else dtype
    bits = f"u{part.itemsize}"
    numbers = [np.array(int(w, 16), bits).view(part) if w[:2] == "0x" else float(w) for w in words]
    return np.array(numbers, part).view(dtype), type


def _value_text(constant: Any) -> str:
    if "complex" not in str(constant.results[0].type):
        return str(constant.attributes["value"])
    # The bindings have no class for such an attribute.
    return "dense<" + constant.get_asm(use_local_scope=True).partition("dense<")[2].strip()


def _conv_dims(text: str) -> ConvDims:
    def positions(labels: str, first_two: str) -> tuple[int, ...]:
        names = labels.split(", ")
        return tuple(names.index(name) for name in [*first_two, *map(str, range(len(names) - 2))])

    return ConvDims(*map(positions, re.findall(r"\[(.*?)\]", text), ("bf", "oi", "bf")))


def _attribute(name: str, attribute: Any) -> Any:
    if isinstance(attribute, ir.StringAttr | ir.BoolAttr):
        return attribute.value
    text = str(attribute)
    if name == "comparison_direction":
        return text[-3:-1]
    if name == "padding":
        values, type = _dense(text)
        return tuple(map(tuple, np.resize(values, type.shape).tolist()))
    if name in RANK_TABLES:
        if not text.startswith("dense<"):
            raise NotBuiltError(
                "A collective whose groups are a mesh's axes is not built",
                fix='Lower it after jax.config.update("jax_use_rgv3", False).',
            )
        values, type = _dense(text)
        return tuple(tuple(r for r in row if r >= 0) for row in np.resize(values, type.shape).tolist())
    if text.startswith("array<i64"):
        return _integers(text[len("array<i64") :])
    if re.fullmatch(r"-?\d+ : i(64|32)", text) and text.endswith("i32") == name.endswith("_bits"):
        return _integers(text)[0]
    if text.startswith("#stablehlo.conv<"):
        return _conv_dims(text)
    match = re.fullmatch(r"#stablehlo\.(\w+)<(.*)>", text)
    if match and match[1] in _DIMENSION_NUMBERS:
        pairs = re.findall(r"(\w+) = (\[.*?\]|\d+)", match[2])
        fields: dict[str, Any] = {field: _integers(v) if v[0] == "[" else int(v) for field, v in pairs}
        return _DIMENSION_NUMBERS[match[1]](**fields)
    return Raw(text)


def _unquoted(text: str) -> str:
    raw = re.sub(rb"\\([0-9A-F]{2}|\\)", _unescape, text.encode())
    return raw.decode(errors="replace")


def _unescape(match: re.Match[bytes]) -> bytes:
    return b"\\" if match[1] == b"\\" else bytes.fromhex(match[1].decode())


def _source(location: str) -> Source | None:
    place = re.search(r'"([^"]*)":(\d+):', location)
    if not place or place[1] == "-":  # MLIR gives an operator with no location its place in the text.
        return None
    name = re.match(r'loc\("([^"]*)"\(', location)
    module, _, operator = _unquoted(name[1] if name else "").rpartition(SCOPE_SEPARATOR)
    return Source(_unquoted(place[1]), int(place[2]), module, operator)


def combiner_of(region: Graph) -> str | None:
    if len(region.inputs) != 2 or len(region.outputs) != 1:
        return None
    (result,) = region.outputs
    if result is region.inputs[1]:
        return "replace"
    return result.op if result.op in _COMBINERS and set(result.operands) == set(region.inputs) else None


class _Captures(dict):
    """The outer values that an operator's regions use. Each becomes a new parameter of the regions."""

    def __init__(self, outer: Any) -> None:
        self.outer = outer
        self.operands: list[Node] = []

    def __missing__(self, value: Any) -> Node:
        node = self.outer[value]
        if node.op == "constant":
            return node.clone(())
        self.operands.append(node)
        self[value] = parameter = ops.parameter(node.type)
        return parameter


class _Reader:
    def __init__(self, functions: dict[str, Any], locate: Locator) -> None:
        self._functions, self._locate = functions, locate
        self._sources: dict[str, Source | None] = {}

    def block(self, block: Any, arguments: list, outer: Any) -> list:
        values = ChainMap(dict(zip(block.arguments, arguments, strict=True)), outer)
        *body, terminator = (op.operation for op in block.operations)
        for op in body:
            results = self._operator(op, [values[operand] for operand in op.operands], values)
            location = str(op.location)
            if location not in self._sources:
                self._sources[location] = self._locate(location)
            attribute_to(self._sources[location], _flatten(results))
            values.update(zip(op.results, results, strict=True))
        return [values[operand] for operand in terminator.operands]

    def _operator(self, op: Any, operands: list, values: Any) -> list:
        name = op.name.partition(".")[2]
        match name:
            case "call" | "composite":
                callee = op.attributes["callee" if name == "call" else "decomposition"].value
                return self.block(self._functions[callee].regions[0].blocks[0], operands, {})
            case "tuple":
                return [operands]
            case "get_tuple_element":
                return [operands[0][op.attributes["index"].value]]
            case "optimization_barrier":
                return [ops.optimization_barrier(x) if isinstance(x, Node) else x for x in operands]
            case "constant":
                return [constant(*_dense(_value_text(op)))]
        attrs = {
            key: _attribute(key, op.attributes[key])
            for key in op.attributes
            if key not in _IGNORED_ATTRIBUTES and ("." not in key or key.startswith(MARK_PREFIX))
        }
        if name == "custom_call" and attrs["call_target_name"].startswith("mhlo."):
            name = attrs["call_target_name"].removeprefix("mhlo.")
            given = op.attributes.get("mhlo.attributes", ())
            attrs = {entry.name: _attribute(entry.name, entry.attr) for entry in given}
        packed = len(op.results) == 1 and isinstance(op.results[0].type, ir.TupleType)
        types = tuple(node.type for node in _flatten([_parameters(result.type) for result in op.results]))
        regions, captured = self._regions(op, values)
        if captured:
            attrs["captures"] = len(captured)
        result_type = types[0] if len(types) == 1 else types
        node = Node(_RENAMED.get(name, name), [*_flatten(operands), *captured], result_type, attrs, regions)
        results = canonical(node)
        return [results] if packed else results

    def _regions(self, op: Any, values: Any) -> tuple[tuple[Graph, ...], list[Node]]:
        captures = _Captures(values)
        bodies = []
        for region in op.regions:
            arguments = [_parameters(argument.type) for argument in region.blocks[0].arguments]
            bodies.append((arguments, self.block(region.blocks[0], arguments, captures)))
        graphs = (Graph([*_flatten(ins), *captures.values()], _flatten(outs)) for ins, outs in bodies)
        return tuple(graphs), captures.operands


def constant(elements: np.ndarray, type: TensorType) -> Node:
    """Make a constant from its flat elements. If all are the same, it is a broadcast of the first."""
    data, first = elements.tobytes(), elements[:1]
    if data and data == first.tobytes() * elements.size:
        return ops.broadcast_in_dim(ops.literal(first.reshape(())), type.shape, ())
    return Node("constant", (), type, {"value": Literal(type, data)})


# What `canonical` rebuilds.
NORMALIZED = frozenset("broadcast clamp convolution dot exp2 fma log2 reduce_window select top_k".split())


def _expanded(node: Node) -> Node:
    """Write one of StableHLO's newest operators in terms of those that the device's compiler takes."""
    x, *others = (ops.convert(x, "f32") if is_narrow_float(x.dtype) else x for x in node.operands)
    if node.op == "fma":
        return ops.convert(x * others[0] + others[1], node.dtype)
    result = ops.exp(x * math.log(2)) if node.op == "exp2" else ops.log(x) / math.log(2)
    return ops.convert(result, node.dtype)


def canonical(node: Node) -> list[Node]:
    """Rebuild `node` as `ops` would build it, so that passes see only one form of each operator."""
    attrs = dict(node.attrs)
    match node.op:
        case "dot":
            x, y = node.operands
            return [ops.dot_general(x, y, DotDims((), (), (x.rank - 1,), (0,)), node.dtype)]
        case "fma" | "exp2" | "log2":
            return [_expanded(node)]
        case "broadcast":
            return [ops.broadcast_to(node.operands[0], node.shape)]
        case "clamp":
            low, x, high = node.operands
            return [ops.clamp(x, low, high)]
        case "select":
            return [ops.select(*node.operands)]
        case "top_k" if not attrs.get("largest", True):
            flip = Node.__neg__ if is_float(node.operands[0].dtype) else Node.__invert__
            values, indices = ops.top_k(flip(node.operands[0]), attrs["k"])
            return [flip(values), indices]
        case "top_k":
            attrs = {"k": attrs["k"]}
        case "convolution":
            spatial = node.rank - 2
            ones = dict.fromkeys(("window_strides", "lhs_dilation", "rhs_dilation"), (1,) * spatial)
            attrs = {**ones, "padding": ((0, 0),) * spatial, **attrs}
            if "true" not in str(attrs.get("window_reversal")):
                attrs.pop("window_reversal", None)
        case "reduce_window":
            rank = node.operands[0].rank
            ones = dict.fromkeys(("window_strides", "window_dilations"), (1,) * rank)
            attrs = {**ones, "padding": ((0, 0),) * rank, **attrs}
            if set(attrs.get("base_dilations", ())) <= {1}:
                attrs.pop("base_dilations", None)
    regions = node.regions
    if node.op in _COMBINING and regions and (combiner := combiner_of(regions[0])):
        attrs["combiner"], regions = combiner, ()
    return Node(node.op, node.operands, node.type, attrs, regions).results()
