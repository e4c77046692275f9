from localneuron.libraries.nxd.layers import (
    ColumnParallelLinear,
    ParallelEmbedding,
    RowParallelLinear,
    SPMDRank,
)
from localneuron.libraries.nxd.layers import ParallelLinear as BaseParallelLinear
from localneuron.libraries.nxd.splits import create_local_weight
from localneuron.libraries.nxd.unbuilt import InputChannelParallelConv2d, OutputChannelParallelConv2d

__all__ = [
    "BaseParallelLinear",
    "ColumnParallelLinear",
    "InputChannelParallelConv2d",
    "OutputChannelParallelConv2d",
    "ParallelEmbedding",
    "RowParallelLinear",
    "SPMDRank",
    "create_local_weight",
]
