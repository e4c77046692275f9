"""Call NKI kernels from PyTorch. Each call is one node of the graph."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from localneuron.frontends.nki import frameworks
from localneuron.frontends.torch.dispatch.recorder import node_of
from localneuron.frontends.torch.dtypes import element_type
from localneuron.frontends.torch.lazy import live, recording, sources, step
from localneuron.frontends.torch.lazy.tensor import is_lazy, wrap, write
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.rewrite import attribute_to
from localneuron.graph.types import NUMPY_TYPES


def tensors_of(values: Sequence[Node], operator: str) -> list[Tensor]:
    """Wrap the results of a node that no ATen operator made, such as an NKI kernel, as device tensors."""
    attribute_to(sources.source_of(operator), values)
    tensors = [wrap(value) for value in values]
    if live.state.is_tracking:
        step.count_operator()
        if step.mode.is_eager:
            step.compute(tensors)
    return tensors


class _Torch:
    mode = "torchxla"

    def describe(self, value: Any) -> tuple[tuple[int, ...], Any] | None:
        # Inside a trace, a CPU tensor is a constant of the model.
        if is_lazy(value) or (isinstance(value, Tensor) and recording.current()):
            return tuple(value.shape), NUMPY_TYPES[element_type(value.dtype)]
        return None

    def call(self, found: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
        from localneuron.kernels import node

        values = node.call(found.kernel, [node_of(tensor) for tensor in tensors])
        values = [ops.convert(x, "f8E4M3FN") if x.dtype == "f8E4M3" else x for x in values]
        results = tensors_of(values, f"nki::{found.kernel.name}")
        for position, output in found.updates.items():
            if is_lazy(tensor := tensors[position]):
                write(tensor, ops.convert(values[output], element_type(tensor.dtype)))
                results[output] = tensor
        return results


def install() -> None:
    frameworks.register(_Torch())


def nki_jit(func: Any = None, **options: Any) -> Any:
    """Make a kernel for PyTorch that may write its results to its arguments."""
    from localneuron.frontends.nki.kernel import traced

    return traced(func, **options)
