"""A stage: one matmul, convolution or collective, with the elementwise work that follows it.

`fusion` divides a graph into stages, and `timing` turns their cycles and bytes into seconds.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from localneuron.errors import Source


class Collective(NamedTuple):
    op: str
    nbytes: int  # Of the whole tensor: the larger of what one rank gives and gets.
    ranks: int
    stride: int = 1  # Between neighbouring ranks of a group.


@dataclass(eq=False)
class Stage:
    """One fused stage. The amounts are for one run on one physical core."""

    position: int  # Of its first operator in the graph.
    tensor: float = 0  # Cycles, as are the next two.
    vector: float = 0
    scalar: float = 0
    dma: float = 0  # Bytes, of which `spilled` are intermediate values.
    spilled: float = 0
    packed: float = 0  # The bytes of `dma` that are constants, which the compiler stores tile by tile.
    rows: float = 0  # In which the rest of a matmul's weights are loaded. Each row is a transfer of its own.
    scattered: float = 0  # The bytes that are written to addresses that are computed as the graph runs.
    transfers: int = 0  # Short DMA transfers. Each has a fixed cost, and is not counted in `dma`.
    flops: int = 0
    instructions: int = 0
    collective: Collective | None = None
    overlaps: bool = False  # The collective can run beside a matmul that is independent of it.
    runs: int = 1
    seconds: float = 0  # Of a kernel, which is timed instruction by instruction.
    # Each source line's seconds at the published rates. The stage's time is divided in these proportions.
    shares: dict[Source | None, float] = field(default_factory=lambda: defaultdict(float))
