"""`torch.distributed`'s backend `xla`, in terms of `xm`'s collectives."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, wraps
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from localneuron import settings
from localneuron.errors import DeviceValueError, warn
from localneuron.frontends.torch import private
from localneuron.frontends.torch.training import world
from localneuron.frontends.torch.training.distributed import collectives, membership

_REDUCTIONS = (
    (dist.ReduceOp.SUM, collectives.REDUCE_SUM),
    (dist.ReduceOp.PRODUCT, collectives.REDUCE_MUL),
    (dist.ReduceOp.BAND, collectives.REDUCE_AND),
    (dist.ReduceOp.BOR, collectives.REDUCE_OR),
    (dist.ReduceOp.MIN, collectives.REDUCE_MIN),
    (dist.ReduceOp.MAX, collectives.REDUCE_MAX),
)
_initialisations = itertools.count()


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
        collectives.collective_broadcast(tensors, world.group(self._mesh)[options.rootRank], self._mesh)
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
    ranks = list(options.global_ranks_in_group)
    if not ranks:
        _join_world(options.group_rank, options.group_size)
    if isinstance(pg_options, dict):
        group._mesh = pg_options.get("xla_pg_options", {}).get("mesh", [])
    if not group._mesh and 0 < len(ranks) < world.world_size():
        group._mesh = _mesh_around(ranks)
    if ranks and sorted(world.group(group._mesh)) != sorted(ranks):
        raise ValueError(f"The mesh {group._mesh} does not hold this group's ranks, {ranks}")
    return group


def _join_world(rank: int, size: int) -> None:
    if (rank, size) != (world.global_ordinal(), world.world_size()):
        raise DeviceValueError(
            "The process group and the runtime disagree on the world size or the rank",
            cause=f"init_process_group has rank {rank} of {size}, but {settings.RANK.name} is "
            f"{world.global_ordinal()} and {settings.WORLD_SIZE.name} is {world.world_size()}",
            fix="Start the workers with torchrun or torch_xla.launch, and leave both arguments out.",
        )
    if size > 1:
        membership.member()


def _mesh_around(ranks: list[int]) -> list[list[int]]:
    """The groups of the same pattern as `ranks`, so that their members record one graph."""
    size, count = world.world_size(), len(ranks)
    stride = ranks[1] - ranks[0] if count > 1 else 1
    starts = (rank for rank in range(size) if stride > 0 and rank // stride % count == 0)
    mesh = [list(range(start, start + count * stride, stride)) for start in starts]
    if ranks in mesh and len(mesh) * count == size:
        return mesh
    others = [rank for rank in range(size) if rank not in ranks]
    return [ranks, *(others[start : start + count] for start in range(0, len(others), count))]


def _rendezvous(url: str, **kwargs: Any) -> Iterator[tuple[dist.Store, int, int]]:
    store = membership.member().store if world.world_size() > 1 else dist.HashStore()
    yield (
        dist.PrefixStore(f"groups/{next(_initialisations)}", store),
        world.global_ordinal(),
        world.world_size(),
    )


def warn_of_wrapper(name: str, instead: str) -> None:
    cause = "it runs here, but the release notes list it as unsupported on the device"
    warn(f"Neuron 2.24 does not support {name}", cause=cause, fix=f"Use {instead}.")


def _with_warning(construct: Callable[..., None]) -> Callable[..., None]:
    @wraps(construct)
    def warning(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if isinstance(self.process_group, ProcessGroupXla):
            warn_of_wrapper("DistributedDataParallel", "the bare model with xm.optimizer_step")

    return warning


@cache
def install() -> None:
    dist.Backend.register_backend("xla", _create, extended_api=True, devices=["xla"])
    for scheme in ("xla", "pjrt"):
        dist.register_rendezvous_handler(scheme, _rendezvous)
    wrapper: Any = torch.nn.parallel.DistributedDataParallel
    wrapper.__init__ = _with_warning(wrapper.__init__)
