"""`torch.distributed`'s backend `xla`, in terms of `xm`'s collectives."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from localneuron.frontends.torch import private
from localneuron.frontends.torch.training import collectives, world

_REDUCTIONS = (
    (dist.ReduceOp.SUM, collectives.REDUCE_SUM),
    (dist.ReduceOp.PRODUCT, collectives.REDUCE_MUL),
    (dist.ReduceOp.BAND, collectives.REDUCE_AND),
    (dist.ReduceOp.BOR, collectives.REDUCE_OR),
    (dist.ReduceOp.MIN, collectives.REDUCE_MIN),
    (dist.ReduceOp.MAX, collectives.REDUCE_MAX),
)


def _reduction(options: Any) -> str:
    wanted = getattr(options, "reduceOp", options or dist.ReduceOp.SUM)
    for op, name in _REDUCTIONS:
        if wanted == op:
            return name
    raise ValueError(f"Invalid reduce op {getattr(wanted, 'op', wanted)}")


def _absent(name: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"The xla backend has no {name}, on the device either")

    return refuse


class ProcessGroupXla(dist.ProcessGroup):
    """Each call only records its collective, so its work is done on return."""

    def __init__(self, prefix_store: Any, rank: int, size: int, timeout: Any) -> None:
        world.check_size(size, "the size of the process group")
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._mesh: list[list[int]] = []  # All the groups that run a collective side by side.
        self._name = ""

    def getBackendName(self) -> str:
        return "xla"

    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> Any:
        return self._name

    def allreduce(self, tensors: list[Tensor], options: Any = None) -> Any:  # type: ignore[override]
        return private.finished_work(collectives.all_reduce(_reduction(options), tensors, groups=self._mesh))

    allreduce_coalesced = allreduce  # type: ignore[assignment]

    def broadcast(self, tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        collectives.collective_broadcast(tensors, options.rootRank, self._mesh)
        return private.finished_work(tensors)

    @torch.no_grad()
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any = None) -> Any:  # type: ignore[override]
        for parts, tensor in zip(outputs, inputs, strict=True):
            if len(parts) != self.size():
                raise ValueError(
                    f"Expected {self.size()} output tensors, one for each rank, got {len(parts)}"
                )
            gathered = collectives.all_gather(tensor.unsqueeze(0), groups=self._mesh)
            for part, value in zip(parts, gathered, strict=True):
                part.copy_(value)
        return private.finished_work([part for parts in outputs for part in parts])

    @torch.no_grad()
    def all_gather_single(self, output: Tensor, tensor: Tensor, options: Any = None) -> Any:
        gathered = collectives.all_gather(tensor, groups=self._mesh)
        return private.finished_work([output.copy_(gathered.reshape(output.shape))])

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any = None) -> Any:  # type: ignore[override]
        for output, parts in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, torch.stack(parts), options)
        return private.finished_work(outputs)

    @torch.no_grad()
    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, options: Any = None) -> Any:
        shard = collectives.reduce_scatter(_reduction(options), tensor, 1.0, 0, self.size(), self._mesh)
        return private.finished_work([output.copy_(shard.reshape(output.shape))])

    @torch.no_grad()
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        options: Any = None,
    ) -> Any:
        if len({*output_split_sizes, *input_split_sizes}) > 1:
            _absent("all_to_all_single with uneven splits")()
        exchanged = collectives.all_to_all(tensor, 0, 0, self.size(), self._mesh)
        return private.finished_work([output.copy_(exchanged)])

    # PyTorch has two names for each of these.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def barrier(self, options: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        """It waits for nobody, as in the SDK. `xm.rendezvous` does."""
        return private.finished_work([])

    reduce = _absent("reduce")
    gather = _absent("gather")
    scatter = _absent("scatter")
    alltoall = _absent("all_to_all of lists")
    send = _absent("send")
    recv = recv_anysource = _absent("recv")


def _create(options: Any, pg_options: Any) -> ProcessGroupXla:
    group = ProcessGroupXla(options.store, options.group_rank, options.group_size, options.timeout)
    if isinstance(pg_options, dict):
        group._mesh = pg_options.get("xla_pg_options", {}).get("mesh", [])
    return group


def _rendezvous(url: str, **kwargs: Any) -> Iterator[tuple[dist.Store, int, int]]:
    yield dist.HashStore(), world.global_ordinal(), len(world.group())


@cache
def install() -> None:
    dist.Backend.register_backend("xla", _create, extended_api=True, devices=["xla"])
    for scheme in ("xla", "pjrt"):
        dist.register_rendezvous_handler(scheme, _rendezvous)
