"""Under `check`, what a traced operator gives when its shape depends on data, which the device refuses."""

from typing import Any

import torch
from torch import Tensor

from localneuron.compiler.passes.stand_in import depending_on
from localneuron.errors import Source
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.materialize import graph_of, value_of
from localneuron.frontends.torch.lazy.tensor import is_lazy, read, snapshot, wrap, write
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves, plain
from localneuron.graph.ir import Node
from localneuron.graph.rewrite import attribute_to


def _example(tensor: Tensor) -> Tensor:
    """With no values to go by, every element is taken to be selected."""
    value = read(tensor)
    if any(leaf.data.is_meta for leaf in graph_of([value])[1]):
        return torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")
    return value_of(value).clone()


def of_example(op: Any, args: tuple, kwargs: dict[str, Any], source: Source | None) -> Any:
    """The example's result. It depends on the operands, so the layers that made them stay in the graph."""
    operands = [read(x) for x in leaves((args, kwargs)) if is_lazy(x)]

    def on_device(result: Tensor) -> Node:
        attribute_to(source, [value := depending_on(snapshot(result), operands)])
        return value

    examples, keywords = map_leaves(lambda x: _example(x) if is_lazy(x) else x, (args, kwargs))
    results = plain(op(*examples, **keywords))
    if not private.schema(op).is_mutable:
        return map_leaves(lambda x: wrap(on_device(x)) if isinstance(x, Tensor) else x, results)
    if is_lazy(args[0]):
        write(args[0], on_device(examples[0]))
    return args[0]
