"""`NeuronMllamaModel`: one core's graph of Mllama. Prefill caches the image's keys and values."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.libraries.decoder.attention import Attention
from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.decoder.kv_cache import LayerKVCache, Step
from localneuron.libraries.decoder.layout import Layout
from localneuron.libraries.decoder.mlp import Mlp
from localneuron.libraries.decoder.model import Layer, select_token
from localneuron.libraries.nxdi.attention import NeuronAttentionBase, layout_of
from localneuron.libraries.nxdi.base_model import KVCacheManager, NeuronBaseModel
from localneuron.libraries.nxdi.inference_config import InferenceConfig
from localneuron.libraries.nxdi.mllama.config import cross_layers, decoder_sizes, tile_tokens
from localneuron.libraries.nxdi.mllama.vision import VisionEncoder, new_gate
from localneuron.libraries.sharded.builder import State

_INPUT_ONLY_TOKENS = 8  # They have embeddings and no logits, as `<|image|>` does.
_VISION_PARTS = "vision_model.", "multi_modal_projector.", "cross_layers."
_RENAMED = {
    "transformer.layers.": "transformer.",
    ".fc1.": ".up_proj.",
    ".fc2.": ".down_proj.",
    ".q_norm.": ".q_layernorm.",
    ".k_norm.": ".k_layernorm.",
}


class CrossAttention(Attention):
    def keys_and_values(self, image: Tensor) -> tuple[Tensor, Tensor]:
        return self._heads(self.k_proj(image), self.k_layernorm), self._heads(self.v_proj(image))

    def forward(self, x: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:  # type: ignore[override]
        q = self._heads(self.q_proj(x), self.q_layernorm).unflatten(1, (self.num_key_value_heads, -1))
        mixed = self._attend(q, k, v, mask, None)  # type: ignore[arg-type]  # Only a window needs positions.
        return self.output(mixed, x.dtype)


class CrossAttentionLayer(nn.Module):
    def __init__(self, sizes: DecoderConfig, layout: Layout) -> None:
        super().__init__()
        family = replace(sizes.family, norms_queries=True, learns_positions=True)  # It has no RoPE.
        self.cross_attn: Any = CrossAttention().configure(replace(sizes, family=family), layout)
        self.input_layernorm, self.post_attention_layernorm = layout.norm(sizes), layout.norm(sizes)
        self.cross_attn_attn_gate, self.cross_attn_mlp_gate = new_gate(), new_gate()
        self.mlp = Mlp(sizes, layout)

    def forward(self, x: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        x = x + self.cross_attn_attn_gate.tanh() * self.cross_attn(self.input_layernorm(x), k, v, mask)
        return x + self.cross_attn_mlp_gate.tanh() * self.mlp(self.post_attention_layernorm(x))


class NeuronMllamaModel(NeuronBaseModel):
    def setup_attr_for_model(self, config: InferenceConfig) -> None:
        self.tile_tokens = tile_tokens(config.vision_config)
        self.image_tokens = self.tile_tokens * config.vision_config.max_num_tiles
        # For each cross-attention layer, the number of self-attention layers before it.
        depths = [place - number for number, place in enumerate(cross_layers(config))]
        self.depths = [] if self.neuron_config.skip_vision else depths

    def init_model(self, config: InferenceConfig) -> None:
        sizes, layout = decoder_sizes(config), layout_of(self.neuron_config)
        self.make_parts(
            replace(sizes, vocabulary=sizes.vocabulary + _INPUT_ONLY_TOKENS),
            layout,
            lambda: Layer(sizes, layout, NeuronAttentionBase(config).configure(sizes, layout)),
        )
        self.lm_head = layout.column(sizes.width, sizes.vocabulary, False, True)
        self.cross_layers: Any = nn.ModuleList(CrossAttentionLayer(sizes, layout) for _ in self.depths)
        if self.depths:
            self.vision_model = VisionEncoder(config.vision_config, layout)
            self.multi_modal_projector = layout.column(
                self.vision_model.output_width, sizes.width, True, True
            )

    def init_inference_optimization(self, config: InferenceConfig) -> None:
        super().init_inference_optimization(config)
        shapes = [self._cache_shape(layer) for layer in self.cross_layers]
        self.vision_kv_mgr = KVCacheManager(config, shapes, self.image_tokens)

    @property
    def caches(self) -> list[Tensor]:
        return [*super().caches, *self.vision_kv_mgr.past_key_values]

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        position_ids: Tensor,
        seq_ids: Tensor,
        sampling_params: Tensor,
        adapter_ids: Tensor,
        spans: Tensor,
        *image: Tensor,
    ) -> list[Tensor]:
        """Return what the base class does.

        `spans` has each sequence's first position that sees its image, and the image's number of tiles,
        or 0. Prefill also has the pixels, the aspect ratio's id and the encoder's tiles.
        """
        step, is_prefill, last = self.step_of(attention_mask, position_ids, seq_ids, None)
        x, (first, tiles) = self.embed(input_ids, position_ids), spans[:, None].unbind(2)
        keys = torch.arange(self.image_tokens, dtype=torch.int32, device=x.device).expand(len(x), -1)
        sees_image = ((position_ids >= first) & (tiles > 0))[..., None]
        mask = (keys < tiles * self.tile_tokens)[:, None, None] if is_prefill else None
        # A row that only pads the batch must keep the image of the sequence that it belongs to.
        whole = Step(keys, attention_mask[:, :1].bool().expand_as(keys), self.image_tokens, seq_ids)
        held = list(self.vision_kv_mgr.past_key_values)
        pasts = [LayerKVCache(whole, held[2 * n : 2 * n + 2], x.dtype) for n in range(len(self.depths))]
        pairs: list[Any] = pasts
        if image:
            encoded = self.multi_modal_projector(self.vision_model(*image))[..., : x.shape[-1]]
            pairs = [layer.cross_attn.keys_and_values(encoded) for layer in self.cross_layers]
            for past, pair in zip(pasts, pairs, strict=True):
                past.write(*pair)

        def attend_to_image(depth: int, x: Tensor) -> Tensor:
            for own, layer, pair in zip(self.depths, self.cross_layers, pairs, strict=True):
                if own == depth:
                    x = torch.where(sees_image, layer(x, *pair, mask), x)
            return x

        x, caches = self.run_layers(x, step, self.caches, is_prefill, attend_to_image)
        x = attend_to_image(len(self.layers), x)
        logits = self.gathered_logits(self.norm(x if last is None else select_token(x, last)))
        results = self.results(logits[..., : self.vocab_size], sampling_params)
        return [*results, *caches, *(cache for past in pasts for cache in past.caches)]


def from_hugging_face(state: State, config: InferenceConfig) -> State:
    """Rename a checkpoint's weights. The two kinds of decoder layer are numbered separately here."""
    crossing, renamed = cross_layers(config), {}
    for key, tensor in state.items():
        key = key.removeprefix("language_model.").removeprefix("model.")
        if match := re.fullmatch(r"layers\.(\d+)\.(.*)", key):
            place = int(match[1])
            earlier = sum(other < place for other in crossing)
            key = f"cross_layers.{earlier}" if place in crossing else f"layers.{place - earlier}"
            key += f".{match[2]}"
        for old, new in _RENAMED.items():
            key = key.replace(old, new)
        if not (config.neuron_config.skip_vision and key.startswith(_VISION_PARTS)):
            renamed[key] = tensor
    return renamed
