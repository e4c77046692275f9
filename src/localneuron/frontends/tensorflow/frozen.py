"""A frozen TensorFlow graph, whose variables have become data. Tracing partitions and compiles this."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from localneuron import differences
from localneuron.errors import DeviceValueError, Source, is_internal, user_source
from localneuron.frontends.tensorflow import private
from localneuron.frontends.tensorflow.private import GraphDef, NodeDef, tf

LOOKUP_TABLE = differences.NotBuilt(
    "Tracing a TensorFlow model that holds a lookup table",
    "Tracing turns variables into constants, and a table is no variable. Apply it before the traced model.",
)

_LARGEST_LITERAL = 8  # Elements. Sizes and ranges are computed from such floats, so XLA must see them.
_SHAPE_QUERIES: dict[str, Callable[[list[int]], Any]] = {"Shape": list, "Rank": len, "Size": np.prod}
_EFFECTS = frozenset({"Assert", "If", "PrintV2"})  # These are kept although nothing reads their results.
_WRITES = ("Assign", "ResourceApply", "ResourceScatter", "ResourceStridedSliceAssign")

_copies = itertools.count()


def all_nodes(graph_def: GraphDef) -> list[NodeDef]:
    return [*graph_def.node, *(node for function in graph_def.library.function for node in function.node_def)]


def functions_of(node: NodeDef) -> list[Any]:
    """The references to the functions that `node` calls."""
    return [f for value in node.attr.values() for f in (value.func, *value.list.func) if f.name]


def node_of(tensor: str) -> str:
    return tensor.partition(":")[0]


def tensor_named(name: str) -> str:
    return name if ":" in name else f"{name}:0"


def placeholder(name: str, spec: Any) -> NodeDef:
    node = NodeDef(name=name, op="Placeholder")
    node.attr["dtype"].type = spec.dtype.as_datatype_enum
    node.attr["shape"].shape.CopyFrom(spec.shape.as_proto())
    return node


def constant(name: str, value: Any, dtype: Any) -> NodeDef:
    node = NodeDef(name=name, op="Const")
    node.attr["dtype"].type = dtype.as_datatype_enum
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, dtype))
    return node


@dataclass
class FrozenGraph:
    """A graph whose weights are placeholders with data. Edges are full names, such as `dense/MatMul:0`."""

    nodes: dict[str, NodeDef]  # Each comes after its operands.
    inputs: list[str]
    outputs: list[str]
    weights: dict[str, np.ndarray]
    library: Any  # The bodies of its loops and branches.
    versions: Any
    specs: dict[str, Any] = field(default_factory=dict)  # By tensor.
    sources: dict[str, Source] = field(default_factory=dict)  # By node.

    def graph_def(self) -> GraphDef:
        """Export the graph. Its functions get new names, because all models in a process share one table."""
        graph_def = GraphDef(node=self.nodes.values(), library=self.library, versions=self.versions)
        del graph_def.library.gradient[:]
        signatures = [function.signature for function in graph_def.library.function]
        renamed = {each.name: f"{each.name}_copy{next(_copies)}" for each in signatures}
        for signature in signatures:
            signature.name = renamed[signature.name]
        for node in all_nodes(graph_def):
            node.op = renamed.get(node.op, node.op)
            for called in functions_of(node):
                called.name = renamed.get(called.name, called.name)
        return graph_def

    def used_results(self) -> dict[str, list[str]]:
        """For each node, those of its results that something reads."""
        results: dict[str, list[str]] = {name: [] for name in self.nodes}
        for tensor in dict.fromkeys(
            [*self.outputs, *(x for node in self.nodes.values() for x in node.input)]
        ):
            results[node_of(tensor)].append(tensor)
        return results

    def source_of(self, name: str) -> Source:
        place = self.sources.get(name) or user_source() or Source("", 0)
        return place._replace(module=name, operator=self.nodes[name].op)

    def rewire(self, replacement: Mapping[str, str]) -> None:
        for node in self.nodes.values():
            node.input[:] = [replacement.get(x, x) for x in node.input]
        self.outputs = [replacement.get(x, x) for x in self.outputs]

    def prune(self) -> None:
        """Drop the nodes that nothing needs, and restore topological order."""
        effects = (name for name, node in self.nodes.items() if node.op in _EFFECTS)
        self.nodes = _ordered(self.nodes, [*map(node_of, self.inputs + self.outputs), *effects])
        self.weights = {name: array for name, array in self.weights.items() if name in self.nodes}


def _ordered(nodes: Mapping[str, NodeDef], roots: Sequence[str]) -> dict[str, NodeDef]:
    done: dict[str, NodeDef] = {}
    entered, pending = set[str](), [(name, False) for name in reversed(roots)]
    while pending:
        name, is_ready = pending.pop()
        if is_ready:
            done[name] = nodes[name]
        elif name not in nodes:
            raise ValueError(f"it has no node named {name!r}")
        elif name not in entered:
            entered.add(name)
            pending += [(name, True), *((node_of(x), False) for x in reversed(nodes[name].input))]
        elif name not in done:
            raise ValueError(f"the node {name!r} depends on itself, as only TensorFlow 1's loops do")
    return done


def from_graph_def(graph_def: GraphDef, inputs: Mapping[str, Any], outputs: Sequence[str]) -> FrozenGraph:
    """Freeze a GraphDef. `inputs` has each input node's spec. An invalid graph raises ValueError."""
    nodes, weights = dict[str, NodeDef](), dict[str, np.ndarray]()
    for node in graph_def.node:
        if node.name in inputs:
            nodes[node.name] = placeholder(node.name, inputs[node.name])
        elif node.op == "Const" and _is_weight(node.attr["value"].tensor):
            array = weights[node.name] = tf.make_ndarray(node.attr["value"].tensor)
            nodes[node.name] = placeholder(node.name, tf.TensorSpec(array.shape, array.dtype))
        else:
            operands = [tensor_named(x) for x in node.input if not x.startswith("^")]
            attrs = {key: value for key, value in node.attr.items() if key != "_class"}
            nodes[node.name] = NodeDef(name=node.name, op=node.op, input=operands, attr=attrs)
    # Copied, so that nothing keeps the weights' protobuf alive.
    rest = GraphDef(library=graph_def.library, versions=graph_def.versions)
    ends = list(map(tensor_named, inputs)), list(map(tensor_named, outputs))
    frozen = FrozenGraph(nodes, *ends, weights, rest.library, rest.versions)
    frozen.prune()
    _infer_shapes(frozen)
    _simplify(frozen)
    return frozen


def _is_weight(tensor: Any) -> bool:
    dtype, size = tf.as_dtype(tensor.dtype), tf.TensorShape(tensor.tensor_shape).num_elements() or 0
    return size > _LARGEST_LITERAL and (dtype.is_floating or dtype in (tf.int8, tf.uint8))


def _infer_shapes(frozen: FrozenGraph) -> None:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen.graph_def(), name="")
    results = (x for operation in graph.get_operations() for x in operation.outputs)
    frozen.specs = {x.name: tf.TensorSpec(x.shape, x.dtype) for x in results}
    if missing := [x for x in frozen.outputs if x not in frozen.specs]:
        raise ValueError(f"it has no tensor named {missing[0]!r}")


def _simplify(frozen: FrozenGraph) -> None:
    """Bypass identities, and make constants of known shapes, which then need not cross to a core."""
    bypass: dict[str, str] = {}
    for name, node in frozen.nodes.items():
        if node.op in ("Identity", "IdentityN", "PlaceholderWithDefault"):
            bypass |= {f"{name}:{i}": bypass.get(x, x) for i, x in enumerate(node.input)}
        elif node.op in _SHAPE_QUERIES and (shape := frozen.specs[node.input[0]].shape).is_fully_defined():
            dtype = frozen.specs[f"{name}:0"].dtype
            value = np.array(_SHAPE_QUERIES[node.op](shape.as_list()), dtype.as_numpy_dtype)
            frozen.nodes[name] = constant(name, value, dtype)
    frozen.rewire(bypass)
    frozen.prune()


def from_function(function: Any) -> FrozenGraph:
    """Freeze a concrete function."""
    inlined, graph = private.inlined(function), function.graph
    for node in inlined.graph_def.node:
        if node.op.startswith(_WRITES):
            raise DeviceValueError(
                f"The node {node.name} ({node.op}) writes to a variable",
                cause="a traced model is for inference only, and its variables become constants",
                fix="Call the model with training=False, and pass any state in and out.",
            )
    given = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    inputs = {x.op.name: tf.TensorSpec(x.shape, x.dtype) for x in given}
    frozen = from_graph_def(private.with_constants(inlined), inputs, [x.name for x in function.outputs])
    if unfed := unfed_placeholders(frozen):
        raise LOOKUP_TABLE.error(
            "Tracing a model that holds a resource other than a variable is not built",
            cause=f"{unfed[0]} is one, such as a lookup table",
            fix="Apply that layer before the traced model.",
        )
    for operation in graph.get_operations():
        if operation.name in frozen.nodes:
            frames = (
                frame for frame in reversed(list(operation.traceback)) if not is_internal(frame.filename)
            )
            if frame := next(frames, None):
                frozen.sources[operation.name] = Source(frame.filename, frame.lineno)
    return frozen


def unfed_placeholders(frozen: FrozenGraph) -> list[str]:
    fed = {*frozen.weights, *map(node_of, frozen.inputs)}
    return [name for name, node in frozen.nodes.items() if node.op == "Placeholder" and name not in fed]
