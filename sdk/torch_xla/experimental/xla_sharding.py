from localneuron.frontends.torch.training import legacy as _legacy
from localneuron.frontends.torch.unbuilt import (
    HybridMesh,
    Mesh,
    ShardingSpec,
    XLAShardedTensor,
    clear_sharding,
    get_global_mesh,
    mark_sharding,
    set_global_mesh,
)

_legacy.check_import(__name__)

__all__ = [
    "HybridMesh",
    "Mesh",
    "ShardingSpec",
    "XLAShardedTensor",
    "clear_sharding",
    "get_global_mesh",
    "mark_sharding",
    "set_global_mesh",
]
