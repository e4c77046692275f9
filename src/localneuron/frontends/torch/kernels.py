"""Call NKI kernels from PyTorch. Each call is one node of the graph."""

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.nki import frameworks
from localneuron.frontends.torch.dispatch.recorder import node_of
from localneuron.frontends.torch.dtypes import element_type
from localneuron.frontends.torch.lazy import live, recording, sources, step
from localneuron.frontends.torch.lazy.tensor import is_lazy, wrap, write
from localneuron.graph import collectives, ops
from localneuron.graph.ir import Node
from localneuron.graph.rewrite import attribute_to
from localneuron.graph.types import NUMPY_TYPES

Exchange = Callable[[Callable[[Node], Node], Node], Node]  # Applies a collective to a value.


def tensors_of(values: Sequence[Node], operator: str) -> list[Tensor]:
    """Wrap the results of a node that no ATen operator made, such as an NKI kernel, as device tensors."""
    attribute_to(sources.source_of(operator), values)
    tensors = [wrap(value) for value in values]
    if live.state.is_tracking:
        step.count_operators()
        if step.mode.is_eager:
            step.compute(tensors)
    return tensors


def _all_reduce(combiner: str, groups: collectives.Groups, value: Node) -> Node:
    return collectives.all_reduce(combiner, [value], groups)


class OperatorKernel:
    """A built-in kernel that is recorded as PyTorch's operators, and so has no use for its grid."""

    def __init__(self, function: Callable[..., None]) -> None:
        update_wrapper(self, function)
        self._function = function

    def __getitem__(self, grid: Any) -> "OperatorKernel":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        with torch.no_grad():
            self._function(*args, **kwargs)


class _Torch:
    mode = "torchxla"

    def __init__(self, exchanged: Exchange) -> None:
        self._exchanged = exchanged

    def describe(self, value: Any) -> tuple[tuple[int, ...], Any] | None:
        # Inside a trace, a CPU tensor is a constant of the model.
        if is_lazy(value) or (isinstance(value, Tensor) and recording.current()):
            return tuple(value.shape), NUMPY_TYPES[element_type(value.dtype)]
        return None

    def call(self, found: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
        from localneuron.kernels import node

        values = node.call(found.kernel, [node_of(tensor) for tensor in tensors])
        values = [ops.convert(x, "f8E4M3FN") if x.dtype == "f8E4M3" else x for x in values]
        for output, (combiner, groups) in found.reductions.items():
            values[output] = self._exchanged(partial(_all_reduce, combiner, groups), values[output])
        results = tensors_of(values, f"nki::{found.kernel.name}")
        for position, output in found.updates.items():
            if is_lazy(tensor := tensors[position]):
                write(tensor, ops.convert(values[output], element_type(tensor.dtype)))
                results[output] = tensor
        return results


def install(exchanged: Exchange) -> None:
    frameworks.register(_Torch(exchanged))


def nki_jit(func: Any = None, **options: Any) -> Any:
    """Make a kernel for PyTorch that may write its results to its arguments."""
    from localneuron.frontends.nki.kernel import traced

    if func is None:
        return partial(nki_jit, **options)
    return func if isinstance(func, OperatorKernel) else traced(func, **options)
