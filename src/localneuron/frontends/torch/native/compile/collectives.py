"""Lower PyTorch's functional collectives to a graph's own, so that they are compiled and timed with it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.lazy.tensor import read, wrap
from localneuron.graph import collectives, ops
from localneuron.graph.collectives import Groups

_COMBINERS = {"sum": "add", "avg": "add", "product": "multiply", "min": "minimum", "max": "maximum"}
_COMBINERS |= {"band": "and", "bor": "or"}

_UNBUILT = differences.NotBuilt(
    "Inside `torch.compile`: `all_to_all_single` with uneven splits, and reductions by XOR",
    "A graph's collectives have equal parts, and no XOR. Call these outside the compiled region.",
)


def _group(name: Any) -> Any:
    return dist.distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name  # type: ignore[arg-type]


def _ranks(name: Any) -> Groups:
    return [dist.get_process_group_ranks(_group(name))]


def _reduced(x: Tensor, reduction: str, ranks: Groups, build: Callable[..., Any]) -> Tensor:
    if reduction not in _COMBINERS:
        raise _UNBUILT.error(
            f"The reduction {reduction!r} is not built in a compiled graph",
            cause="a graph's collectives have no such combiner",
            fix="Call the collective outside the compiled region.",
        )
    if len(ranks[0]) == 1:
        return x.clone()
    total = wrap(build(_COMBINERS[reduction], read(x)))
    return (total / len(ranks[0])).to(x.dtype) if reduction == "avg" else total


def all_reduce(x: Tensor, reduction: str, group: Any) -> Tensor:
    ranks = _ranks(group)
    return _reduced(x, reduction, ranks, lambda how, value: collectives.all_reduce(how, [value], ranks))


def reduce_scatter(x: Tensor, reduction: str, size: int, group: Any) -> Tensor:
    ranks = _ranks(group)
    return _reduced(x, reduction, ranks, lambda how, value: collectives.reduce_scatter(how, value, 0, ranks))


def all_gather(x: Tensor, size: int, group: Any) -> Tensor:
    rows = ops.reshape(read(x), x.shape or (1,))
    return wrap(collectives.all_gather([rows], 0, _ranks(group)) if size > 1 else rows)


def _all_to_all(x: Tensor, gathered: int, split: int, group: Any) -> Tensor:
    ranks = _ranks(group)
    return wrap(collectives.all_to_all(read(x), split, gathered, ranks)) if len(ranks[0]) > 1 else x.clone()


def all_to_all_single(x: Tensor, received: Sequence[int], sent: Sequence[int], group: Any) -> Tensor:
    if len({*received, *sent}) > 1:
        raise _UNBUILT.error(
            "all_to_all_single with uneven splits is not built in a compiled graph",
            cause=f"it sends {list(sent)} rows and receives {list(received)}",
            fix="Pad the parts to one size, or call it outside the compiled region.",
        )
    return _all_to_all(x, 0, 0, group)


def broadcast(x: Tensor, source: int, group: Any) -> Tensor:
    ranks = list(_ranks(group)[0])
    ranks.insert(0, ranks.pop(source))
    return wrap(collectives.broadcast(read(x), [ranks])) if len(ranks) > 1 else x.clone()


def _for_each(lowering: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    return lambda tensors, *rest: [lowering(x, *rest) for x in tensors]


LOWERINGS: dict[str, Callable[..., Any]] = {
    "_c10d_functional::all_reduce": all_reduce,
    "_c10d_functional::all_reduce_coalesced": _for_each(all_reduce),
    "_c10d_functional::all_gather_into_tensor": all_gather,
    "_c10d_functional::all_gather_into_tensor_coalesced": _for_each(all_gather),
    "_c10d_functional::reduce_scatter_tensor": reduce_scatter,
    "_c10d_functional::reduce_scatter_tensor_coalesced": _for_each(reduce_scatter),
    "_c10d_functional::all_to_all_single": all_to_all_single,
    "_c10d_functional::broadcast": broadcast,
    "_c10d_functional::wait_tensor": torch.clone,
    "_c10d_functional::_wrap_tensor_autograd": torch.clone,
    "_dtensor::shard_dim_alltoall": _all_to_all,
}
