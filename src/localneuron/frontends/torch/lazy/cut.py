"""Cut the graph behind some values out of the recording: its signature, its inputs and its program."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from localneuron.compiler.program import Program
from localneuron.errors import NotBuiltError
from localneuron.frontends.torch.lazy.data import DeviceData, upload
from localneuron.frontends.torch.lazy.narrowing import held_types, inline_narrowed
from localneuron.frontends.torch.lowerings.registry import Number
from localneuron.graph import ops, rewrite
from localneuron.graph.ir import Graph, Node, reachable
from localneuron.graph.types import NUMPY_TYPES, TensorType
from localneuron.runtime.buffers import DeviceBuffer
from localneuron.runtime.host import xla


class Cut:
    """Inputs are numbered by first use, so a step's graph does not depend on how its data came about.

    The Python numbers of each type travel together, as one vector after the tensors.
    """

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.outputs = outputs
        self.held = held_types()
        self.leaves: dict[Node, DeviceData] = {}
        self._numbers: dict[str, list[Number]] = {}
        self._steps: list[Hashable] = []
        names: dict[Node, int] = {}
        for node in reachable(outputs):
            if node.op == "parameter":
                continue
            for operand in node.operands:
                if operand not in names:
                    names[operand] = len(self._steps)
                    self._steps.append(self._enter(operand))
            names[node] = len(self._steps)
            operands = tuple([names[operand] for operand in node.operands])
            self._steps.append((node.regions or (node.op, node.type, *node.attrs.values()), operands))
        self._steps.append(tuple([names[output] for output in outputs]))

    def _enter(self, node: Node) -> Hashable:
        if isinstance(node, Number):
            self._numbers.setdefault(node.dtype, []).append(node)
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
        return TensorType(value.shape, self.held.get(value.dtype, value.dtype))

    def inputs(self) -> list[DeviceBuffer]:
        buffers = [leaf.buffer for leaf in self.leaves.values()]
        for dtype, numbers in self._numbers.items():
            vector = np.array([number.value for number in numbers], NUMPY_TYPES[dtype])
            buffers.append(DeviceBuffer(TensorType(vector.shape, dtype), xla.from_numpy(vector)))
        return buffers

    def program(self, aliases: Mapping[int, int]) -> Program:
        numbers = [number for group in self._numbers.values() for number in group]
        recorded = inline_narrowed(Graph([*self.leaves, *numbers], self.outputs), self.held)
        tensors = [ops.parameter(leaf.buffer.type) for leaf in self.leaves.values()]
        vectors = [ops.parameter(TensorType((len(group),), dtype)) for dtype, group in self._numbers.items()]
        arguments = [
            ops.convert(tensor, leaf.dtype) for tensor, leaf in zip(tensors, self.leaves, strict=True)
        ]
        arguments += [ops.reshape(ops.slice_dim(v, 0, i, i + 1), ()) for v in vectors for i in range(v.size)]
        results = rewrite.apply(recorded, arguments)
        outputs = [ops.convert(x, self.stored_type(x).dtype) for x in results]
        return Program.of(Graph([*tensors, *vectors], outputs), aliases)


class _Signature:
    """A long tuple that is hashed once."""

    __slots__ = ("_hash", "_steps")

    def __init__(self, steps: tuple) -> None:
        self._steps, self._hash = steps, hash(steps)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Signature) and self._steps == other._steps
