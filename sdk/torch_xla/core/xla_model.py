from localneuron.frontends import names as _names
from localneuron.frontends.torch.xla.closures import add_step_closure
from localneuron.frontends.torch.xla.deprecation import get_ordinal, mark_step, xla_device, xrt_world_size
from localneuron.frontends.torch.xla.devices import (
    MemoryInfo,
    fork_rng,
    get_memory_info,
    get_rng_state,
    get_xla_supported_devices,
    is_xla_tensor,
    set_replication,
    set_rng_state,
    xla_device_hw,
    xla_device_kind,
    xla_real_devices,
    xla_replication_devices,
)
from localneuron.frontends.torch.xla.distributed.collectives import (
    REDUCE_AND,
    REDUCE_MAX,
    REDUCE_MIN,
    REDUCE_MUL,
    REDUCE_OR,
    REDUCE_SUM,
    all_reduce,
    broadcast_master_param,
    collective_broadcast,
    collective_permute,
)
from localneuron.frontends.torch.xla.distributed.rendezvous import (
    do_on_ordinals,
    master_print,
    mesh_reduce,
    rendezvous,
    xla_rendezvous,
)
from localneuron.frontends.torch.xla.distributed.xm_api import (
    all_gather,
    all_gather_bucketized,
    all_reduce_bucketized_gradients,
    all_to_all,
    optimizer_step,
    reduce_gradients,
    reduce_scatter,
    reduce_scatter_bucketized,
)
from localneuron.frontends.torch.xla.distributed.xm_api import fetch_gradients as _fetch_gradients
from localneuron.frontends.torch.xla.graph_dumps import get_stablehlo, get_stablehlo_bytecode
from localneuron.frontends.torch.xla.nested import ToXlaTensorArena
from localneuron.frontends.torch.xla.recomputation import optimization_barrier_
from localneuron.frontends.torch.xla.saving import save
from localneuron.frontends.torch.xla.steps import unlazy, wait_device_ops
from localneuron.frontends.torch.xla.transfers import check_view_sharing, send_cpu_data_to_device
from localneuron.frontends.torch.xla.transfers import maybe_convert_to_cpu as _maybe_convert_to_cpu
from localneuron.frontends.torch.xla.unsupported import ShardingSpec, recv, send
from localneuron.frontends.torch.xla.utilities import RateTracker
from localneuron.frontends.torch.xla.world import is_master_ordinal
from localneuron.frontends.torch.xla.world import local_ordinal as get_local_ordinal

__all__ = [
    "REDUCE_AND",
    "REDUCE_MAX",
    "REDUCE_MIN",
    "REDUCE_MUL",
    "REDUCE_OR",
    "REDUCE_SUM",
    "MemoryInfo",
    "RateTracker",
    "ShardingSpec",
    "ToXlaTensorArena",
    "_fetch_gradients",
    "_maybe_convert_to_cpu",
    "add_step_closure",
    "all_gather",
    "all_gather_bucketized",
    "all_reduce",
    "all_reduce_bucketized_gradients",
    "all_to_all",
    "broadcast_master_param",
    "check_view_sharing",
    "collective_broadcast",
    "collective_permute",
    "do_on_ordinals",
    "fork_rng",
    "get_local_ordinal",
    "get_memory_info",
    "get_ordinal",
    "get_rng_state",
    "get_stablehlo",
    "get_stablehlo_bytecode",
    "get_xla_supported_devices",
    "is_master_ordinal",
    "is_xla_tensor",
    "mark_step",
    "master_print",
    "mesh_reduce",
    "optimization_barrier_",
    "optimizer_step",
    "recv",
    "reduce_gradients",
    "reduce_scatter",
    "reduce_scatter_bucketized",
    "rendezvous",
    "save",
    "send",
    "send_cpu_data_to_device",
    "set_replication",
    "set_rng_state",
    "unlazy",
    "wait_device_ops",
    "xla_device",
    "xla_device_hw",
    "xla_device_kind",
    "xla_real_devices",
    "xla_rendezvous",
    "xla_replication_devices",
    "xrt_world_size",
]

_names.follow_release(globals())
