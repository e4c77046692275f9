from localneuron.frontends.torch.xla.distributed.functions import (
    AllGather,
    AllReduce,
    AllReduceSumLayer,
    SyncBatchNorm,
    all_gather,
    all_reduce,
    distributed_mm,
)

__all__ = [
    "AllGather",
    "AllReduce",
    "AllReduceSumLayer",
    "SyncBatchNorm",
    "all_gather",
    "all_reduce",
    "distributed_mm",
]
