"""Eager mode, which executes a graph after each operator.

In torch-xla's eager mode, even allocating a tensor executes a graph, which fills it with zeros.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from localneuron import settings
from localneuron.frontends.torch.dtypes import element_type
from localneuron.frontends.torch.lazy import live, step
from localneuron.frontends.torch.lazy.tensor import is_lazy, wrap
from localneuron.frontends.torch.lazy.trees import leaves
from localneuron.frontends.torch.private import aten
from localneuron.graph import ops

ALLOCATORS = frozenset({aten.empty.memory_format, aten.empty_strided.default, aten._to_copy.default})


def is_torch_xla_mode() -> bool:
    """Whether this is torch-xla's eager mode. Neuron's eager debug mode compiles no allocations."""
    return step.mode.is_eager and not settings.EAGER_DEBUG_MODE.get()


def _allocate(like: Tensor) -> None:
    step.compute([wrap(ops.full(like.shape, 0, element_type(like.dtype)))])


def execute(result: Any, arguments: Any) -> None:
    """Compute an operator's results, and the arguments that it wrote to, as one graph."""
    tensors = [x for x in leaves(arguments) if is_lazy(x)]
    if not tensors and is_lazy(result) and is_torch_xla_mode():
        _allocate(result)
    step.compute([*leaves(result), *tensors])


def allocating(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a kernel that allocates, so that it executes the graphs that torch-xla's eager mode does."""

    def allocate(*args: Any, **kwargs: Any) -> Tensor:
        result = kernel(*args, **kwargs)
        if is_torch_xla_mode() and live.state.is_tracking and is_lazy(result):
            if isinstance(args[0], Tensor):  # A copy goes into such zeros.
                _allocate(result)
            step.compute([result])
        return result

    return allocate
