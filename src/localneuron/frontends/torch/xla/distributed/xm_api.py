"""The calls of `xla_model` on top of `collectives`: gathers, scatters and gradient averaging."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from localneuron import differences, settings
from localneuron.frontends.torch.xla import steps, world
from localneuron.frontends.torch.xla.distributed import collectives
from localneuron.frontends.torch.xla.distributed.collectives import REDUCE_SUM
from localneuron.frontends.torch.xla.refusals import DeviceIndexError, DeviceTypeError
from localneuron.frontends.torch.xla.world import Groups

_PINNED = differences.Refusal(
    "`xm.all_gather` of a list, and `xm.all_gather_bucketized`, need `pin_layout=False`.",
    "real library",
    fix="Pass pin_layout=False.",
)
_NO_LIST = differences.Refusal(
    "`xm`'s gathers and scatters take several tensors as a list, and not as a tuple.",
    "real library",
    fix="Pass a list.",
    raises=DeviceTypeError,
)
_SCALAR = differences.Refusal(
    "`xm`'s gathers, scatters and `all_to_all` refuse a tensor of no dimensions.",
    "real library",
    fix="Give it one, with tensor[None].",
    raises=DeviceIndexError,
)
_NEGATIVE = differences.Refusal(
    "`xm.reduce_scatter` and `xm.all_to_all` refuse a negative dimension, at which torch-xla aborts.",
    "real library",
    fix="Count the dimension from the front.",
)
_UNMERGED = differences.IgnoredOption(
    "`bucket_cap_mb` of `xm.reduce_scatter_bucketized`", "Each tensor gets a reduce-scatter of its own."
)
differences.Harmless(
    "`pin_layout` has no other effect: collectives get row-major tensors, and a gather is never made of an "
    "all-reduce.",
    "real library",
)


def _check(name: str, tensors: Any, *dims: int, takes_one: bool = True) -> None:
    is_one = isinstance(tensors, Tensor)
    if not (takes_one if is_one else isinstance(tensors, list)):
        wanted = "a Tensor or a list of Tensors" if takes_one else "a list of Tensors"
        text = f"`{name}` needs to be {wanted}, but given {type(tensors)}."
        _NO_LIST.refuse(text, cause="torch-xla checks the type")
    if any(not tensor.dim() for tensor in ([tensors] if is_one else tensors)):
        text = "Dimension specified as 0 but tensor has no dimensions"
        _SCALAR.refuse(text, cause="this collective works along a dimension")
    if min(dims, default=0) < 0:
        _NEGATIVE.refuse(
            f"INVALID_ARGUMENT: dimension {min(dims)} is out-of-bounds", cause="XLA gets it as it is"
        )


def _check_unpinned(pin_layout: bool, call: str) -> None:
    if pin_layout:
        text = f"For {call}, pin_layout=True is not yet supported."
        _PINNED.refuse(text, cause="torch-xla gathers several tensors only with free layouts")


def all_gather(
    value: Any, dim: int = 0, groups: Groups = None, output: Any = None, pin_layout: bool = True
) -> Any:
    _check("value", value)
    if not isinstance(value, Tensor):
        _check_unpinned(pin_layout, "xm.all_gather with list of tensors input")
    elif pin_layout and output is None and world.world_size() == 1 and value.is_cpu:
        return torch.cat([torch.atleast_1d(value)], dim)  # A single worker accepts a CPU tensor.
    return collectives.all_gather(value, dim, groups, output)


def all_gather_bucketized(
    input_list: list[Tensor],
    dim: int = 0,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> Any:
    _check_unpinned(pin_layout, "xm.all_gather_bucketized")
    _check("input_list", input_list, takes_one=False)
    return collectives.all_gather(input_list, dim, groups, output, bucket_cap_mb)


def reduce_scatter(
    reduce_type: str,
    input: Any,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
) -> Any:
    _check("input", input, scatter_dim)
    return collectives.reduce_scatter(reduce_type, input, scale, scatter_dim, shard_count, groups, output)


def reduce_scatter_bucketized(
    reduce_type: str,
    input_list: list[Tensor],
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> Any:
    _check("input_list", input_list, scatter_dim, takes_one=False)
    if bucket_cap_mb:
        _UNMERGED.note("the buckets of xm.reduce_scatter_bucketized")
    return collectives.reduce_scatter(
        reduce_type, input_list, scale, scatter_dim, shard_count, groups, output
    )


def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    _check("value", value, split_dimension, concat_dimension)
    return collectives.all_to_all(value, split_dimension, concat_dimension, split_count, groups)


def fetch_gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [parameter.grad.data for parameter in parameters if parameter.grad is not None]


def all_reduce_bucketized_gradients(
    gradients: Iterable[Tensor], scale: float, groups: Groups, pin_layout: bool, bucket_cap_mb: float = 0
) -> None:
    """Sum in place, with one all-reduce for each bucket. With a cap of 0, each gradient goes alone."""
    listed = list(gradients)
    alone = ([position] for position in range(len(listed)))
    for bucket in collectives.buckets(listed, bucket_cap_mb) if bucket_cap_mb else alone:
        collectives.all_reduce(REDUCE_SUM, [listed[i] for i in bucket], scale, groups)


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Sum the gradients over the group, and divide by the size of the whole world."""
    gradients, chosen = fetch_gradients(optimizer)[::-1], settings.GRADIENT_BUCKET_MB.get()
    cap = settings.BUCKET_CAP_MB.get() if chosen is None else chosen
    all_reduce_bucketized_gradients(gradients, 1 / world.world_size(), groups, pin_layout, cap or math.inf)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: dict[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    reduce_gradients(optimizer, groups)
    loss = optimizer.step(**optimizer_args or {})
    if barrier:
        steps.mark_step()
    return loss
