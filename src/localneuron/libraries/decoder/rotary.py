"""Rotary position embeddings (RoPE), with linear, Llama 3 and YaRN scaling."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

# Dynamic scaling begins past the trained length.
KNOWN_SCALINGS = "default", "dynamic", "linear", "llama3", "yarn"


def scaling_kind(scaling: Mapping[str, Any]) -> str:
    return scaling.get("rope_type") or scaling.get("type") or "default"


def _scale_frequencies(frequencies: Tensor, scaling: Mapping[str, Any]) -> Tensor:
    if scaling_kind(scaling) == "linear":
        return frequencies / scaling["factor"]
    if scaling_kind(scaling) != "llama3":
        return frequencies
    turns = frequencies * (scaling["original_max_position_embeddings"] / (2 * math.pi))
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return torch.lerp(
        frequencies / scaling["factor"], frequencies, ((turns - low) / (high - low)).clamp(0, 1)
    )


def _yarn(
    frequencies: Tensor, scaling: Mapping[str, Any], base: float, positions: int
) -> tuple[Tensor, float]:
    """Return YaRN's frequencies and amplitude. High frequencies stay, and low ones are interpolated."""
    trained, pairs = scaling.get("original_max_position_embeddings") or positions, len(frequencies)
    factor = scaling.get("factor") or positions / trained
    first, last = (
        pairs * math.log(trained / (2 * math.pi * turns), base)
        for turns in (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    stretched = ((torch.arange(pairs, device="cpu") - first) / (last - first or 1e-3)).clamp(0, 1)
    gain, over, under = 0.1 * math.log(max(factor, 1)), scaling.get("mscale"), scaling.get("mscale_all_dim")
    amplitude = (1 + gain * over) / (1 + gain * under) if over and under else 1 + gain
    scaled = torch.lerp(frequencies, frequencies / factor, stretched.float())
    return scaled, scaling.get("attention_factor") or amplitude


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
        # It is not a buffer, so that moving or casting the model leaves it alone.
        self.inv_freq = _scale_frequencies(
            1 / base ** (torch.arange(0, dim, 2, device="cpu").float() / dim), scaling or {}
        )
        self.amplitude = 1.0
        if scaling and scaling_kind(scaling) == "yarn":
            self.inv_freq, self.amplitude = _yarn(
                self.inv_freq, scaling, base, max_position_embeddings or 2048
            )

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and sines, as [batch, tokens, dim] in `x`'s type."""
        angles = position_ids[..., None].float() * self.inv_freq.repeat(2).to(x.device)
        cos, sin = (y if self.amplitude == 1 else y * self.amplitude for y in (angles.cos(), angles.sin()))
        return cos.to(x.dtype), sin.to(x.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    size = cos.shape[-1]
    first, second = x[..., : size // 2], x[..., size // 2 : size]
    turned = x[..., :size] * cos + torch.cat([-second, first], -1) * sin
    return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)


def apply_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Any = None, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return _rotate(q, cos, sin), _rotate(k, cos, sin)
