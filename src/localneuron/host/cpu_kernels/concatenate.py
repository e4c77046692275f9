"""A CPU kernel that joins tensors row by row, as a dense block or a skip connection joins channels."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild
from localneuron.graph.types import itemsize
from localneuron.host.cpu_kernels.base import CpuKernel, ceil_div
from localneuron.host.cpu_kernels.llvm import Function, Value
from localneuron.host.cpu_kernels.vectors import Processor

_TASK_BYTES = 2**15
_FEWEST_BYTES, _FEWEST_BYTES_IN_RUN = 2**14, 32
_FEWEST_TO_ROUND_FIRST = 2**16
_MOST_JOINED_IN_PLACE = 2**19
_MOST_PARTS = 64


@dataclass(frozen=True)
class Concatenate(CpuKernel):
    """Copies a row of each part in turn to a row of the result."""

    rows: int
    row_bytes: tuple[int, ...]  # Of each part.

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        total = sum(self.row_bytes)
        height, shares = ceil_div(_TASK_BYTES, total), ceil_div(total, _TASK_BYTES * len(self.row_bytes))
        top, share = task // shares * height, task % shares
        for index in code.range((self.rows - top).at_most(height)):
            place = buffers[-1] + (top + index) * total
            for part, size in zip(buffers, self.row_bytes, strict=False):
                start, end = share * size // shares, (share + 1) * size // shares
                code.call("ptr", "memcpy", place + start, part + (top + index) * size + start, end - start)
                place += size
        return ceil_div(self.rows, height) * shares


def _rows(node: Node) -> int:
    return math.prod(node.shape[: node.attrs["dimension"]])


def _is_stored(x: Node) -> bool:
    if x.op == "reshape":
        return _is_stored(x.operands[0])
    return x.op in ("concatenate", "custom_call", "parameter", "result")


def _is_slow_concatenation(node: Node) -> bool:
    if node.op != "concatenate" or node.dtype not in ("f32", "bf16") or len(node.operands) > _MOST_PARTS:
        return False
    if node.type.nbytes < max(_FEWEST_BYTES, _rows(node) * len(node.operands) * _FEWEST_BYTES_IN_RUN):
        return False
    # XLA would widen bf16 to join it. It may compute the parts of a small tensor in place.
    is_joined_apart = node.dtype == "bf16" or node.size > _MOST_JOINED_IN_PLACE
    return is_joined_apart or all(map(_is_stored, node.operands))


def rounded_before_joining(node: Node) -> Node | None:
    """Round the parts of a large concatenation, so that their makers can, and half the bytes are copied."""
    if node.op != "convert" or node.dtype != "bf16" or node.size < _FEWEST_TO_ROUND_FIRST:
        return None
    x = node.operands[0].operands[0] if node.operands[0].op == "reshape" else node.operands[0]
    if x.op != "concatenate":
        return None
    joined = ops.concatenate([ops.convert(part, "bf16") for part in x.operands], x.attrs["dimension"])
    return ops.reshape(joined, node.shape) if _is_slow_concatenation(joined) else None


def select_concatenations(graph: Graph, processor: Processor, excluded: Container[Node]) -> Graph:
    """Replace large concatenations with the kernel, but for those in `excluded`."""
    taken = {node for node in graph.nodes if _is_slow_concatenation(node) and node not in excluded}

    def build(node: Node, operands: list[Node]) -> Node:
        if node not in taken:
            return node.clone(operands)
        sizes = tuple(x.size // _rows(node) * itemsize(x.dtype) for x in operands)
        return Concatenate(processor, _rows(node), sizes).node(operands, node.type)

    return Graph(graph.inputs, rebuild(graph, graph.inputs, build)) if taken else graph
