"""Compute a lazy tensor's value when Python reads it. In a trace, this causes no graph break."""

import linecache

import torch
from torch import Tensor

from localneuron import events
from localneuron.errors import NotBuiltError, Source, user_source, warn
from localneuron.frontends.common import default_options, evaluate
from localneuron.frontends.torch import private
from localneuron.frontends.torch.dtypes import TORCH_DTYPES, from_buffer, to_buffer
from localneuron.frontends.torch.lazy import live, recording, sources, step
from localneuron.frontends.torch.lazy.cells import Leaf, Number
from localneuron.frontends.torch.lazy.data import held_types, inline_narrowed
from localneuron.frontends.torch.lazy.recording import NeedsValuesError
from localneuron.frontends.torch.lazy.tensor import cell, read
from localneuron.graph import ops, rewrite
from localneuron.graph.ir import Graph, Node, reachable
from localneuron.simulations import current_events


def graph_of(outputs: list[Node]) -> tuple[Graph, list[Leaf]]:
    """Return the inlined graph that computes `outputs`, and the leaves that are its inputs."""
    parameters = [node for node in reachable(outputs) if node.op == "parameter"]
    graph = inline_narrowed(Graph(parameters, outputs), held_types())
    # A tensor that was pending before the trace began may bring numbers with it.
    numbers: dict[Node, Node] = {
        x: ops.full((), x.value, x.dtype) for x in parameters if isinstance(x, Number)
    }
    outputs = list((rewrite.substitute(graph, (), numbers) if numbers else graph).outputs)
    needed = [node for node in reachable(outputs) if isinstance(node, Leaf)]
    return Graph(needed, outputs), needed


def value_of(value: Node) -> Tensor:
    """Evaluate a node without a graph break. The caller must not write to the CPU tensor that it gets."""
    if recording.is_lowering():
        raise NeedsValuesError
    active = recording.current()
    known = active.evaluated if active else {}
    if value not in known:
        with private.plain_dispatch():
            known[value] = _computed(value, active)
    return known[value]


def _computed(value: Node, active: recording.Recording | None) -> Tensor:
    dtype = TORCH_DTYPES[value.dtype]
    if not value.size:
        return torch.empty(value.shape, dtype=dtype, device="cpu")
    if value.op == "constant":
        return torch.frombuffer(bytearray(value.attrs["value"].data), dtype=dtype).view(value.shape)
    graph, leaves = graph_of([value])
    if any(leaf.data.is_meta for leaf in leaves):
        raise NotBuiltError(
            "This value cannot be read", cause="it depends on meta tensors, which have no data"
        )
    if isinstance(value, Leaf):
        return value.data
    buffers = [to_buffer(leaf.data) for leaf in leaves]
    return from_buffer(evaluate(graph, buffers, active.options if active else default_options())[0])


def _only_asserts(source: Source | None) -> bool:
    """Whether the line is an `assert` that keeps nothing, so that what it reads cannot shape the graph."""
    line = linecache.getline(source.file, source.line) if source else ""
    return line.split()[:1] == ["assert"] and ":=" not in line and ";" not in line


def to_cpu(tensor: Tensor) -> Tensor:
    """Read a tensor for the user, as `cpu` and `item` do. The caller must not write to the result."""
    if live.state.is_tracking:
        if copies := cell(tensor).base.copies:
            copies.check_read(cell(tensor))
        if current_events().journal and not isinstance(cell(tensor).value, Leaf):
            current_events().record(events.Sync(user_source()))
        return step.fetch(tensor)
    value = read(tensor)
    data = value_of(value)
    if recording.is_variable(value):
        source = sources.source_of("")
        if (active := recording.current()) and current_events().journal and not _only_asserts(source):
            active.frozen[value] = source, sources.user_lines()
        warn(
            "A tensor's value was read during tracing, so the traced model keeps the example's",
            cause="whatever is decided or computed in Python from that value will not follow later inputs",
            fix="Stay with tensors: use torch.where for a branch, and a 1-d tensor for an index.",
            source=source,
        )
    return data
