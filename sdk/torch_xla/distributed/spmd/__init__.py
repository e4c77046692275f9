from localneuron.frontends.torch.xla.distributed.fsdp_utils import (
    XLAPatchedLinear,
    xla_patched_nn_linear_forward,
)
from localneuron.frontends.torch.xla.unsupported import (
    HybridMesh,
    Mesh,
    ShardingSpec,
    XLAShardedTensor,
    clear_sharding,
    disable_manual_sharding,
    enable_manual_sharding,
    get_1d_mesh,
    get_global_mesh,
    mark_sharding,
    set_global_mesh,
)
from torch_xla.distributed.spmd import xla_sharding

__all__ = [
    "HybridMesh",
    "Mesh",
    "ShardingSpec",
    "XLAPatchedLinear",
    "XLAShardedTensor",
    "clear_sharding",
    "disable_manual_sharding",
    "enable_manual_sharding",
    "get_1d_mesh",
    "get_global_mesh",
    "mark_sharding",
    "set_global_mesh",
    "xla_patched_nn_linear_forward",
    "xla_sharding",
]
