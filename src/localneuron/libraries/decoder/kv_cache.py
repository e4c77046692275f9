"""Reads and writes of the KV cache, in the contiguous and the paged (block) layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from localneuron.frontends.torch.private import aten
from localneuron.libraries.decoder import fp8


@dataclass
class Step:
    """One prefill or decode step's place in a cache of [rows or blocks, heads, positions, size]."""

    positions: Tensor  # [batch, tokens]
    is_real: Tensor | None  # False for padding. None if padding may be written like any token.
    length: int  # The positions that are attended to.
    rows: Tensor  # Each sequence's cache row. A batch that fills the cache has them in order.
    blocks: Tensor | None = None  # The block table, if the cache is paged.

    @cached_property
    def keys(self) -> Tensor:
        return torch.arange(self.length, dtype=self.positions.dtype, device=self.positions.device)

    @cached_property
    def earlier(self) -> Tensor:
        """The mask of the keys from earlier steps, as [batch, 1, tokens, length]."""
        return (self.keys < self.positions[:, None, :1, None]).expand(-1, -1, self.positions.shape[1], -1)

    @cached_property
    def own(self) -> Tensor:
        """The causal mask of the keys that this step writes."""
        return (self.keys <= self.positions[:, None, :, None]) & ~self.earlier

    def written(self, cache: Tensor, new: Tensor) -> Tensor:
        """Return `cache` updated with `new`, of [batch, heads, tokens, size]. Padding changes nothing."""
        new = new.transpose(1, 2)
        new = (new.clamp(-fp8.LARGEST, fp8.LARGEST) if cache.itemsize == 1 else new).to(cache.dtype)
        size = cache.shape[2]
        if self.blocks is not None:
            # A block table may repeat blocks, so padding goes to a spare one at the end.
            own = self.blocks.gather(1, (self.positions // size).clamp(max=self.blocks.shape[1] - 1).long())
            own = own if self.is_real is None else own.masked_fill(~self.is_real, len(cache) - 1)
            return aten.index_put(cache, [own, None, self.positions % size], new)
        if self.is_real is None:
            return aten.index_put(cache, [self.rows[:, None], None, self.positions], new)
        index = [self.rows[:, None], None, self.positions % size]
        return aten.index_put(
            cache, index, torch.where(self.is_real[..., None, None], new, aten.index(cache, index))
        )

    def read(self, cache: Tensor, dtype: torch.dtype) -> Tensor:
        if self.blocks is not None:
            return cache[self.blocks].transpose(1, 2).flatten(2, 3)[:, :, : self.length].to(dtype)
        part = cache[:, :, : self.length]
        return (part if len(self.rows) == len(cache) else part[self.rows]).to(dtype)


class LayerKVCache:
    """A layer's `past_key_value`, which unpacks to the cached keys and values.

    `extend` writes first and reads after, which lets the cache be updated in place.
    """

    def __init__(self, step: Step, caches: Sequence[Tensor], dtype: torch.dtype) -> None:
        self.step, self.caches, self._dtype, self.is_extended = step, list(caches), dtype, False

    def write(self, *new: Tensor) -> None:
        self.caches = [self.step.written(*pair) for pair in zip(self.caches, new, strict=True)]
        self.is_extended = True

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.write(keys, values)
        return self[0], self[1]

    def __getitem__(self, index: int) -> Tensor:
        return self.step.read(self.caches[index], self._dtype)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self[0], self[1]))

    def __len__(self) -> int:
        return 2
