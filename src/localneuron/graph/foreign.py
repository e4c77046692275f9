"""Normalise a graph from JAX or TensorFlow to the forms that our own front ends record."""

from functools import lru_cache

from localneuron.graph import mlir, ops, printer, reader
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import apply, rebuild, rewrite
from localneuron.graph.types import TensorType, is_complex, is_float, itemsize

_SPECIAL_FUNCTIONS = frozenset(
    "acos acosh asin asinh atan atanh bessel_i1e cosh digamma erf_inv erfc is_inf is_neg_inf is_pos_inf "
    "lgamma next_after polygamma sinh square zeta".split()
)
_ANNOTATIONS = frozenset({"LayoutConstraint", "Sharding", "annotate_device_placement"})
_ORDERINGS = {"LT": False, "LE": False, "GT": True, "GE": True}  # Whether the largest comes first.
_INT32_MIN = -(2**31)


def normalise(graph: Graph) -> Graph:
    """Drop annotations, inline branches whose condition is constant, and expand the special functions."""

    def rule(node: Node) -> Node | list[Node] | None:
        if (
            node.op in ("reshard", "sharding_constraint")
            or node.attrs.get("call_target_name") in _ANNOTATIONS
        ):
            return node.operands[0]
        if node.op == "set_dimension_size":  # The reader has refused every shape that is not fixed.
            return node.operands[0]
        if ops.is_kernel(node):  # Without the layouts and versions of the framework's calling convention.
            target, config = node.attrs["call_target_name"], node.attrs["backend_config"]
            return ops.custom_call(target, node.operands, node.result_types, config)
        if node.op in _SPECIAL_FUNCTIONS:
            types = tuple(x.type for x in node.operands)
            return apply(_special_function(node.op, types, node.type), node.operands)
        if node.op in ("case", "if") and (branch := _constant_branch(node)):
            return apply(normalise(branch), node.operands[1:])
        return None

    return rewrite(graph, rule)


@lru_cache(maxsize=256)
def _special_function(op: str, operands: tuple[TensorType, ...], result: TensorType) -> Graph:
    inputs = [ops.parameter(type) for type in operands]
    text = printer.to_text(Graph(inputs, [Node(op, inputs, result)])).replace("stablehlo.", "chlo.")
    return reader.read(mlir.without_chlo(mlir.parse(text)))


def _constant_branch(node: Node) -> Graph | None:
    index = 0 if len(node.regions) == 1 else ops.splat_value(node.operands[0])
    if index is None:
        return None
    if node.op == "if":
        return node.regions[0 if index else 1]
    return node.regions[int(index) if 0 <= index < len(node.regions) else -1]


def sort_as_top_k(node: Node) -> list[Node] | None:
    """Rewrite a sort as `top_k`, which is the device's only way to sort.

    Returns None unless the comparator orders one key that is computed from one operand.
    """
    (comparator,), operands = node.regions, node.operands
    (test,) = comparator.outputs
    descending = _ORDERINGS.get(test.attrs.get("comparison_direction", ""))
    if descending is None or "captures" in node.attrs or is_complex(operands[0].dtype):
        return None
    left, right = (Graph([p], [x]) for p, x in zip(comparator.inputs, test.operands, strict=False))
    if not all(map(_is_function_of_input, (left, right))):
        return None
    if not operands[0].size:
        return list(operands)
    shape = operands[0].shape
    dim = node.attrs.get("dimension", -1) % len(shape)
    key = _ordered_bits(_on_each_element(left, operands[0]))
    key = ops.move_dim(key if descending else ~key, dim, len(shape) - 1)
    order = ops.move_dim(ops.top_k(key, shape[dim])[1], len(shape) - 1, dim)
    indices = [order if d == dim else ops.iota(shape, d) for d in range(len(shape))]
    return [ops.gather(x, range(len(shape)), indices) for x in operands]


def _is_function_of_input(graph: Graph) -> bool:
    used = {x for node in graph.nodes for x in node.operands} | set(graph.outputs)
    elementwise = ops.ELEMENTWISE | {"bitcast_convert", "constant"}
    is_elementwise = all(node.op in elementwise for node in graph.nodes)
    return is_elementwise and {x for x in used if x.op == "parameter"} == set(graph.inputs)


def _on_each_element(scalar: Graph, x: Node) -> Node:
    def build(node: Node, operands: list[Node]) -> Node:
        if node.op == "constant":
            return ops.broadcast_to(node.clone(()), x.shape)
        return node.clone(operands, node.type._replace(shape=x.shape))

    return rebuild(scalar, [x], build)[0]


def _ordered_bits(x: Node) -> Node:
    """Map `x` to signed integers that sort in the same order."""
    if is_float(x.dtype):
        bits = ops.bitcast(ops.convert(x, "f32"), "i32")
        return ops.select(bits < 0, bits ^ ~_INT32_MIN, bits)
    if x.dtype.startswith("u") and itemsize(x.dtype) >= 4:
        return ops.bitcast(ops.convert(x, "ui32"), "i32") ^ _INT32_MIN
    return ops.convert(x, "i32")
