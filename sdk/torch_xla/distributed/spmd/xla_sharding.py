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
