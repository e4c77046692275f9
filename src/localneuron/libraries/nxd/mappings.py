"""Differentiable collectives between replicated, sharded and partial tensors, as in Megatron."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.fx import Proxy

from localneuron.libraries.nxd.grid import expert_group, tensor_group
from localneuron.libraries.nxd.groups import Group

Step = Callable[[Tensor], Tensor]
Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """Make `function` a leaf for `torch.fx`, since tracing into it would lose its gradient."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Proxy):
                return value.tracer.create_proxy("call_function", function, args, kwargs)
        return function(*args, **kwargs)

    return cast(Function, call)


class _Paired(torch.autograd.Function):
    """Runs one function in the forward pass, and another on the gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, forward: Step, backward: Step) -> Tensor:
        context.step = backward
        return forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.step(gradient), None, None


def _paired(group: Group, x: Tensor, forward: Step, backward: Step) -> Tensor:
    if group.size() == 1:
        return x
    return _Paired.apply(x, forward, backward) if x.requires_grad else forward(x)


def _unchanged(x: Tensor) -> Tensor:
    return x


def summed(x: Tensor, group: Group) -> Tensor:
    return _paired(group, x, group.all_reduce, _unchanged)


def exchanged(x: Tensor, group: Group, split_dim: int, concat_dim: int) -> Tensor:
    """All-to-all. The gradient goes back the same way."""
    there = partial(group.all_to_all, split_dim=split_dim, concat_dim=concat_dim)
    return _paired(group, x, there, partial(group.all_to_all, split_dim=concat_dim, concat_dim=split_dim))


def _among_experts(x: Tensor, split_dim: int, concat_dim: int, scatter_gather: bool) -> Tensor:
    """With `scatter_gather`, each tensor-parallel rank sends only its share of the tokens."""
    x = scatter_to_sequence_parallel_region(x, 2) if scatter_gather else x
    x = exchanged(x, expert_group(), split_dim, concat_dim)
    return gather_from_sequence_parallel_region(x, 2, False) if scatter_gather else x


@untraced
def enter_expert_parallel_region(x: Tensor, scatter_gather: bool) -> Tensor:
    """Turn [experts, tokens, width] into [this rank's experts, ranks, tokens, width]."""
    return _among_experts(x[:, None], 0, 1, scatter_gather)


@untraced
def exit_expert_parallel_region(x: Tensor, scatter_gather: bool) -> Tensor:
    return _among_experts(x, 1, 0, scatter_gather).squeeze(1)


@untraced
def copy_to_tensor_model_parallel_region(input_: Tensor, process_group: Any = None) -> Tensor:
    group = tensor_group(process_group)
    return _paired(group, input_, _unchanged, group.all_reduce)


@untraced
def reduce_from_tensor_model_parallel_region(input_: Tensor, process_group: Any = None) -> Tensor:
    """All-reduce. Without autograd it works in place, since scripts pass gradients and drop the result."""
    group = tensor_group(process_group)
    if input_.requires_grad:
        return summed(input_, group)
    group.sum_in_place([input_])
    return input_


@untraced
def scatter_to_sequence_parallel_region(
    input_: Tensor, sequence_dimension: int = 0, process_group: Any = None
) -> Tensor:
    group, dim = tensor_group(process_group), sequence_dimension
    return _paired(
        group, input_, lambda x: group.local_shard(x, dim).clone(), partial(group.all_gather, dim=dim)
    )


@untraced
def gather_from_sequence_parallel_region(
    input_: Tensor, sequence_dimension: int = 0, to_model_parallel: bool = True, process_group: Any = None
) -> Tensor:
    """All-gather the sequence. With `to_model_parallel`, the backward pass is a reduce-scatter."""
    group, dim = tensor_group(process_group), sequence_dimension
    back = group.reduce_scatter if to_model_parallel else group.local_shard
    return _paired(group, input_, partial(group.all_gather, dim=dim), partial(back, dim=dim))


@untraced
def reduce_scatter_to_sequence_parallel_region(
    input_: Tensor, sequence_dimension: int = 0, process_group: Any = None
) -> Tensor:
    group, dim = tensor_group(process_group), sequence_dimension
    return _paired(group, input_, partial(group.reduce_scatter, dim=dim), partial(group.all_gather, dim=dim))


def scatter_to_tensor_model_parallel_region(input_: Tensor, process_group: Any = None) -> Tensor:
    return scatter_to_sequence_parallel_region(input_, -1, process_group)


def gather_from_tensor_model_parallel_region(input_: Tensor, process_group: Any = None) -> Tensor:
    return gather_from_sequence_parallel_region(input_, -1, False, process_group)


def scatter_input_channels_to_tensor_model_parallel_region(
    input_: Tensor, process_group: Any = None
) -> Tensor:
    return scatter_to_sequence_parallel_region(input_, 1, process_group)


def gather_from_tensor_model_parallel_region_with_dim(
    input_: Tensor, gather_dim: int, process_group: Any = None
) -> Tensor:
    return gather_from_sequence_parallel_region(input_, gather_dim, False, process_group)


def reduce_scatter_to_tensor_model_parallel_region_with_dim(
    input_: Tensor, partition_dim: int, process_group: Any = None
) -> Tensor:
    return reduce_scatter_to_sequence_parallel_region(input_, partition_dim, process_group)


@untraced
def _gather_along_dim(x: Tensor, partition_dim: int, process_group: Any = None) -> Tensor:
    """All-gather with no gradient. NxD's own models import this and the next, in spite of their names."""
    return tensor_group(process_group).all_gather(x, partition_dim)


@untraced
def _reduce_scatter_along_dim(x: Tensor, partition_dim: int, process_group: Any = None) -> Tensor:
    return tensor_group(process_group).reduce_scatter(x, partition_dim)
