"""Mllama's tensor-parallel vision encoder. Its parameters have transformers' names."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.decoder.layout import Layout
from localneuron.libraries.decoder.model import Layer
from localneuron.libraries.nxdi.mllama.config import encoder_sizes, tile_tokens

_TILE_MULTIPLE = 8  # A tile's tokens are padded to it, and the padding takes part in attention.


def new_gate() -> nn.Parameter:
    return nn.Parameter(torch.empty(1))


def _table(vision: Any, width: int, layout: Layout) -> nn.Embedding:
    """Make a table with a row for each aspect ratio, and `width` columns for each tile. Every core has it."""
    rows = len(vision.supported_aspect_ratios) + 1
    return nn.Embedding(rows, vision.max_num_tiles * width, dtype=layout.dtype)


class TileEmbedding(nn.Module):
    def __init__(self, vision: Any, layout: Layout) -> None:
        super().__init__()
        self.embedding, self.gate = _table(vision, vision.hidden_size, layout), new_gate()

    def forward(self, x: Tensor, ratio_ids: Tensor) -> Tensor:
        return x + self.embedding(ratio_ids).reshape(*x.shape[:2], 1, -1) * self.gate.tanh()


class PositionEmbedding(nn.Module):
    def __init__(self, vision: Any, layout: Layout) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.empty(tile_tokens(vision), vision.hidden_size))
        self.tile_embedding, self.gate = _table(vision, self.embedding.numel(), layout), new_gate()

    def forward(self, x: Tensor, ratio_ids: Tensor) -> Tensor:
        share = self.gate.tanh()
        return x + (1 - share) * self.embedding + share * self.tile_embedding(ratio_ids).reshape(x.shape)


class GatedLayer(Layer):
    def __init__(self, sizes: DecoderConfig, layout: Layout) -> None:
        super().__init__(sizes, layout)
        self.gate_attn, self.gate_ffn = new_gate(), new_gate()

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor]:  # type: ignore[override]
        norm: Any = self.post_attention_layernorm
        x = x + self.gate_attn.tanh() * self.self_attn(self.input_layernorm(x), mask)[0]
        return (x + self.gate_ffn.tanh() * self.mlp(norm(x)),)


class VisionEncoder(nn.Module):
    def __init__(self, vision: Any, layout: Layout) -> None:
        super().__init__()
        sizes, width, patch = encoder_sizes(vision), vision.hidden_size, vision.patch_size
        self.kept_layers = list(vision.intermediate_layers_indices)
        self.output_width = width * (1 + len(self.kept_layers))
        self.patch_embedding = nn.Conv2d(vision.num_channels, width, patch, patch, bias=False)
        self.class_embedding = nn.Parameter(torch.empty(width))
        self.gated_positional_embedding = PositionEmbedding(vision, layout)
        self.pre_tile_positional_embedding = TileEmbedding(vision, layout)
        self.post_tile_positional_embedding = TileEmbedding(vision, layout)
        self.layernorm_pre, self.layernorm_post = nn.LayerNorm(width), nn.LayerNorm(width)
        self.transformer = nn.ModuleList(Layer(sizes, layout) for _ in range(vision.num_hidden_layers))
        self.global_transformer = nn.ModuleList(
            GatedLayer(sizes, layout) for _ in range(vision.num_global_layers)
        )

    def forward(self, pixels: Tensor, ratio_ids: Tensor, tile_counts: Tensor) -> Tensor:
        """Encode [batch, tiles, channels, height, width] as [batch, tokens of all tiles, features]."""
        batch, tiles = pixels.shape[:2]
        x = self.patch_embedding(pixels.flatten(0, 1)).flatten(2).mT.unflatten(0, (batch, tiles))
        x = self.pre_tile_positional_embedding(x, ratio_ids)
        x = torch.cat([self.class_embedding.expand(batch, tiles, 1, -1), x], 2)
        x, tokens = self.layernorm_pre(self.gated_positional_embedding(x, ratio_ids)), x.shape[2]
        x = functional.pad(x, (0, 0, 0, -tokens % _TILE_MULTIPLE))
        tiled, x = x.shape, x.flatten(1, 2)
        tile, token = (torch.arange(size, dtype=torch.int32, device=x.device) for size in tiled[1:3])
        is_real = ((tile[:, None] < tile_counts[:, None, None]) & (token < tokens)).flatten(1)
        # The model was trained with a mask that hides padding only from other padding.
        mask, inputs = is_real[:, None, :, None] | is_real[:, None, None, :], []
        for layer in self.transformer:
            inputs.append(x)
            x = layer(x, mask)[0]
        x = self.post_tile_positional_embedding(self.layernorm_post(x).view(tiled), ratio_ids).flatten(1, 2)
        for layer in self.global_transformer:
            x = layer(x, mask)[0]
        kept = torch.stack([inputs[number] for number in self.kept_layers], -1).flatten(2)
        return torch.cat([x, kept], -1).unflatten(1, tiled[1:3])[:, :, :tokens].flatten(1, 2)
