"""Assign attention heads to ranks. Heads that do not divide are replicated or padded, as in NxD."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from localneuron import differences
from localneuron.libraries.nxd.splits import Section, Split

Heads = tuple[tuple[int, ...], ...]  # Each rank's. Padding is left out, and comes last.

differences.Matched(
    "Heads that do not divide are repeated up to the degree, or made one for each query and padded.", "manual"
)


def share(size: int, degree: int) -> int:
    """Return one rank's part of `size`, rounded up."""
    return -(-size // degree)


def heads_per_core(heads: int, kv_heads: int, degree: int) -> tuple[int, int]:
    """Return the number of query heads and of key-value heads on each core."""
    if kv_heads % degree == 0:
        return heads // degree, kv_heads // degree
    return share(heads, degree), 1 if degree % kv_heads == 0 else share(heads, degree)


def assigned(heads: int, kv_heads: int, degree: int) -> tuple[Heads, Heads]:
    """Return each rank's query heads, and the key-value heads that they read."""
    queries, keys = heads_per_core(heads, kv_heads, degree)
    group = heads // kv_heads
    if kv_heads % degree and degree % kv_heads == 0:
        places = [divmod(rank, degree // kv_heads) for rank in range(degree)]
        own = (range(kv * group, (kv + 1) * group)[copy * queries :][:queries] for kv, copy in places)
        return tuple(map(tuple, own)), tuple((kv,) for kv, _ in places)
    held = tuple(tuple(range(heads)[rank * queries :][:queries]) for rank in range(degree))
    return held, tuple(tuple(head // group for head in own[:: queries // keys]) for own in held)


@dataclass(frozen=True)
class HeadSplit(Split):
    held: Heads
    slots: int  # The number of heads on each rank, with padding.
    size: int  # The size of one head.

    @classmethod
    def of(cls, dim: int, count: int, held: Heads, slots: int, size: int) -> "HeadSplit":
        return cls(dim, len(held), (Section(count * size),), held, slots, size)

    @property
    def shares(self) -> list[int]:
        return [self.slots * self.size]

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        heads, own = whole.split(self.size, self.dim), self.held[rank]
        padding = [torch.zeros_like(heads[0])] * (self.slots - len(own))
        return torch.cat([*(heads[head] for head in own), *padding], self.dim)

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        pairs = (
            zip(own, x.split(self.size, self.dim), strict=False)
            for own, x in zip(self.held, shards, strict=True)
        )
        heads = {head: part for each in pairs for head, part in each}
        return torch.cat([heads[head] for head in sorted(heads)], self.dim)
