"""`xm`'s collectives. `world.group` admits only a world of one, where each gives back what it is given."""

import io
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TextIO

import torch
from torch import Tensor

from localneuron.errors import DeviceError
from localneuron.frontends.torch.training import devices, steps, transfers, world
from localneuron.frontends.torch.training.world import Groups

REDUCE_SUM, REDUCE_MUL, REDUCE_AND, REDUCE_OR, REDUCE_MIN, REDUCE_MAX = _REDUCTIONS = (
    "sum",
    "mul",
    "and",
    "or",
    "min",
    "max",
)

Tensors = Tensor | Sequence[Tensor]


def _check_reduction(reduce_type: str) -> None:
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"Unknown AllReduce type: {reduce_type!r}. It must be one of {_REDUCTIONS}")


def _check_count(name: str, count: int, groups: Groups) -> None:
    if count != (size := len(world.group(groups))):
        raise ValueError(f"{name} must be the size of the group, {size}, got {count}")


def _on_device(tensor: Tensor) -> Tensor:
    if not devices.is_xla_tensor(tensor) and devices.device_count():
        raise DeviceError(
            f"Input tensor is not an XLA tensor: {tensor.type()}",
            cause="collectives run on the device",
            fix="Move the tensor with .to(device), or use xm.mesh_reduce for values on the host.",
        )
    return tensor


def _each(function: Callable[[Tensor], Tensor], inputs: Tensors, output: Any) -> Any:
    """For a tensor or for a list of them. The results go into `output`, if there is one."""
    if not isinstance(inputs, Tensor):
        outputs = [None] * len(inputs) if output is None else output
        if len(outputs) != len(inputs):
            raise ValueError(f"`output` length doesn't match `input` length: {len(outputs)} vs {len(inputs)}")
        return [_each(function, *pair) for pair in zip(inputs, outputs, strict=True)]
    result = function(_on_device(inputs))
    return result if output is None else output.copy_(result)


def _whole_along(dim: int) -> Callable[[Tensor], Tensor]:
    def whole(tensor: Tensor) -> Tensor:
        result = torch.atleast_1d(tensor)
        result.size(dim)  # Checks it.
        return result.clone()

    return whole


def all_reduce(
    reduce_type: str, inputs: Tensors, scale: float = 1.0, groups: Groups = None, pin_layout: bool = True
) -> Any:
    """A tensor gives a new tensor, and a list is reduced in place. A lone worker skips `scale`."""
    _check_reduction(reduce_type)
    world.group(groups)
    return inputs.clone() if isinstance(inputs, Tensor) else inputs


def all_gather(
    value: Tensors, dim: int = 0, groups: Groups = None, output: Any = None, pin_layout: bool = True
) -> Any:
    world.group(groups)
    return _each(_whole_along(dim), value, output)


def all_gather_bucketized(
    input_list: Sequence[Tensor],
    dim: int = 0,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> Any:
    return all_gather(input_list, dim, groups, output)


def reduce_scatter(
    reduce_type: str,
    input: Tensors,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
) -> Any:
    _check_reduction(reduce_type)
    _check_count("shard_count", shard_count, groups)
    whole = _whole_along(scatter_dim)
    return _each(lambda x: whole(x if scale == 1 else (x * scale).to(x.dtype)), input, output)


def reduce_scatter_bucketized(
    reduce_type: str,
    input_list: Sequence[Tensor],
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> Any:
    return reduce_scatter(reduce_type, input_list, scale, scatter_dim, shard_count, groups, output)


def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    _check_count("split_count", split_count, groups)
    return _whole_along(concat_dimension)(_each(_whole_along(split_dimension), value, None))


def collective_permute(value: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """`pairs` are (source, target). A worker that is nobody's target gets zeros."""
    ranks = world.group()
    if any(len(pair) != 2 or not set(pair) <= set(ranks) for pair in pairs):
        raise ValueError(f"pairs must be (source, target) among the ranks {ranks}, got {pairs}")
    return _on_device(value).clone() if pairs else torch.zeros_like(_on_device(value))


def collective_broadcast(
    tensors: Sequence[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    """In place."""
    if root_ordinal not in (ranks := world.group(groups)):
        raise ValueError(f"root_ordinal must be one of the ranks {ranks}, got {root_ordinal}")


def broadcast_master_param(model: torch.nn.Module) -> None:
    collective_broadcast([*model.parameters(), *model.buffers()])
    steps.mark_step()


# Gradients


def fetch_gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [parameter.grad.data for parameter in parameters if parameter.grad is not None]


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Sum the gradients over the group, and divide by the size of the whole world."""
    all_reduce(REDUCE_SUM, fetch_gradients(optimizer), 1 / world.world_size(), groups)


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


# Between hosts


def rendezvous(tag: str, payload: bytes = b"", replicas: Iterable[int] = ()) -> list[bytes]:
    """Mark a step and wait for every worker. Gives their payloads in rank order."""
    if (ranks := sorted(replicas)) and ranks != world.group():
        raise ValueError("Only global rendezvous is supported")
    if not isinstance(payload, bytes):
        raise TypeError(f"`payload` must be bytes, not {type(payload)}")
    steps.mark_step()
    return world.exchange(payload)


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    """`reduce_fn` of a list of every worker's `data`, whose tensors arrive on the CPU."""
    stream = io.BytesIO()
    torch.save(transfers.to_cpu(data), stream)
    payloads = rendezvous(tag, stream.getvalue())
    return reduce_fn([torch.load(io.BytesIO(payload), weights_only=False) for payload in payloads])


def do_on_ordinals(
    target: Callable[..., Any], data: Sequence[Any] = (), ordinals: Sequence[int] = (0,)
) -> Any:
    """Call `target` with CPU copies of `data` on these ranks. The others only compute it."""
    is_chosen = world.global_ordinal() in ordinals
    data = transfers.to_cpu(data, convert=is_chosen)
    result = target(*data) if is_chosen else None
    rendezvous("torch_xla.core.xla_model.do_on_ordinals")
    return result


def master_print(*args: Any, fd: TextIO | None = None, local: bool = False, flush: bool = False) -> None:
    if world.is_master_ordinal(local=local):
        print(*args, file=fd or sys.stdout, flush=flush)
