"""`neuronx_distributed.parallel_layers.parallel_state`: set up the grid of ranks, and ask about it."""

from typing import Any

import torch.distributed as dist

from localneuron import differences
from localneuron.errors import DeviceError, DeviceValueError
from localneuron.frontends.torch.distributed import membership
from localneuron.libraries.nxd import grid
from localneuron.libraries.nxd.grid import Grid, Refusal, current
from localneuron.libraries.nxd.grid import recording_as as recording_as
from localneuron.libraries.nxd.groups import CpuGroup, Group, job
from localneuron.settings.large_training import CPU_MODE

_EXPERTS = differences.NotBuilt(
    "NxD's expert parallelism",
    "The parallel state has no groups for experts. Every tensor-parallel rank holds a shard of each expert.",
)
differences.Matched("Tensor-parallel ranks are neighbours, and pipeline stages lie furthest apart.")


def initialize_model_parallel(
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    context_parallel_size: int = 1,
    expert_model_parallel_size: int = 1,
    skip_collective_init: bool = False,
    lnc_size: int = 1,
) -> None:
    """Create the groups. Tensor-parallel ranks are adjacent, and pipeline stages are furthest apart."""
    if grid.is_recording():
        return
    degrees = {
        "tensor": tensor_model_parallel_size,
        "pipeline": pipeline_model_parallel_size,
        "context": context_parallel_size,
    }
    for name, degree in degrees.items():
        if not isinstance(degree, int) or degree < 1:
            raise DeviceValueError(
                f"Invalid {name} parallel size: {degree!r}", cause="it must be a whole number above 0"
            )
    if expert_model_parallel_size != 1:
        raise _EXPERTS.error("Expert parallelism is not built", cause="expert_model_parallel_size is not 1")
    _check_backend()
    if grid.find():
        raise Refusal(
            "tensor model parallel group is already initialized",
            cause="the parallel state is set once",
            fix="Call destroy_model_parallel() first.",
        )
    world, (tensor, pipeline, context) = dist.get_world_size(), degrees.values()
    data, rest = divmod(world, tensor * pipeline * context)
    if rest:
        legal = ", ".join(str(n) for n in range(1, world + 1) if world % n == 0)
        raise DeviceError(
            f"invalid implied data parallel degree: world_size ({world}) is not divisible by "
            + " x ".join(f"{name} parallel size ({degree})" for name, degree in degrees.items()),
            cause="every replica of the model needs that many ranks",
            fix=f"Make the product of the degrees one of {legal}, or start more workers.",
        )
    if world > 1 and not CPU_MODE.get() and not skip_collective_init:
        membership.member().check_rules()
    kind = CpuGroup if CPU_MODE.get() else Group
    grid.establish(Grid((pipeline, data, context, tensor), dist.get_rank(), kind))


def _check_backend() -> None:
    wanted = "gloo" if CPU_MODE.get() else "xla"
    fix = f'Call torch.distributed.init_process_group("{wanted}") first.'
    if not dist.is_initialized():
        raise Refusal("torch.distributed is not initialized", cause="NxD builds on its world", fix=fix)
    if wanted not in (backend := dist.get_backend()):
        raise DeviceError(
            f"NxD cannot use the backend {backend}",
            cause=f"{CPU_MODE.name} is {int(CPU_MODE.get())}, which needs {wanted}",
            fix=fix,
        )


def model_parallel_is_initialized() -> bool:
    return grid.find() is not None


def destroy_model_parallel() -> None:
    if not grid.is_recording():
        grid.establish(None)


def _public_group(group: Group, as_list: bool) -> Any:
    """Return a group as NxD does. A trace has no process group, so it gets our own `Group`."""
    return group.as_lists() if as_list else job.process_groups.get(group, group)


def get_tensor_model_parallel_group(as_list: bool = False) -> Any:
    return _public_group(current().tensor, as_list)


def get_tensor_model_parallel_replica_groups() -> list[list[int]]:
    return current().tensor.as_lists()


def get_tensor_model_parallel_size() -> int:
    return current().tensor.size()


def get_tensor_model_parallel_rank() -> int:
    return current().tensor.rank()


def get_pipeline_model_parallel_group(as_list: bool = False) -> Any:
    return _public_group(current().pipeline, as_list)


def get_pipeline_model_parallel_replica_groups() -> list[list[int]]:
    return current().pipeline.as_lists()


def get_pipeline_model_parallel_size() -> int:
    return current().pipeline.size()


def get_pipeline_model_parallel_rank() -> int:
    return current().pipeline.rank()


def get_data_parallel_group(as_list: bool = False) -> Any:
    return _public_group(current().data, as_list)


def get_data_parallel_replica_groups() -> list[list[int]]:
    return current().data.as_lists()


def get_data_parallel_size() -> int:
    return current().data.size()


def get_data_parallel_rank() -> int:
    return current().data.rank()


def get_context_model_parallel_group(as_list: bool = False) -> Any:
    return _public_group(current().context, as_list)


def get_context_model_parallel_replica_groups() -> list[list[int]]:
    return current().context.as_lists()


def get_context_model_parallel_size() -> int:
    return current().context.size()


def get_context_model_parallel_rank() -> int:
    return current().context.rank()


def get_context_model_parallel_src_tgt_pairs() -> list[tuple[int, int]]:
    """Pair each rank with the next one in its context-parallel ring."""
    rings = current().context.mesh
    return [(rank, ring[(place + 1) % len(ring)]) for ring in rings for place, rank in enumerate(ring)]


def get_tensor_model_parallel_src_rank() -> int:
    return current().tensor.ranks[0]


def get_data_parallel_src_rank() -> int:
    return current().data.ranks[0]


def get_pipeline_model_parallel_next_rank() -> int:
    stages = current().pipeline
    return stages.ranks[(stages.rank() + 1) % stages.size()]


def get_pipeline_model_parallel_prev_rank() -> int:
    stages = current().pipeline
    return stages.ranks[stages.rank() - 1]


def get_expert_model_parallel_size() -> int:
    return 1


def get_expert_model_parallel_rank() -> int:
    return 0


def get_zero1_sharding_groups(as_list: bool = False) -> Any:
    return _public_group(current().replicas, as_list)


def get_world_group(as_list: bool = False) -> Any:
    return _public_group(current().world, as_list)


def is_global_rank_zero() -> bool:
    place = grid.find()
    return place.rank == 0 if place else not dist.is_initialized() or dist.get_rank() == 0


def rmsg(msg: str) -> str:
    """Prefix a message with this process's ranks."""
    if not (place := grid.find()):
        return f"[rank_{dist.get_rank() if dist.is_initialized() else 0}_pp-1_tp-1_dp-1] {msg}"
    return (
        f"[rank_{place.rank}_pp{place.pipeline.rank()}_tp{place.tensor.rank()}_dp{place.data.rank()}] {msg}"
    )
