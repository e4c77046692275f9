"""Find the gathers and scatters whose indices are known at compile time, and out of range."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from localneuron.graph import ops
from localneuron.graph.ir import Node, reachable
from localneuron.graph.types import NUMPY_TYPES, is_integer

_MOST_ELEMENTS, _MOST_NODES = 2**20, 64
_COMPARISONS = {"LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal}
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "select": np.where,
}
_KEEPS_VALUES = ("broadcast_in_dim", "reshape", "transpose")


class Overrun(NamedTuple):
    lowest: int
    highest: int
    allowed: int  # Indices must be below this.
    counts: bool  # The indices come from an iota.
    is_plain: bool  # They are the iota itself.


def _computed(node: Node, values: list[np.ndarray]) -> np.ndarray | None:
    attrs = node.attrs
    match node.op:
        case "constant":
            return attrs["value"].array
        case "iota":
            return np.broadcast_to(np.indices(node.shape, sparse=True)[attrs["iota_dimension"]], node.shape)
        case "convert":
            return values[0]
        case "reshape":
            return values[0].reshape(node.shape)
        case "broadcast_in_dim":
            dims = attrs["broadcast_dimensions"]
            sizes = dict(zip(dims, values[0].shape, strict=True))
            ordered = values[0].transpose(np.argsort(dims))
            return np.broadcast_to(ordered.reshape([sizes.get(d, 1) for d in range(node.rank)]), node.shape)
        case "slice":
            bounds = attrs["start_indices"], attrs["limit_indices"], attrs["strides"]
            return values[0][tuple(map(slice, *bounds))]
        case "compare" if attrs["comparison_direction"] in _COMPARISONS:
            return _COMPARISONS[attrs["comparison_direction"]](*values)
    return _FUNCTIONS[node.op](*values) if node.op in _FUNCTIONS else None


def _value(root: Node, known: Mapping[Node, np.ndarray]) -> np.ndarray | None:
    """The value of a short calculation on constants, or else None."""
    values, budget = dict(known), iter(range(_MOST_NODES))

    def visit(node: Node) -> np.ndarray | None:
        if node in values:
            return values[node]
        if node.is_tuple or node.size > _MOST_ELEMENTS or next(budget, None) is None:
            return None
        operands = []
        for operand in node.operands:
            if (value := visit(operand)) is None:
                return None
            operands.append(value)
        with np.errstate(all="ignore"):
            if (result := _computed(node, operands)) is None:
                return None
            values[node] = np.asarray(result).astype(NUMPY_TYPES[node.dtype], copy=False)
        return values[node]

    return visit(root)


def _origin(x: Node) -> Node:
    while x.op in _KEEPS_VALUES or (
        x.op == "convert" and is_integer(x.operands[0].dtype) and x.dtype[-2:] in ("32", "64")
    ):
        x = x.operands[0]
    return x


def _components(indices: Node, vector_dim: int, count: int) -> Iterator[Node]:
    """The index for each of the `count` indexed dimensions."""
    if count == 1:
        yield indices
    elif indices.op == "concatenate" and (indices.attrs["dimension"], len(indices.operands)) == (
        vector_dim,
        count,
    ):
        yield from indices.operands
    else:
        yield from (ops.slice_dim(indices, vector_dim, i, i + 1) for i in range(count))


def overrun(node: Node, known: Mapping[Node, np.ndarray]) -> Overrun | None:
    """How a gather or scatter leaves its operand, if it is certain to. `known` has the weights' values."""
    indices, vector_dim, last = ops.index_bounds(node)
    for index, limit in (
        zip(_components(indices, vector_dim, len(last)), last, strict=True) if indices.size else ()
    ):
        origin = _origin(index)
        if origin.op == "iota":
            lowest, highest = 0, origin.shape[origin.attrs["iota_dimension"]] - 1
        elif (value := _value(origin, known)) is not None:
            lowest, highest = int(value.min()), int(value.max())
        else:
            continue
        if lowest < 0 or highest > limit:
            counts = any(x.op == "iota" for x in reachable([origin]))
            return Overrun(lowest, highest, limit + 1, counts, origin.op == "iota")
    return None
