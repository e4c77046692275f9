"""The base class of CPU kernels. A kernel is a hashable description, from which its code is generated."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType
from localneuron.host.cpu_kernels.llvm import Function, Value
from localneuron.host.cpu_kernels.vectors import Processor


class _TypedInterface:
    def __str__(self) -> str:
        return "4 : i32"


_TYPED_INTERFACE = _TypedInterface()


@dataclass(frozen=True)
class CpuKernel(ABC):
    """A kernel whose work is split into tasks. No result depends on which thread runs which task."""

    processor: Processor

    @property
    def name(self) -> str:
        return f"localneuron_{hashlib.sha256(repr(self).encode()).hexdigest()[:24]}"

    def __str__(self) -> str:
        """Return the name, quoted as the target of a custom call."""
        return f'"{self.name}"'

    @abstractmethod
    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        """Write the code of task number `task`, and give the number of tasks.

        `buffers` point to the node's operands, and then to its results.
        """

    def node(self, operands: Sequence[Node], *types: TensorType) -> Node:
        attrs = {"call_target_name": self, "api_version": _TYPED_INTERFACE}
        return Node("custom_call", operands, types if len(types) > 1 else types[0], attrs)


def cpu_kernel_of(node: Node) -> CpuKernel | None:
    target = node.attrs.get("call_target_name")
    return target if isinstance(target, CpuKernel) else None


def ceil_div(size: int, part: int) -> int:
    """Divide, rounding up."""
    return -(-size // part)
