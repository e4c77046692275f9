"""Dropout under tensor parallelism."""

from contextlib import nullcontext

from torch import Tensor, nn
from torch.nn import functional

from localneuron.libraries.nxd.random import get_xla_rng_tracker


class ParallelDropout(nn.Module):
    """Ranks draw their own masks for a tensor that is split, and one mask for a tensor that they all hold."""

    def __init__(self, rate: float, is_split: bool) -> None:
        super().__init__()
        self.rate, self.is_split = rate, is_split

    def forward(self, x: Tensor) -> Tensor:
        if not (self.rate and self.training):
            return x
        with get_xla_rng_tracker().fork() if self.is_split else nullcontext():
            return functional.dropout(x, self.rate)
