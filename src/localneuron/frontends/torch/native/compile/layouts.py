"""Map an FX graph's strided inputs and outputs to a NEFF's, which are row-major and never alias.

AOTAutograd saves views for the backward pass, such as each weight's transpose. To copy nothing, a view is
made outside the graph, and a permuted tensor crosses the boundary in the order in which it lies in memory.
"""

import operator
from collections import Counter
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from localneuron.frontends.torch.private import aten

Order = tuple[int, ...] | None  # The dimensions from the outermost in memory. None for row-major.


class Strided(NamedTuple):
    """Where a tensor lies in another one's memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Input(NamedTuple):
    position: int  # Among the FX graph's inputs.
    order: Order


class Output(NamedTuple):
    """One output of the NEFF."""

    example: Tensor  # On the meta device, with the strides that it has in memory.
    is_on_cpu: bool  # As the graph was traced.
    is_computed: bool  # Else it is empty, or nothing reads it.


class Result(NamedTuple):
    """One result of the FX graph: an input or an output of the NEFF, or a view of it."""

    is_input: bool
    position: int
    view: Strided | None
    base_strides: tuple[int, ...] = ()


class Constant(NamedTuple):
    value: Any


def example_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def order_of(tensor: Tensor) -> Order:
    if tensor.is_contiguous():
        return None
    order = tuple(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim]))
    size = 1
    for dim in reversed(order):
        if tensor.shape[dim] != 1 and tensor.stride(dim) != size:
            return None
        size *= tensor.shape[dim]
    return order


def inverse(order: tuple[int, ...]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def _viewed(node: fx.Node) -> fx.Node | None:
    """Return the node whose memory this one's result is a plain view of."""
    call: Any = node.args[0] if node.target is operator.getitem else node
    if not is_view(call) and call.target is not aten.copy_.default:
        return None
    own, other = example_of(node), example_of(call.args[0])
    is_plain = own.dtype == other.dtype and not own.is_conj() and not own.is_neg()
    return call.args[0] if is_plain and own.untyped_storage() is other.untyped_storage() else None


def base_of(node: fx.Node) -> fx.Node:
    while (viewed := _viewed(node)) is not None:
        node = viewed
    return node


def within(node: fx.Node, base: fx.Node) -> Strided:
    own = example_of(node)
    return Strided(tuple(own.shape), own.stride(), own.storage_offset() - example_of(base).storage_offset())


class Layout:
    """What crosses the boundary of one FX graph."""

    def __init__(self, graph: fx.Graph, images: Container[str] = (), unread: Container[str] = ()) -> None:
        """The nodes named in `images` cross it channels-last, and those in `unread` need no values."""
        self._images = images
        self.placeholders = graph.find_nodes(op="placeholder")
        self.computed: dict[fx.Node, int] = {}  # The position of each among the NEFF's outputs.
        returned = graph.output_node().args[0]
        self.returned: list[Any] = list(returned) if isinstance(returned, list | tuple) else [returned]
        tensors = (x for x in self.returned if isinstance(x, fx.Node) and isinstance(example_of(x), Tensor))
        self._bases = {node: base_of(node) for node in tensors}
        self._sharers = Counter(self._bases.values())
        self.results = [self._result(x) for x in self.returned]
        self.outputs = [
            Output(self.stored(x), example_of(x).is_cpu, example_of(x).numel() > 0 and x.name not in unread)
            for x in self.computed
        ]

    def stored(self, node: fx.Node) -> Tensor:
        """Return a meta tensor with the dense layout in which a node's value crosses the boundary."""
        traced = example_of(node)
        if node.name not in self._images and order_of(traced):
            return torch.empty_strided(traced.shape, traced.stride(), dtype=traced.dtype, device="meta")
        order = torch.channels_last if node.name in self._images else torch.contiguous_format
        return torch.empty(traced.shape, dtype=traced.dtype, device="meta", memory_format=order)

    def _result(self, node: Any) -> Result | Constant:
        if not isinstance(node, fx.Node):
            return Constant(node)
        if node.op == "placeholder":
            return Result(True, self.placeholders.index(node), None)
        if node not in self._bases:
            return Constant(getattr(example_of(node), "real_obj", example_of(node)))
        base = self._bases[node]
        if base.op == "placeholder":
            return Result(True, self.placeholders.index(base), within(node, base), example_of(base).stride())
        whole = example_of(base)
        is_part = self._sharers[base] == 1 and example_of(node).numel() < whole.numel()
        if is_part or not (whole.is_contiguous() or order_of(whole)):
            base = node
        position = self.computed.setdefault(base, len(self.computed))
        return Result(False, position, None if base is node else within(node, base))
