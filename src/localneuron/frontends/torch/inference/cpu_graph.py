"""Copy some operators of a TorchScript graph into a graph of their own."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from localneuron.frontends.torch import private
from localneuron.frontends.torch.inference.operator_graph import Node, OperatorGraph, Step, Value


def _copied(
    inputs: Iterable[Value], nodes: Iterable[Node], keep_shapes: bool
) -> tuple[Any, dict[Value, Value]]:
    graph: Any = torch.Graph()
    copies = {}
    for value in inputs:
        copies[value] = graph.addInput().setType(value.type())
    for node in nodes:
        clone = graph.appendNode(graph.createClone(node, copies.__getitem__))
        copies.update(zip(node.outputs(), clone.outputs(), strict=True))
    for copy in () if keep_shapes else copies.values():
        if isinstance(copy.type(), torch.TensorType):
            copy.setType(torch.TensorType.get())
    return graph, copies


def graph_of_operator(step: Step) -> str:
    graph, copies = _copied(dict.fromkeys(step.node.inputs()), [step.node], keep_shapes=True)
    for value in step.node.outputs():
        graph.registerOutput(copies[value])
    return graph.str(False)


def function_of(
    name: str, whole: OperatorGraph, steps: Sequence[Step], inputs: Sequence[Value], outputs: Sequence[Value]
) -> Any:
    """A ScriptFunction that runs `steps` on tensors of any size, and returns a tuple."""
    nodes: dict[Node, None] = {}
    for step in steps:
        nodes.update(dict.fromkeys([*whole.glue_behind(step.node.inputs()), *step.nodes]))
    nodes.update(dict.fromkeys(whole.glue_behind(outputs)))
    graph, copies = _copied(inputs, nodes, keep_shapes=False)
    results = graph.appendNode(graph.create("prim::TupleConstruct", [copies[value] for value in outputs]))
    graph.registerOutput(results.output().setType(torch.TupleType([x.type() for x in results.inputs()])))
    return private.function_of_graph(name, graph)
