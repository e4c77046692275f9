"""`NeuronAttentionBase`: the attention layer that users build their own models from."""

import dis
import enum
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from localneuron import differences
from localneuron.frontends import names
from localneuron.libraries import options
from localneuron.libraries.decoder.attention import Attention
from localneuron.libraries.decoder.kv_cache import LayerKVCache
from localneuron.libraries.decoder.layout import Layout, RMSNorm
from localneuron.libraries.decoder.rotary import RotaryEmbedding, apply_rotary_pos_emb
from localneuron.libraries.nxd import grid
from localneuron.libraries.nxdi.context_parallel import ContextParallelPrefill, decode_parts

_NAME = "neuronx_distributed_inference.modules.attention.attention_base.NeuronAttentionBase"
_PROJECTIONS = "q_proj.", "k_proj.", "v_proj.", "o_proj."
_LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}

_UNBUILT = differences.NotBuilt(
    "The arguments that `NeuronAttentionBase` gained after 2.25, such as `learned_sinks_size`",
    "They would change the results. Write that attention from NxD's parallel layers.",
)
differences.Matched(
    "Before RoPE, `use_qk_norm` normalises all of a core's heads as one vector, so the logits depend on "
    "`tp_degree`.",
    "real library",
)


class QKNormPlacement(enum.Enum):
    PRE_ROPE, POST_ROPE = 0, 1


def layout_of(neuron_config: Any) -> Layout:
    capacity = getattr(neuron_config, "capacity_factor", None)
    return Layout(neuron_config.torch_dtype, neuron_config.rpl_reduce_dtype, True, capacity_factor=capacity)


def fused_input(x: Tensor, norm: nn.Module | None, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Add the residual and normalise, as a fused kernel does first. Return the result and the sum."""
    if residual is not None:
        x = residual = x + residual
    return x if norm is None else norm(x), residual


class CustomRMSNorm(RMSNorm):
    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__(hidden_size, eps)


@dataclass(frozen=True)
class NeuronAttentionBaseOutput:
    hidden_states: Tensor
    present_key_value: tuple[Tensor, Tensor]
    cos_cache: Tensor | None = None
    sin_cache: Tensor | None = None
    residual: Tensor | None = None

    def __getitem__(self, index: Any) -> Any:
        return tuple(vars(self).values())[index]

    def __iter__(self) -> Iterator[Any]:
        """Yield two values or four, as the caller unpacks: the manual takes two, and AWS's models four."""
        caller = sys._getframe(1)
        operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        return iter(self[: 2 if (dis.opname[operation], count) == ("UNPACK_SEQUENCE", 2) else 4])


class NeuronAttentionBase(Attention):
    """Takes the config and the sizes. A subclass may instead set them, and call `init_gqa_properties`."""

    def __init__(
        self,
        config: Any = None,
        *,
        hidden_size: int | None = None,
        num_attention_heads: int | None = None,
        num_key_value_heads: int | None = None,
        head_dim: int | None = None,
        rotary_emb: nn.Module | None = None,
        qkv_bias: bool = False,
        o_bias: bool = False,
        clip_qkv: float | None = None,
        q_layernorm: nn.Module | None = None,
        k_layernorm: nn.Module | None = None,
        sliding_window: int | None = None,
        attention_chunk_size: int | None = None,
        use_qk_norm: bool = False,
        qk_norm_placement: QKNormPlacement | None = None,
        rms_norm_eps: float | None = None,  # Of `use_qk_norm`.
        rope_theta: float | None = None,  # This and the next are for `use_polar_compatible_rope`.
        use_scaled_rope: bool | None = None,
        num_cores_per_group: int = 1,  # This and the next choose a layout.
        sequence_parallel_enabled: bool | None = None,
        tensor_model_parallel_group: Any = None,
        **others: Any,
    ) -> None:
        super().__init__()
        options.refuse_set(_UNBUILT, "NeuronAttentionBase", **others)
        later = {
            "qk_norm_placement": qk_norm_placement,
            "rope_theta": rope_theta,
            "use_scaled_rope": use_scaled_rope,
        }
        for name in options.changed(later, dict.fromkeys(later)):
            names.require_argument(_NAME, name)
        self.use_qk_norm, self.rms_norm_eps = use_qk_norm, rms_norm_eps
        self.qk_norm_placement = qk_norm_placement or QKNormPlacement.PRE_ROPE
        self.rope_theta, self.use_scaled_rope, self._rotates_pairs = rope_theta, use_scaled_rope, False
        self.attention_chunk_size = attention_chunk_size
        self.cte: ContextParallelPrefill | None = None
        self.tensor_model_parallel_group = grid.current().tensor
        self.tp_degree = self.tensor_model_parallel_group.size()
        self.rotary_emb, self.q_layernorm, self.k_layernorm = rotary_emb, q_layernorm, k_layernorm
        self.qkv_bias = qkv_bias
        self.o_bias = o_bias
        self.clip_qkv = clip_qkv
        self.sliding_window = sliding_window
        self.bias = False
        if config is not None:
            self.config, self.neuron_config = config, config.neuron_config
        if hidden_size and num_attention_heads:
            self.hidden_size, self.head_dim = hidden_size, head_dim or hidden_size // num_attention_heads
            self.num_attention_heads = num_attention_heads
            self.num_key_value_heads = num_key_value_heads or num_attention_heads
            self.init_gqa_properties()

    def init_gqa_properties(self) -> None:
        settings = getattr(self, "neuron_config", None)
        self.qkv_bias, self.o_bias = self.qkv_bias or self.bias, self.o_bias or self.bias
        self.make_projections(
            layout_of(settings) if settings else Layout(vars(self)["torch_dtype"], for_inference=True)
        )

    def make_projections(self, layout: Layout) -> None:
        settings, kv_heads = getattr(self, "neuron_config", None), self.num_key_value_heads
        cp_degree = settings.cp_degree if settings else 1
        parts = decode_parts(self.tp_degree, cp_degree) if cp_degree > 1 else ()
        super().make_projections(replace(layout, head_parts=parts))
        self.num_key_value_groups = self.num_heads // self.num_key_value_heads
        if not settings:
            return
        self.attention_dtype = settings.attention_dtype
        if cp_degree > 1 and settings.is_prefill_stage:
            self.cte = ContextParallelPrefill(self, kv_heads, layout, cp_degree)
        if settings.qk_layernorm and self.q_layernorm is None and self.k_layernorm is None:
            self.q_layernorm, self.k_layernorm = nn.LayerNorm(self.head_dim), nn.LayerNorm(self.head_dim)

    def _qk_norm(self, x: Tensor, placement: QKNormPlacement) -> Tensor:
        if not (self.use_qk_norm and self.qk_norm_placement is placement):
            return x
        return functional.rms_norm(x, x.shape[-1:], eps=self.rms_norm_eps or 1e-6)

    def rotated_heads(
        self, projected: Sequence[Tensor], positions: Tensor | None, rotation: tuple[Any, Any]
    ) -> tuple[Tensor, Tensor, Tensor, tuple[Any, Any]]:
        q, k = (self._qk_norm(x, QKNormPlacement.PRE_ROPE) for x in projected[:2])
        if self._rotates_pairs:
            q, k, v = map(self._heads, (q, k, projected[2]), (self.q_layernorm, self.k_layernorm, None))
            scaling = _LLAMA3_SCALING if self.use_scaled_rope else None
            angles = RotaryEmbedding(self.head_dim, None, self.rope_theta or 1e4, scaling)(v, positions)
            # Scores do not depend on the order within a head, so each pair is spread over its two halves.
            q, k = (x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in (q, k))
            q, k = apply_rotary_pos_emb(q, k, *angles)
        else:
            q, k, v, rotation = super().rotated_heads((q, k, projected[2]), positions, rotation)
        q, k = (self._qk_norm(x, QKNormPlacement.POST_ROPE) for x in (q, k))
        return q, k, v, rotation

    def preshard_hook(self, model_state_dict: dict[str, Tensor], prefix: str) -> None:
        """Accept the real library's parameter names too, since converters use them."""
        prefix, state = prefix.removesuffix("weight"), model_state_dict
        for key in [key for key in state if key.startswith(prefix)]:
            name = key.removeprefix(prefix).removeprefix("qkv_proj.").replace("o_proj.o_proj.", "o_proj.")
            tensor = state.pop(key)
            if not name.startswith("Wqkv."):
                state[prefix + name] = tensor
                continue
            layers = {"q_proj": self.q_proj, "k_proj": self.k_proj, "v_proj": self.v_proj}
            sizes = [layer.splits["weight"].whole_size for layer in layers.values()]
            parts = tensor.split(sizes) if len(tensor) == sum(sizes) else [tensor] * 3
            state.update(
                {prefix + name.replace("Wqkv", own): x for own, x in zip(layers, parts, strict=True)}
            )
        for key in list(state) if self.cte else ():
            if key.startswith(tuple(prefix + name for name in _PROJECTIONS)):
                state[f"{prefix}cte.{key.removeprefix(prefix)}"] = state[key]

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_value: LayerKVCache | None = None,
        active_mask: Tensor | None = None,
        adapter_ids: Tensor | None = None,
        cos_cache: Tensor | None = None,
        sin_cache: Tensor | None = None,
        rmsnorm: nn.Module | None = None,
        rotary_position_ids: Tensor | None = None,
        residual: Tensor | None = None,
        **kwargs: Any,
    ) -> NeuronAttentionBaseOutput:
        """Attend. `active_mask` and `adapter_ids` are implied. Only the QKV kernel applies `rmsnorm`."""
        # A release that lacks this keyword takes it among the others, and ignores it.
        is_polar = bool(kwargs.get("use_polar_compatible_rope"))
        self._rotates_pairs = is_polar and names.exists(f"{_NAME}(rope_theta)")
        settings = getattr(self, "neuron_config", None)
        is_fused = settings and settings.qkv_kernel_enabled and not settings.sequence_parallel_enabled
        x, residual = fused_input(hidden_states, rmsnorm if is_fused else None, residual)
        positions = position_ids if rotary_position_ids is None else rotary_position_ids
        rotation = cos_cache, sin_cache
        if self.cte and past_key_value is None:
            result, present, rotation = self.cte.attend_for(self, x, attention_mask, positions, rotation)
        else:
            result, present, rotation = self.attend(x, attention_mask, positions, past_key_value, rotation)
        return NeuronAttentionBaseOutput(result, present, *rotation, residual)
