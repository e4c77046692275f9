"""The `xla` backend of `torch.distributed`, built on `collectives`.

A group's mesh lists all the groups that run the same collective side by side.
"""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import cache, wraps
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import new_group

from localneuron import differences, settings
from localneuron.errors import DeviceValueError
from localneuron.frontends.torch import private
from localneuron.frontends.torch.distributed import membership
from localneuron.frontends.torch.xla import world
from localneuron.frontends.torch.xla.distributed import collectives
from localneuron.frontends.torch.xla.refusals import (
    DeviceAssertionError,
    DeviceNotImplementedError,
    DeviceTypeError,
)
from localneuron.simulations import current_simulation

_REDUCTIONS = (
    (dist.ReduceOp.SUM, collectives.REDUCE_SUM),
    (dist.ReduceOp.PRODUCT, collectives.REDUCE_MUL),
    (dist.ReduceOp.BAND, collectives.REDUCE_AND),
    (dist.ReduceOp.BOR, collectives.REDUCE_OR),
    (dist.ReduceOp.MIN, collectives.REDUCE_MIN),
    (dist.ReduceOp.MAX, collectives.REDUCE_MAX),
)
_initialisations = itertools.count()

_ABSENT = differences.Refusal(
    "The `xla` backend has no `reduce`, `gather`, `scatter`, `send`, `recv`, `all_to_all` of lists or "
    "`all_reduce_coalesced`.",
    "real library",
    fix="Use all_reduce, all_gather or reduce_scatter, or make a gloo group for CPU tensors.",
    raises=DeviceNotImplementedError,
)
_REDUCTION = differences.Refusal(
    "The `xla` backend has no `ReduceOp.AVG`.",
    "real library",
    fix="Sum, and divide by the group's size.",
    raises=DeviceValueError,
)
_INTO_TENSOR = differences.Refusal(
    "`dist.all_gather_into_tensor` fails on the `xla` backend of torch-xla 2.7.",
    "real library",
    fix="Use xm.all_gather, or dist.all_gather with a list.",
)
_SPLIT_SIZES = differences.Refusal(
    "`dist.all_to_all_single` takes no split sizes on the `xla` backend.",
    "real library",
    fix="Leave them out, and pad the parts to one size.",
    raises=DeviceAssertionError,
)
_IGNORES_GROUP = differences.DeviceFault(
    "In a subgroup, torch-xla's `dist.broadcast` takes the root's place in the group for its global rank, "
    "and its `dist.all_to_all_single` spans the world. Both give the right values here.",
    "real library",
    fix="Call xm.collective_broadcast with a global rank, or xm.all_to_all, and name the groups.",
)
_OTHER_WORLD = differences.Refusal(
    "`init_process_group` refuses another rank or world size than the launcher's.", raises=DeviceValueError
)
_WRAPPER = differences.PossibleRefusal(
    "DDP and FSDP run, though Neuron 2.24 does not support them. FSDP's shards keep their parameters' names.",
    "manual",
)
differences.Harmless(
    "A process group's `timeout` has no effect on the `xla` backend: a job ends by its ranks' states.",
    "real library",
)


def _reduction(options: Any) -> str:
    wanted = getattr(options, "reduceOp", options or dist.ReduceOp.SUM)
    for op, name in _REDUCTIONS:
        if wanted == op:
            return name
    raise _REDUCTION.error(
        f"Invalid reduce op {getattr(wanted, 'op', wanted)}", cause="XLA has no such reduction"
    )


def _absent(name: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise _ABSENT.error(f"The xla backend has no {name}", cause="torch-xla does not implement it")

    return refuse


class ProcessGroupXla(dist.ProcessGroup):
    """A process group whose calls only record collectives, so their `Work` is complete on return."""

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

    def broadcast(self, tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        if (root := world.group(self._mesh)[options.rootRank]) != options.rootRank:
            cause = f"torch-xla sends from rank {options.rootRank}, and not from rank {root}"
            _IGNORES_GROUP.report("On the device, this broadcast may give zeros or wrong values", cause=cause)
        # DDP would take a dry execution's zeros for rank 0's order of its buckets, so it keeps its own.
        is_dry = current_simulation().shapes_only and not tensors[0].is_floating_point()
        if not (is_dry and sys._getframe(1).f_code.co_name == "_pre_forward"):
            collectives.collective_broadcast(tensors, root, self._mesh)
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
        cause = "torch-xla takes the output tensor for a list of lists"
        _INTO_TENSOR.refuse("output with shape [] doesn't match the broadcast shape", cause=cause)
        gathered = collectives.all_gather(tensor, groups=self._mesh)
        return private.finished_work([output.copy_(gathered.reshape(output.shape))])

    allgather_coalesced = allgather  # type: ignore[assignment]

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any = None) -> Any:  # type: ignore[override]
        for output, parts in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, torch.cat(parts), options)
        return private.finished_work(outputs)

    reduce_scatter_coalesced = reduce_scatter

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
        if output_split_sizes or input_split_sizes:
            text = "XLA doesn't support specifying non-empty output_split_sizes and input_split_sizes"
            raise _SPLIT_SIZES.error(text, cause="every rank gets an equal part")
        if self.size() < world.world_size():
            cause = "torch-xla exchanges among all ranks, whatever the group"
            _IGNORES_GROUP.report("On the device, this all-to-all gives wrong values", cause=cause)
        exchanged = collectives.all_to_all(tensor, 0, 0, self.size(), self._mesh)
        return private.finished_work([output.copy_(exchanged)])

    # PyTorch has two names for each of these.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def barrier(self, options: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        """Return at once, as in the SDK. `xm.rendezvous` is the barrier that waits."""
        return private.finished_work([])

    allreduce_coalesced = _absent("all_reduce_coalesced")
    monitored_barrier = _absent("monitored_barrier")
    reduce = _absent("reduce")
    gather = _absent("gather")
    scatter = _absent("scatter")
    alltoall = _absent("all_to_all of lists")
    send = _absent("send")
    recv = recv_anysource = _absent("recv")


def _create(options: Any, pg_options: Any) -> ProcessGroupXla:
    group = ProcessGroupXla(options.store, options.group_rank, options.group_size, options.timeout)
    if ranks := list(options.global_ranks_in_group):
        group._mesh = mesh_for(ranks, pg_options)
    else:
        _join_world(options.group_rank, options.group_size)
    return group


def _join_world(rank: int, size: int) -> None:
    if (rank, size) != (world.global_ordinal(), world.world_size()):
        raise _OTHER_WORLD.error(
            "The process group and the runtime disagree on the world size or the rank",
            cause=f"init_process_group has rank {rank} of {size}, but {settings.RANK.name} is "
            f"{world.global_ordinal()} and {settings.WORLD_SIZE.name} is {world.world_size()}",
            fix="Start the workers with torchrun or torch_xla.launch, and leave both arguments out.",
        )
    if size > 1:
        membership.member()


def _rendezvous(url: str, **kwargs: Any) -> Iterator[tuple[dist.Store, int, int]]:
    store = membership.member().store if world.world_size() > 1 else dist.HashStore()
    yield (
        dist.PrefixStore(f"groups/{next(_initialisations)}", store),
        world.global_ordinal(),
        world.world_size(),
    )


def warn_of_wrapper(name: str, instead: str) -> None:
    cause = "it runs here, but the release notes list it as unsupported on the device"
    _WRAPPER.warn(
        f"Neuron {current_simulation().release.name} does not support {name}",
        cause=cause,
        fix=f"Use {instead}.",
    )


def _with_warning(construct: Callable[..., None]) -> Callable[..., None]:
    @wraps(construct)
    def warning(self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        if any(x.is_xla for x in module.parameters()) and current_simulation().shapes_only:
            kwargs["init_sync"] = False  # It compares the ranks' shapes on the device, and would read zeros.
        construct(self, module, *args, **kwargs)
        if isinstance(self.process_group, ProcessGroupXla):
            warn_of_wrapper("DistributedDataParallel", "the bare model with xm.optimizer_step")

    return warning


@cache
def install() -> None:
    dist.Backend.register_backend("xla", _create, extended_api=True, devices=["xla"])
    for scheme in ("xla", "pjrt"):
        dist.register_rendezvous_handler(scheme, _rendezvous)
    dist.new_group = new_xla_process_group  # type: ignore[assignment]
    wrapper: Any = torch.nn.parallel.DistributedDataParallel
    wrapper.__init__ = _with_warning(wrapper.__init__)


Mesh = list[list[int]]

_NO_GRID = differences.Refusal(
    "With the option `spmd`, a group's ranks must be one row or one column of a grid of all ranks.",
    "real library",
    fix='Name all the groups, with pg_options={"xla_pg_options": {"mesh": ...}}.',
    raises=DeviceValueError,
)
_OPTION = differences.Refusal(
    "`dist.new_group` takes only `ranks`, `timeout`, `backend` and `pg_options`.",
    "real library",
    fix="Leave it out.",
    raises=DeviceTypeError,
)


def mesh_for(ranks: list[int], pg_options: Any) -> Mesh:
    """Return the mesh in the options, or infer one from `ranks`, so that all ranks record one graph."""
    options = pg_options.get("xla_pg_options", {}) if isinstance(pg_options, dict) else {}
    if named := options.get("mesh"):
        if sorted(ranks) not in map(sorted, named):
            raise ValueError(f"The mesh {named} does not hold this group's ranks, {ranks}")
        return named
    size, count = dist.get_world_size(), len(ranks)
    stride = ranks[1] - ranks[0] if count > 1 else 1
    starts = (rank for rank in range(size) if stride > 0 and rank // stride % count == 0)
    mesh = [list(range(start, start + count * stride, stride)) for start in starts]
    is_regular = ranks in mesh and len(mesh) * count == size and not size % (stride * count)
    if options.get("spmd") and not (is_regular and stride in (1, size // count)):
        text = f"Given slice isn't a row or a column of the world. World size: {size}, slice: {ranks}"
        _NO_GRID.refuse(text, cause="torch-xla cannot infer the other groups")
    others = [rank for rank in range(size) if rank not in ranks]
    return mesh if is_regular else [ranks, *(others[at : at + count] for at in range(0, len(others), count))]


def new_xla_process_group(
    ranks: Any = None,
    timeout: timedelta | None = None,
    backend: Any = None,
    pg_options: Any = None,
    **others: Any,
) -> Any:
    for name in others:
        text = f"new_xla_process_group() got an unexpected keyword argument {name!r}"
        _OPTION.refuse(text, cause="importing torch_xla replaces dist.new_group")
    return new_group(ranks, timeout, backend, pg_options, **others)
