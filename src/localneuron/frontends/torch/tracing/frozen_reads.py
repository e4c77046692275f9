"""Under `check`, detect calls whose inputs would change a value that tracing made a constant."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from localneuron import differences
from localneuron.compiler.flags import Options
from localneuron.errors import Source
from localneuron.frontends.common import evaluate
from localneuron.frontends.torch.dtypes import TORCH_DTYPES, from_buffer, to_buffer
from localneuron.frontends.torch.lazy.cells import Leaf
from localneuron.frontends.torch.lazy.materialize import graph_of
from localneuron.frontends.torch.lazy.recording import Recording
from localneuron.frontends.torch.lazy.sources import user_lines
from localneuron.frontends.torch.tracing.read_values import feeds_result
from localneuron.graph.ir import Graph, Node

_STALE_READ = differences.WrongResult(
    "Reading a value while tracing (`item`, `bool`, `cpu`) freezes it, with a warning. `check` fails if a "
    "bool or an integer that was read outside an `assert`, or a float that the result is computed from, "
    "would "
    "differ in one of the traced model's first 32 calls.",
    "manual",
    fix="Stay with tensors: use torch.where for a branch, and a 1-d tensor for an index.",
)
_CALLS_CHECKED = 32  # Each costs as much as the part of the model that leads to the value.
_FLOAT_TOLERANCE = 0.01  # About what the default cast to bf16 changes anyway.


@dataclass
class FrozenRead:
    graph: Graph
    arguments: list[int | Tensor]  # For each input of the graph, a position in the call or a fixed tensor.
    example: Tensor
    source: Source | None
    options: Options
    calls_left: int = _CALLS_CHECKED

    def check(self, inputs: Sequence[Tensor]) -> None:
        if not self.calls_left:
            return
        self.calls_left -= 1
        results = results_of(self.graph, self.arguments, inputs, self.options)
        if results and not is_same(results[0], self.example):
            self.calls_left = 0
            _STALE_READ.report(
                "The traced model keeps the example's value here, and this call's is different",
                cause="a branch or a number that Python took from a tensor is fixed in the graph",
                source=self.source,
            )


def results_of(
    graph: Graph, arguments: Sequence[int | Tensor], inputs: Sequence[Tensor], options: Options
) -> list[Tensor] | None:
    """Evaluate a part of a trace on one call's inputs, or return None if those do not fit it."""
    tensors = [inputs[x] if isinstance(x, int) else x for x in arguments]
    if not all(map(_fits, tensors, graph.inputs)):  # An input that no output depends on may be anything.
        return None
    return list(map(from_buffer, evaluate(graph, [to_buffer(x.detach()) for x in tensors], options)))


def is_same(value: Tensor, example: Tensor) -> bool:
    if not example.is_floating_point():
        return torch.equal(value, example)
    return not (value.double() - example).norm() > _FLOAT_TOLERANCE * example.double().norm()


def _fits(tensor: Tensor | None, node: Node) -> bool:
    wanted = node.shape, TORCH_DTYPES[node.dtype]
    return tensor is not None and tensor.is_cpu and (tensor.shape, tensor.dtype) == wanted


def frozen_reads(active: Recording, inputs: Sequence[Leaf]) -> list[FrozenRead]:
    """Floats nearly always differ, and are often only logged. So one counts only if the result needs it."""
    reads, positions = [], {leaf: position for position, leaf in enumerate(inputs)}
    for value, (source, lines) in active.frozen.items():
        traced = lines[: len(lines) - len(user_lines())]  # The others have called `trace`.
        graph, leaves = graph_of([value])
        example, variables = active.evaluated[value], active.variables.intersection(leaves)
        if variables <= positions.keys() and (not example.is_floating_point() or feeds_result(traced)):
            arguments: list[int | Tensor] = [positions.get(leaf, leaf.data) for leaf in leaves]
            reads.append(FrozenRead(graph, arguments, example.clone(), source, active.options))
    return reads
