from localneuron.libraries.nxd.convolutions import InputChannelParallelConv2d, OutputChannelParallelConv2d
from localneuron.libraries.nxd.layers import (
    ColumnParallelLinear,
    ParallelEmbedding,
    RowParallelLinear,
    SPMDRank,
)
from localneuron.libraries.nxd.layers import ParallelLinear as BaseParallelLinear
from localneuron.libraries.nxd.splits import create_local_weight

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
