"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

KNOWN_SCALINGS = "default", "dynamic", "linear", "llama3"  # Dynamic scaling begins past the trained length.


def scaling_kind(scaling: Mapping[str, Any]) -> str:
    return scaling.get("rope_type") or scaling.get("type") or "default"


def _scaled(frequencies: Tensor, scaling: Mapping[str, Any]) -> Tensor:
    if scaling_kind(scaling) == "linear":
        return frequencies / scaling["factor"]
    if scaling_kind(scaling) != "llama3":
        return frequencies
    turns = frequencies * (scaling["original_max_position_embeddings"] / (2 * math.pi))
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return torch.lerp(
        frequencies / scaling["factor"], frequencies, ((turns - low) / (high - low)).clamp(0, 1)
    )


class RotaryEmbedding(nn.Module):
    def __init__(
        self,
        dim: int,
        max_position_embeddings: int | None = 2048,
        base: float = 10000,
        scaling: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.max_position_embeddings, self.base = dim, max_position_embeddings, base
        # No buffer, so that it keeps its values and its type wherever the weights go.
        self.inv_freq = _scaled(
            1 / base ** (torch.arange(0, dim, 2, device="cpu").float() / dim), scaling or {}
        )

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines, as [batch, tokens, dim] of `x`'s type."""
        angles = position_ids[..., None].float() * self.inv_freq.repeat(2).to(x.device)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    size = cos.shape[-1]
    first, second = x[..., : size // 2], x[..., size // 2 : size]
    turned = x[..., :size] * cos + torch.cat([-second, first], -1) * sin
    return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)


def apply_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Any = None, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return _rotated(q, cos, sin), _rotated(k, cos, sin)
