"""Compile LSTMs over packed sequences with static shapes.

A packed sequence's size depends on its lengths. If only LSTMs and unpacking use it, it can stay padded.
Three custom operators then replace PyTorch's, and pass lengths where those pass batch sizes. Saved models
refer to these operators, so their schemas must never change.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.inference.operator_graph import Node
from localneuron.frontends.torch.inference.support import log
from localneuron.frontends.torch.lowerings.recurrent import recurrent_layers
from localneuron.frontends.torch.lowerings.registry import aten, decomposes
from localneuron.graph.recurrence import lstm_cell

differences.Matched(
    "An LSTM over a packed sequence compiles if that is only unpacked, and pads to the end.", "manual"
)

NAMESPACE = "neuron_padded"
PACK, LSTM, UNPACK = "aten::_pack_padded_sequence", "aten::lstm", "aten::_pad_packed_sequence"


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    return (x.transpose(0, 1) if batch_first else x).clone(), lengths.clone()


def _lstm_on_cpu(x: Tensor, lengths: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    data, batch_sizes = aten._pack_padded_sequence(x, lengths, False)
    data, *states = aten.lstm.data(data, batch_sizes, *rest)
    return aten._pad_packed_sequence(data, batch_sizes, False, 0, x.shape[0])[0], *states


def _lstm_on_device(
    x: Tensor,
    lengths: Tensor,
    states: Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    return recurrent_layers(
        lstm_cell, x, states, parameters, has_biases, layers, dropout, train, bidirectional, False, lengths
    )


def _unpack(x: Tensor, lengths: Tensor, batch_first: bool, fill: float, steps: int) -> tuple[Tensor, Tensor]:
    x = torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1) + [0, steps - x.shape[0]])
    is_padding = torch.arange(steps, device=x.device)[:, None] >= lengths
    x = x.masked_fill(is_padding.reshape(*is_padding.shape, *[1] * (x.dim() - 2)), fill)
    return x.transpose(0, 1) if batch_first else x, lengths.clone()


@cache
def install() -> torch.library.Library:
    library = torch.library.Library(NAMESPACE, "DEF")
    for schema, kernel in (
        ("_pack_padded_sequence(Tensor x, Tensor lengths, bool batch_first) -> (Tensor, Tensor)", _pack),
        (
            "_pad_packed_sequence(Tensor x, Tensor lengths, bool batch_first, Scalar fill, int steps)"
            " -> (Tensor, Tensor)",
            _unpack,
        ),
    ):
        library.impl(library.define(schema), kernel, "CompositeImplicitAutograd")
    name = library.define(
        "lstm(Tensor x, Tensor lengths, Tensor[] states, Tensor[] parameters, bool has_biases, int layers, "
        "float dropout, bool train, bool bidirectional) -> (Tensor, Tensor, Tensor)"
    )
    library.impl(name, _lstm_on_cpu, "CPU")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    decomposes(getattr(torch.ops, NAMESPACE).lstm.default)(_lstm_on_device)
    return library


def keep_padded(graph: Any) -> None:
    """Switch to the padded operators wherever only LSTMs and unpacking use a packed sequence."""
    for pack in graph.findAllNodes(PACK, recurse=False):
        group, other_users = [pack], []
        for node in group:
            for use in () if node.kind() == UNPACK else node.outputsAt(0).uses():
                is_reader = use.offset == 0 and use.user.kind() in (LSTM, UNPACK)
                if is_reader and use.user.inputsAt(1) == pack.outputsAt(1):
                    group.append(use.user)
                else:
                    other_users.append(use.user)
        size_queries = [use.user for use in pack.outputsAt(1).uses() if use.user not in group]
        other_users += [node for node in size_queries if _queried_dimension(node) is None]
        if not other_users:
            _replace(graph, group, size_queries)
        elif any(node.kind() == LSTM for node in group):
            user = "prim::Return" if other_users[0] == graph.return_node().inputsAt(0).node() else None
            log.warning(
                'Operator "aten::lstm" consuming a PackedSequence input can only be supported when its '
                'corresponding PackedSequence output is unused or unpacked using "aten::_pad_packed_input". '
                'Found usage by "%s"',
                user or other_users[0].kind(),
            )


def _queried_dimension(node: Node) -> int | None:
    """Map a query of `batch_sizes` to a padded dimension: item 0 is the batch, and its length the steps."""
    dimension = {"aten::select": 1, "aten::size": 0}.get(node.kind())
    is_first = dimension is not None and all(x.toIValue() == 0 for x in list(node.inputs())[1:])
    return dimension if is_first else None


def _replace(graph: Any, group: list[Node], size_queries: list[Node]) -> None:
    def added(kind: str, inputs: list, types: list, old: Node) -> list:
        node = graph.create(kind, inputs, len(types)).insertBefore(old)
        node.copyMetadata(old)
        return [value.setType(type) for value, type in zip(node.outputs(), types, strict=True)]

    for node in size_queries:
        with graph.insert_point_guard(node):
            dimension = graph.insertConstant(_queried_dimension(node))
        size = added("aten::size", [group[0].outputsAt(0), dimension], [torch.IntType.get()], node)
        if node.kind() == "aten::select":
            size = added("prim::NumToTensor", size, [torch.TensorType.get()], node)
        node.output().replaceAllUsesWith(size[0])
        node.destroy()
    for node in group:
        kind, types = node.kind().replace("aten", NAMESPACE), [torch.TensorType.get()] * node.outputsSize()
        for old, new in zip(node.outputs(), added(kind, list(node.inputs()), types, node), strict=True):
            old.replaceAllUsesWith(new)
        node.destroy()
