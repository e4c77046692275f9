"""The grid of ranks. From outermost to innermost: pipeline, data, context and tensor parallel.

Expert parallelism adds no ranks: neighbouring replicas share the experts among them.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch.distributed as dist

from localneuron.device.collectives.observed import SharedBatch
from localneuron.errors import DeviceError, DeviceValueError
from localneuron.libraries.nxd import groups
from localneuron.libraries.nxd.groups import CpuGroup, Group, Mesh, RecordedGroup, job
from localneuron.simulations import current_events
from localneuron.targets import releases

_PIPELINE, _DATA, _CONTEXT, _TENSOR = range(4)


class Refusal(DeviceError, AssertionError):
    """The error for a condition that NxD checks with an `assert`."""


@cache
def _mesh(shape: tuple[int, ...], axes: tuple[int, ...]) -> Mesh:
    ranks = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), axes, range(-len(axes), 0))
    return tuple(map(tuple, ranks.reshape(-1, math.prod(shape[axis] for axis in axes)).tolist()))


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, int, int, int]
    rank: int
    kind: type[Group]
    expert_degree: int = 1

    def _along(self, *axes: int) -> Group:
        return self.kind(_mesh(self.shape, axes), self.rank)

    @cached_property
    def tensor(self) -> Group:
        return self._along(_TENSOR)

    @cached_property
    def context(self) -> Group:
        return self._along(_CONTEXT)

    @cached_property
    def data(self) -> Group:
        return self._along(_DATA)

    @cached_property
    def pipeline(self) -> Group:
        return self._along(_PIPELINE)

    @cached_property
    def replicas(self) -> Group:
        """The ranks that hold the same weights, and average their gradients."""
        return self._along(_DATA, _CONTEXT)

    def split_replicas(self, size: int) -> tuple[Group, Group]:
        """Divide the replicas into runs of `size`. Return this rank's run, and its like in the other runs."""
        shape = self.shape[_PIPELINE], self.replicas.size() // size, size, self.shape[_TENSOR]
        return self.kind(_mesh(shape, (2,)), self.rank), self.kind(_mesh(shape, (1,)), self.rank)

    @cached_property
    def experts(self) -> Group:
        """The ranks that hold different experts, and exchange their tokens."""
        return self.split_replicas(self.expert_degree)[0]

    @cached_property
    def expert_replicas(self) -> Group:
        """The ranks that hold the same experts."""
        return self.split_replicas(self.expert_degree)[1]

    @cached_property
    def sharing_batch(self) -> Group:
        """The ranks that work on the same samples."""
        return self._along(_PIPELINE, _CONTEXT, _TENSOR)

    def note_batch(self, samples: int) -> None:
        """Tell `check` which ranks share a batch, and how many samples it has if it is split into parts."""
        current_events().record(SharedBatch(self.sharing_batch.ranks, samples))

    @cached_property
    def world(self) -> Group:
        return self._along(_PIPELINE, _DATA, _CONTEXT, _TENSOR)

    def connected(self, group: Group) -> Group:
        """Create the process group of `group`. Every rank must do so for the same meshes, in order."""
        if self.kind is not RecordedGroup and group not in job.process_groups:
            if self.kind is CpuGroup:
                made = [dist.new_group(list(ranks), backend="gloo") for ranks in group.mesh]
                job.process_groups[group] = made[group.mesh.index(group.ranks)]
            else:
                options = {"xla_pg_options": {"mesh": group.as_lists()}}
                job.process_groups[group] = dist.new_group(list(group.ranks), pg_options=options)
        return group

    def sharing_shards(self, copies: int, are_adjacent: bool = False) -> Group:
        """Return the tensor-parallel ranks that hold the same shard of a tensor with `copies` copies."""
        parts = self.tensor.size() // copies
        cuts = [
            slice(i * copies, (i + 1) * copies) if are_adjacent else slice(i, None, parts)
            for i in range(parts)
        ]
        mesh = tuple(ranks[cut] for ranks in self.tensor.mesh for cut in cuts)
        return self.connected(replace(self.tensor, mesh=mesh))

    def among_stages(self, stages: Sequence[int]) -> Group:
        """Return a group of these stages in each pipeline. Every other rank is in a group of its own."""
        joined = [tuple(ranks[stage] for stage in sorted(stages)) for ranks in self.pipeline.mesh]
        alone = [(rank,) for ranks in self.pipeline.mesh for i, rank in enumerate(ranks) if i not in stages]
        group = replace(self.pipeline, mesh=(*joined, *alone))
        return self.connected(group) if self.kind is CpuGroup else group


_ALONE = Grid((1, 1, 1, 1), 0, RecordedGroup)
_recorded: ContextVar[Grid | None] = ContextVar("recorded", default=None)


def find() -> Grid | None:
    return _recorded.get() or job.grid


def current() -> Grid:
    if grid := find():
        return grid
    raise Refusal(
        "intra_layer_model parallel group is not initialized",
        cause="NxD's layers and getters need the parallel state",
        fix="Call initialize_model_parallel() or neuronx_distributed_config() first.",
    )


def establish(grid: Grid | None) -> None:
    job.grid, job.process_groups, job.token_shuffle = grid, {}, None
    if grid:
        for group in (grid.tensor, grid.data, grid.pipeline, grid.context, grid.replicas, grid.world):
            grid.connected(group)
        for group in (grid.experts, grid.expert_replicas):
            grid.connected(group)
        grid.note_batch(0)


def is_recording() -> bool:
    return _recorded.get() is not None


@contextmanager
def recording_as(rank: int, degree: int) -> Iterator[None]:
    """Act as tensor-parallel rank `rank` of `degree`, without any other process.

    Layers build that rank's shard, and keep to that rank after the block. Collectives on lazy tensors
    become nodes over `range(degree)`.
    """
    if not 0 <= rank < degree:
        raise DeviceValueError(f"Invalid rank {rank} of {degree}", cause="ranks count from 0 to degree - 1")
    token = _recorded.set(Grid((1, 1, 1, degree), rank, RecordedGroup))
    try:
        yield
    finally:
        _recorded.reset(token)


def expert_group() -> Group:
    return (find() or _ALONE).experts


def tensor_group(process_group: Any = None) -> Group:
    if process_group is None and not find() and not releases.selected().nxd_layers_need_parallel_state:
        return _ALONE.tensor
    return current().tensor if process_group is None else groups.from_process_group(process_group)
