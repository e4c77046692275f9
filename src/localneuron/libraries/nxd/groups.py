"""Process groups and their collectives. These have no gradients: `mappings` adds them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from localneuron import settings
from localneuron.errors import DeviceError, warn
from localneuron.frontends.torch.lazy import sources
from localneuron.frontends.torch.lazy.tensor import is_lazy, read, wrap
from localneuron.frontends.torch.xla.distributed import collectives, rendezvous
from localneuron.graph import collectives as nodes
from localneuron.graph import rewrite
from localneuron.graph.ir import Node

Mesh = tuple[tuple[int, ...], ...]

_BUCKET_MB = 512
_COMBINERS = {"sum": "add", "max": "maximum", "min": "minimum"}
_GLOO_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}


@dataclass
class JobState:
    """NxD's parallel state.

    It lasts as long as the `torch.distributed` world that it describes, and so is no part of a `Simulation`:
    CPU mode has no device, and a data loader's forked worker still asks for its rank.
    """

    grid: Any = None
    token_shuffle: "Group | None" = None
    # These are not fields of a `Group`, so that a layer which holds one can be copied and pickled.
    process_groups: dict["Group", Any] = field(default_factory=dict)


job = JobState()
_is_graph_shared = ContextVar("is_graph_shared", default=False)


@contextmanager
def sharing_one_graph() -> Iterator[None]:
    """Record a graph that will run on every rank. Asking for the rank in this block gives a warning."""
    token = _is_graph_shared.set(True)
    try:
        yield
    finally:
        _is_graph_shared.reset(token)


@dataclass(frozen=True)
class Group:
    """A group of ranks on the device. `mesh` lists all the groups that run a collective together."""

    mesh: Mesh
    member: int  # This process's rank in the world.

    @property
    def ranks(self) -> tuple[int, ...]:
        return next(ranks for ranks in self.mesh if self.member in ranks)

    def size(self) -> int:
        return len(self.ranks)

    def rank(self) -> int:
        return self.ranks.index(self.member)

    def as_lists(self) -> list[list[int]]:
        return [list(ranks) for ranks in self.mesh]

    def all_reduce(self, x: Tensor, reduction: str = "sum") -> Tensor:
        return x if self.size() == 1 or x.is_meta else self._all_reduce(x.detach(), reduction)

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        if self.size() == 1:
            return x
        return torch.cat([x] * self.size(), dim) if x.is_meta else self._all_gather(x.detach(), dim % x.dim())

    def reduce_scatter(self, x: Tensor, dim: int) -> Tensor:
        self._share(x, dim)
        if self.size() == 1:
            return x
        if x.is_meta:
            return x.narrow(dim, 0, self._share(x, dim)).contiguous()
        return self._reduce_scatter(x.detach(), dim % x.dim())

    def all_to_all(self, x: Tensor, split_dim: int, concat_dim: int) -> Tensor:
        """Send each rank its part of `split_dim`, and join the parts that arrive along `concat_dim`."""
        if self.size() == 1:
            return x
        if x.is_meta:
            return torch.cat([self.local_shard(x, split_dim)] * self.size(), concat_dim)
        self._share(x, split_dim)
        return self._all_to_all(x.detach(), split_dim, concat_dim)

    def local_shard(self, x: Tensor, dim: int) -> Tensor:
        share = self._share(x, dim)
        return x.narrow(dim, self.rank() * share, share).contiguous()

    def sum_in_place(self, tensors: Sequence[Tensor], scale: float = 1.0) -> None:
        if self.size() > 1 and tensors and not tensors[0].is_meta:
            self._sum_in_place([x.detach() for x in tensors], scale)
        elif scale != 1:
            for x in tensors:
                x.detach().mul_(scale)

    def gather_objects(self, tag: str, value: Any = None) -> list[Any]:
        """All-gather a Python object. It goes through the hosts, so it also works in a dry run."""
        return [value] if self.size() == 1 else self._gather_objects(tag, value)

    def _gather_objects(self, tag: str, value: Any) -> list[Any]:
        return rendezvous.gather_objects(tag, value, self.ranks)

    def _share(self, x: Tensor, dim: int) -> int:
        if x.shape[dim] % self.size():
            raise DeviceError(
                f"{x.shape[dim]} is not divisible by {self.size()}",
                cause=f"dimension {dim} of a tensor of shape {list(x.shape)} is split among the ranks",
                fix=f"Pad that dimension to a multiple of {self.size()}.",
            )
        return x.shape[dim] // self.size()

    def _all_reduce(self, x: Tensor, reduction: str) -> Tensor:
        return collectives.all_reduce(reduction, x, groups=self.mesh)

    def _all_gather(self, x: Tensor, dim: int) -> Tensor:
        return collectives.all_gather(x, dim, self.mesh)

    def _reduce_scatter(self, x: Tensor, dim: int) -> Tensor:
        return collectives.reduce_scatter("sum", x, 1.0, dim, self.size(), self.mesh)

    def _all_to_all(self, x: Tensor, split_dim: int, concat_dim: int) -> Tensor:
        return collectives.all_to_all(x, split_dim, concat_dim, self.size(), self.mesh)

    def _sum_in_place(self, tensors: list[Tensor], scale: float) -> None:
        for bucket in collectives.buckets(tensors, settings.GRADIENT_BUCKET_MB.get() or _BUCKET_MB):
            collectives.all_reduce("sum", [tensors[i] for i in bucket], scale, self.mesh)


class _UnbucketedGroup(Group):
    def _sum_in_place(self, tensors: list[Tensor], scale: float) -> None:
        for x in tensors:
            total = self._all_reduce(x, "sum")
            x.copy_(total if scale == 1 else total * scale)


class CpuGroup(_UnbucketedGroup):
    """A group of ranks in CPU mode, on gloo."""

    def _gather_objects(self, tag: str, value: Any) -> list[Any]:
        values = [None] * self.size()
        dist.all_gather_object(values, value, job.process_groups[self])
        return values

    def _all_reduce(self, x: Tensor, reduction: str) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, _GLOO_REDUCTIONS[reduction], job.process_groups[self])
        return total

    def _all_gather(self, x: Tensor, dim: int) -> Tensor:
        parts = [x.new_empty(x.shape) for _ in self.ranks]
        dist.all_gather(parts, x.contiguous(), job.process_groups[self])
        return torch.cat(parts, dim)

    def _reduce_scatter(self, x: Tensor, dim: int) -> Tensor:
        return self.local_shard(self._all_reduce(x, "sum"), dim)

    def _all_to_all(self, x: Tensor, split_dim: int, concat_dim: int) -> Tensor:
        return torch.cat(
            [self.local_shard(each, split_dim) for each in self._all_gather(x[None], 0)], concat_dim
        )


class RecordedGroup(_UnbucketedGroup):
    """The ranks of a traced model. Collectives become graph nodes, and there is no other process."""

    def rank(self) -> int:
        if _is_graph_shared.get() and self.size() > 1:
            warn(
                "The model depends on its rank, and every core will compute as rank 0",
                cause="only rank 0's graph is compiled, so results are wrong, here as on the device",
                fix="Give ParallelEmbedding shard_across_embedding=True or use_spmd_rank=True, and "
                "RowParallelLinear input_is_parallel=True. Elsewhere, take the rank from an SPMDRank.",
            )
        return super().rank()

    def _all_reduce(self, x: Tensor, reduction: str) -> Tensor:
        return _recorded(x, lambda value: nodes.all_reduce(_COMBINERS[reduction], [value], self.mesh))

    def _all_gather(self, x: Tensor, dim: int) -> Tensor:
        return _recorded(x, lambda value: nodes.all_gather([value], dim, self.mesh))

    def _reduce_scatter(self, x: Tensor, dim: int) -> Tensor:
        return _recorded(x, lambda value: nodes.reduce_scatter("add", value, dim, self.mesh))


def _recorded(x: Tensor, build: Callable[[Node], Node]) -> Tensor:
    if not is_lazy(x):
        raise DeviceError(
            f"Input tensor is not an XLA tensor: {x.type()}",
            cause="this process holds one rank's shard, and the other ranks exist only in the traced model",
            fix="Call the traced model, or build this one with a degree of 1.",
        )
    node = build(read(x))
    rewrite.attribute_to(sources.source_of(f"xla::{node.op}"), [node])
    return wrap(node)


def from_process_group(process_group: Any) -> Group:
    """Convert any group that a user may pass to a layer."""
    if isinstance(process_group, Group):
        return process_group
    ranks = tuple(dist.get_process_group_ranks(process_group))
    if dist.get_backend(process_group) == "xla":
        return Group(tuple(map(tuple, process_group._mesh)) or (ranks,), dist.get_rank())
    group = CpuGroup((ranks,), dist.get_rank())
    job.process_groups[group] = process_group
    return group
