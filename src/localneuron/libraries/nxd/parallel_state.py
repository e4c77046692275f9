"""`neuronx_distributed.parallel_layers.parallel_state`: set up the grid of ranks, and ask about it."""

from typing import Any

import torch.distributed as dist

from localneuron import differences
from localneuron.errors import DeviceError, DeviceValueError
from localneuron.frontends.torch.distributed import membership
from localneuron.frontends.torch.xla.refusals import DeviceNotImplementedError
from localneuron.libraries.nxd import grid
from localneuron.libraries.nxd.grid import Grid, Refusal, current
from localneuron.libraries.nxd.grid import recording_as as recording_as
from localneuron.libraries.nxd.groups import CpuGroup, Group, job
from localneuron.settings.large_training import CPU_MODE
from localneuron.simulations import current_simulation

_EXPERTS_AT_FOUR = differences.Refusal(
    "On Trn1, NxD has no expert parallelism at a tensor-parallel degree of 4.",
    "real library",
    fix="Use a tensor-parallel degree of 1, 2, 8 or 32.",
    raises=DeviceNotImplementedError,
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
    for name, degree in (degrees | {"expert": expert_model_parallel_size}).items():
        if not isinstance(degree, int) or degree < 1:
            raise DeviceValueError(
                f"Invalid {name} parallel size: {degree!r}", cause="it must be a whole number above 0"
            )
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
    check_expert_degree(expert_model_parallel_size, data * context, tensor)
    if world > 1 and not CPU_MODE.get() and not skip_collective_init:
        membership.member().check_rules()
    kind = CpuGroup if CPU_MODE.get() else Group
    grid.establish(Grid((pipeline, data, context, tensor), dist.get_rank(), kind, expert_model_parallel_size))


def check_expert_degree(experts: int, replicas: int, tensor: int) -> None:
    if replicas % experts:
        raise DeviceError(
            f"invalid implied expert data parallel degree: {replicas} replicas are not divisible by "
            f"expert_model_parallel_size ({experts})",
            cause="the replicas of the model share the experts among them",
            fix="Use a divisor of the world size over the tensor and pipeline degrees, or start more "
            "workers.",
        )
    if (
        experts > 1
        and tensor == 4
        and not CPU_MODE.get()
        and current_simulation().instance.chip.interleaves_groups_of_four
    ):
        _EXPERTS_AT_FOUR.refuse(
            "TP=4 case not yet implemented for expert parallelism",
            cause="on this chip, NxD lays out groups of 4 ranks in a way of their own",
        )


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


def get_expert_model_parallel_group(as_list: bool = False) -> Any:
    return _public_group(current().experts, as_list)


def get_expert_model_parallel_replica_groups() -> list[list[int]]:
    return current().experts.as_lists()


def get_expert_model_parallel_size() -> int:
    return grid.expert_group().size()


def get_expert_model_parallel_rank() -> int:
    return grid.expert_group().rank()


def get_expert_data_parallel_group(as_list: bool = False) -> Any:
    return _public_group(current().expert_replicas, as_list)


def get_expert_data_parallel_replica_groups() -> list[list[int]]:
    return current().expert_replicas.as_lists()


def get_expert_data_parallel_size() -> int:
    return current().expert_replicas.size()


def get_expert_data_parallel_rank() -> int:
    return current().expert_replicas.rank()


def get_experts_for_expert_parallel_rank(
    expert_parallel_rank: int, total_number_of_experts: int, expert_model_parallel_size: int
) -> list[int]:
    if total_number_of_experts % expert_model_parallel_size:
        raise Refusal(
            f"{total_number_of_experts} is not divisible by {expert_model_parallel_size}",
            cause="each expert-parallel rank holds an equal number of experts",
        )
    count = total_number_of_experts // expert_model_parallel_size
    return list(range(expert_parallel_rank * count, (expert_parallel_rank + 1) * count))


def check_token_shuffle_size(size: int, replicas: int) -> None:
    if size < 1 or replicas % size:
        raise Refusal(
            f"invalid implied shuffle group size: `data_parallel_size` ({replicas}) is not divisible by "
            f"token_shuffle_group_size ({size})",
            cause="tokens are shuffled among the replicas of the model",
        )


def initialize_token_shuffle_group(token_shuffle_group_size: int = 1) -> None:
    place = current()
    check_token_shuffle_size(token_shuffle_group_size, place.data.size())
    if job.token_shuffle and job.token_shuffle.size() != token_shuffle_group_size:
        raise Refusal(
            "Currently the library supports only token shuffle group size for all layers.",
            cause=f"an earlier layer shuffles among {job.token_shuffle.size()} ranks",
        )
    job.token_shuffle = place.connected(place.split_replicas(token_shuffle_group_size)[0])


def token_shuffle_group() -> Group:
    if not job.token_shuffle:
        raise Refusal(
            "token_shuffle parallel group is not initialized",
            cause="no MoE layer has a token_shuffle_group_size",
            fix="Call initialize_token_shuffle_group() first.",
        )
    return job.token_shuffle


def get_token_shuffle_group(as_list: bool = False) -> Any:
    return _public_group(token_shuffle_group(), as_list)


def get_token_shuffle_replica_groups() -> list[list[int]]:
    return token_shuffle_group().as_lists()


def get_token_shuffle_group_size() -> int:
    return token_shuffle_group().size()


def destroy_token_shuffle_group() -> None:
    job.token_shuffle = None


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
