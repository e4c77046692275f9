"""Values in device memory, and the transfers between the host and the device.

Under `XLA_USE_BF16` or `XLA_DOWNCAST_BF16`, tensors keep their dtype, but the device stores a narrower one.
"""

import time
import warnings
import weakref
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron import events, settings
from localneuron.device.buffers import DeviceBuffer
from localneuron.frontends.torch.dtypes import TORCH_DTYPES, from_buffer, to_numpy, type_of
from localneuron.frontends.torch.lazy.cells import Cell, Leaf, Number, ViewCell
from localneuron.graph import collectives, ops, rewrite
from localneuron.graph.ir import Graph, Node
from localneuron.graph.types import TensorType
from localneuron.simulations import current_events, current_simulation

_MIN_PRUNING_LIMIT = 8


class DeviceData(Leaf):
    """A graph input that is already in device memory."""

    __slots__ = ("_pruning_limit", "buffer", "holders", "is_pinned")

    def __init__(self, type: TensorType, buffer: DeviceBuffer) -> None:
        """The buffer's element type may be narrower than `type`'s."""
        Node.__init__(self, "parameter", (), type)
        self.buffer = buffer
        self.holders: dict[weakref.ref[Cell | ViewCell], None] = {}  # Had this value at some step.
        self._pruning_limit = _MIN_PRUNING_LIMIT
        self.is_pinned = False  # A failed graph still needs it.

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        """The value as a CPU tensor. Do not write to it, or keep it: that prevents in-place updates."""
        dtype = TORCH_DTYPES[self.dtype]
        if not self.size:
            return torch.empty(self.shape, dtype=dtype, device="cpu")
        return from_buffer(self.buffer.filled()).to(dtype)

    def hold(self, cell: Cell | ViewCell) -> None:
        if (reference := weakref.ref(cell)) not in self.holders:
            if len(self.holders) >= self._pruning_limit:
                self.holders = dict.fromkeys(filter(self._is_in, self.holders))
                self._pruning_limit = _MIN_PRUNING_LIMIT + 2 * len(self.holders)
            self.holders[reference] = None

    def _is_in(self, held: "weakref.ref[Cell | ViewCell]") -> bool:
        return (cell := held()) is not None and cell.value is self

    @property
    def is_wanted(self) -> bool:
        """Whether a tensor or a failed graph still needs this buffer, so that no step may reuse it."""
        return self.is_pinned or any(map(self._is_in, self.holders))


def upload(tensor: Tensor) -> Leaf:
    if tensor.is_meta:
        return Leaf(tensor.detach())
    type = type_of(tensor)
    return DeviceData(
        type,
        DeviceBuffer.upload(
            current_simulation().worker_core(), to_numpy(tensor), held_types().get(type.dtype)
        ),
    )


def download(leaf: Any) -> Tensor:
    started = time.perf_counter()
    data = leaf.data
    current_events().emit(events.Transfer(False, leaf.type.nbytes, time.perf_counter() - started))
    return data


def held_types() -> dict[str, str]:
    """Map each dtype that the device stores as a narrower one to that dtype."""
    for setting, double in ((settings.USE_BF16, "bf16"), (settings.DOWNCAST_BF16, "f32")):
        if setting.get():
            _warn_of_deprecation(setting.name)
            return {"f32": "bf16", "f64": double}
    return {}


@cache
def _warn_of_deprecation(name: str) -> None:
    text = f"{name} will be deprecated after the 2.5 release, please convert your model to bf16 directly"
    warnings.warn(text, stacklevel=1)


def _rounded(x: Node, held: Mapping[str, str]) -> Node:
    return ops.convert(ops.convert(x, held.get(x.dtype, x.dtype)), x.dtype)


def inline_narrowed(recorded: Graph, held: Mapping[str, str]) -> Graph:
    """Inline a recorded graph, and round its inputs and each operator's results to the `held` dtypes."""
    if not held:
        return rewrite.inline(recorded)

    def build(node: Node, operands: list[Node]) -> list[Node]:
        if node.op != "call":
            results = node.clone(operands).results()
            return results if node.op in ops.MOVEMENT else [_rounded(x, held) for x in results]
        return [_rounded(x, held) for x in rewrite.apply(node.regions[0], operands, node.source)]

    def on_narrow_operands(node: Node) -> Node | list[Node] | None:
        if node.op in ops.COLLECTIVES and (dtype := node.operands[0].dtype) in held:
            narrow = collectives.in_types(
                node, held[dtype], [ops.convert(x, held[dtype]) for x in node.operands]
            )
            return [ops.convert(x, dtype) for x in narrow.results()]
        if node.op not in ops.MATRIX or node.dtype not in held:
            return None
        return node.clone([ops.convert(x, held.get(x.dtype, x.dtype)) for x in node.operands])

    # Python's numbers stay fp32 immediates, as they do beside a real bf16 tensor.
    inputs = [x if isinstance(x, Number) else _rounded(x, held) for x in recorded.inputs]
    graph = Graph(recorded.inputs, rewrite.rebuild(recorded, inputs, build))
    return rewrite.rewrite(graph, on_narrow_operands)
