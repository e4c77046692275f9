"""Assemble a graph's device and CPU partitions into one ScriptModule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.frontends.torch import private
from localneuron.frontends.torch.inference.inlining import script_function
from localneuron.frontends.torch.inference.operator_graph import Node, OpCall, OperatorGraph, Value
from localneuron.frontends.torch.inference.partitions import Partition
from localneuron.frontends.torch.lazy import recording
from localneuron.frontends.torch.tracing import script_module
from localneuron.frontends.torch.tracing.modules import Keys


def _cpu_function(
    name: str, whole: OperatorGraph, ops: Sequence[OpCall], inputs: Sequence[Value], outputs: Sequence[Value]
) -> Any:
    """Make the ScriptFunction of a CPU partition: `ops`, with the glue that they need."""
    nodes: dict[Node, None] = {}
    for op in ops:
        nodes.update(dict.fromkeys([*whole.glue_behind(op.node.inputs()), *op.nodes]))
    nodes.update(dict.fromkeys(whole.glue_behind(outputs)))
    return script_function(name, inputs, nodes, outputs)


class _DevicePart(nn.Module):
    """Replays a partition for `trace`. Its weights keep the names that they have in the whole model."""

    def __init__(self, graph: OperatorGraph, part: Partition, arguments: list[Value]) -> None:
        super().__init__()
        self.graph, self.part, self.arguments = graph, part, arguments
        self.labels = {x: graph.weights[x] for x in part.inputs if x in graph.weights and x not in arguments}
        for value, label in self.labels.items():
            private.module_tables(self)[1][label] = graph.examples[value]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        known = dict(zip(self.arguments, tensors, strict=True))
        known.update((x, private.module_tables(self)[1][label]) for x, label in self.labels.items())
        for op in self.part.ops:
            recording.replay_from(op.source)
            known.update(zip(op.outputs, self.graph.run_on_device(op, known), strict=True))
        return tuple(known[x] for x in self.part.outputs)


class NeuronPartitionedModule(nn.Module):
    """A partitioned model. Each partition is an attribute: a traced module, or a CPU ScriptFunction."""


def _with_strides_of(example: Tensor, expression: str) -> str:
    """Give a row-major device result the example's strides, on which a `view` on the CPU may rely."""
    order = sorted(range(example.dim()), key=lambda dim: -example.stride()[dim])
    inverse = [order.index(dim) for dim in range(example.dim())]
    return f"{expression}.permute({order}).contiguous().permute({inverse})"


def assemble(
    graph: OperatorGraph,
    inputs: tuple,
    partitions: list[Partition],
    variables: set[Value],
    keys: Mapping[str, Keys],
    trace_part: Callable[[int, nn.Module, tuple], torch.jit.ScriptModule],
) -> torch.jit.ScriptModule:
    """Build the module. `trace_part(number, module, examples)` compiles one device partition."""
    module = NeuronPartitionedModule()
    overwritten = graph.overwritten_storages()
    calls: list[tuple[Any, list[Value], list[Value]]] = []
    for number, part in enumerate(partitions, 1):
        if part.on_device:
            passed = [x for x in part.inputs if x in variables]
            passed = [x for x in passed if x not in graph.weights or graph.storage(x) in overwritten]
            examples = tuple(graph.examples[x] for x in passed)
            calls.append(
                (trace_part(number, _DevicePart(graph, part, passed), examples), passed, part.outputs)
            )
        else:
            function = _cpu_function(f"cpu_{number}", graph, part.ops, part.inputs, part.outputs)
            calls.append((function, part.inputs, part.outputs))
    if glue := [x for x in dict.fromkeys(graph.outputs) if x in graph.glue]:
        # Results that are glue, such as a size, are computed last.
        last = [x for x in graph.returned_values() if x not in graph.glue]
        calls.append((_cpu_function("results", graph, [], last, glue), last, glue))

    lines, arguments = script_module.forward_start(inputs)
    names = dict(zip(graph.inputs, arguments, strict=True))
    computed = {x for _, _, outputs in calls for x in outputs}
    wanted = [*(x for _, passed, _ in calls for x in passed), *graph.outputs]
    held = [x for x in dict.fromkeys(wanted) if x not in names and x not in computed]
    tensors = {graph.weights.get(x, f"constant {x.unique()}"): graph.examples[x] for x in held}
    names.update(zip(held, script_module.hold_weights(module, tensors, keys), strict=True))
    brought_back = {x for part in partitions if part.on_device for x in part.outputs}
    brought_back &= {x for part in partitions if not part.on_device for x in part.inputs}
    for number, (callee, passed, outputs) in enumerate(calls, 1):
        setattr(module, f"partition_{number}", callee)
        lines.append(f"    results_{number} = self.partition_{number}({', '.join(names[x] for x in passed)})")
        for i, x in enumerate(outputs):
            names[x] = f"results_{number}[{i}]"
            if x in brought_back and not graph.examples[x].is_contiguous():
                lines.append(f"    laid_out_{number}_{i} = {_with_strides_of(graph.examples[x], names[x])}")
                names[x] = f"laid_out_{number}_{i}"
    lines.append(f"    outputs = {script_module.tensor_list(names[x] for x in graph.outputs)}")
    script = script_module.scripted(module, "\n".join([*lines, script_module.forward_end(graph.structure)]))
    private.inline_calls(script.graph)
    return script
