"""The graph that one step executes: its cache key, its inputs and its program."""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter

import numpy as np

from localneuron.compiler.program import Program
from localneuron.device.buffers import DeviceBuffer
from localneuron.errors import NotBuiltError
from localneuron.frontends.torch.lazy import stats
from localneuron.frontends.torch.lazy.cells import Number
from localneuron.frontends.torch.lazy.collectives import keep_alive
from localneuron.frontends.torch.lazy.data import DeviceData, held_types, inline_narrowed, upload
from localneuron.graph import ops, rewrite
from localneuron.graph.ir import Graph, Node, reachable
from localneuron.graph.types import NUMPY_TYPES, TensorType
from localneuron.host import xla


class StepGraph:
    """The part of the recording that computes some outputs.

    Inputs are numbered by first use, so the graph does not depend on how its data was made. Each Python
    scalar is an input of its own. As slices of one vector they would give every layer's kernels another
    offset, and XLA would take twenty times as long to compile them.
    """

    def __init__(self, outputs: Sequence[Node], also: Sequence[Node] = ()) -> None:
        """`also` are collectives that run even though no output needs them."""
        self.outputs = outputs
        self.held = held_types()
        self.leaves: dict[Node, DeviceData] = {}
        self.collectives: list[Node] = []
        self._numbers: list[Number] = []
        self._steps: list[Hashable] = []
        names, steps = dict[Node, int](), self._steps
        for node in reachable([*outputs, *also]):
            if (op := node.op) == "parameter":
                continue
            if op in ops.COLLECTIVES:
                self.collectives.append(node)
            step: list[Hashable] = [node.regions or (op, node.type, *node.attrs.values())]
            for operand in node.operands:
                if (name := names.get(operand)) is None:
                    name = names[operand] = len(steps)
                    steps.append(self._enter(operand))
                step.append(name)
            names[node] = len(steps)
            steps.append(tuple(step))
        steps.append(tuple([names[output] for output in outputs]))

    def _enter(self, node: Node) -> Hashable:
        if isinstance(node, Number):
            self._numbers.append(node)
            return node.dtype
        leaf = node if isinstance(node, DeviceData) else upload(node.data)  # type: ignore[attr-defined]
        if not isinstance(leaf, DeviceData):
            raise NotBuiltError(
                "This value cannot be computed", cause="it depends on meta tensors, which have no data"
            )
        self.leaves[node] = leaf
        return leaf.type, leaf.buffer.type.dtype

    def signature(self, aliases: Mapping[int, int]) -> Hashable:
        return _Signature((*self._steps, *aliases.items(), *self.held.items()))

    def stored_type(self, value: Node) -> TensorType:
        return TensorType(value.shape, self.held.get(value.dtype, value.dtype)) if self.held else value.type

    def inputs(self) -> list[DeviceBuffer]:
        # The two zeros are equal, and their texts are not.
        numbers = (_scalar(number.value, repr(number.value), number.dtype) for number in self._numbers)
        return [*map(attrgetter("buffer"), self.leaves.values()), *numbers]

    def program(self, aliases: Mapping[int, int]) -> Program:
        """Build the program. It has extra outputs if it must keep earlier collectives alive."""
        roots = [*self.outputs, *(node.results()[0] for node in self.collectives)]
        recorded = inline_narrowed(Graph([*self.leaves, *self._numbers], roots), self.held)
        tensors = [ops.parameter(leaf.buffer.type) for leaf in self.leaves.values()]
        numbers = [ops.parameter(number.type) for number in self._numbers]
        arguments = [
            ops.convert(tensor, leaf.dtype) for tensor, leaf in zip(tensors, self.leaves, strict=True)
        ]
        results = rewrite.apply(rewrite.fold_transposed_products(recorded), arguments + numbers)
        outputs = [ops.convert(x, self.stored_type(x).dtype) for x in results[: len(self.outputs)]]
        outputs += keep_alive(outputs, results[len(outputs) :]) if self.collectives else []
        return Program.of(Graph([*tensors, *numbers], outputs), aliases)


@lru_cache(maxsize=256)
def _scalar(value: float, text: str, dtype: str) -> DeviceBuffer:
    started = stats.now()
    buffer = DeviceBuffer(TensorType((), dtype), xla.from_numpy(np.array(value, NUMPY_TYPES[dtype])))
    stats.lap("TransferToDeviceTime", started)
    stats.metrics["OutboundData"].add(buffer.type.nbytes)
    stats.counters["DeviceDataCacheMiss"] += 1
    return buffer


class _Signature:
    """A cache key whose hash is computed only once, because its tuple is long."""

    __slots__ = ("_hash", "_steps")

    def __init__(self, steps: tuple) -> None:
        self._steps, self._hash = steps, hash(steps)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Signature) and self._steps == other._steps
