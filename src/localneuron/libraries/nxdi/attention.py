"""`NeuronAttentionBase`: the attention layer that users build their own models from."""

import dis
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from localneuron import differences
from localneuron.libraries import options
from localneuron.libraries.decoder.attention import Attention
from localneuron.libraries.decoder.kv_cache import LayerKVCache
from localneuron.libraries.decoder.layout import Layout, RMSNorm
from localneuron.libraries.nxd import grid

_UNBUILT = differences.NotBuilt(
    "`use_qk_norm`, `attention_chunk_size`, `use_polar_compatible_rope` and any other argument of "
    "`NeuronAttentionBase` that would change its results",
    "They would change the results, and the shared attention layer lacks them.",
)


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
        rms_norm_eps: float | None = None,  # Of `use_qk_norm`.
        num_cores_per_group: int = 1,  # This and the next choose a layout.
        sequence_parallel_enabled: bool | None = None,
        tensor_model_parallel_group: Any = None,
        **others: Any,
    ) -> None:
        super().__init__()
        options.refuse_set(_UNBUILT, "NeuronAttentionBase", **others)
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
        self.attention_dtype = settings and settings.attention_dtype
        self.num_key_value_groups = self.num_heads // self.num_key_value_heads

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
        polar = kwargs.get("use_polar_compatible_rope")
        options.refuse_set(_UNBUILT, "NeuronAttentionBase", use_polar_compatible_rope=polar)
        settings = getattr(self, "neuron_config", None)
        is_fused = settings and settings.qkv_kernel_enabled and not settings.sequence_parallel_enabled
        x, residual = fused_input(hidden_states, rmsnorm if is_fused else None, residual)
        positions = position_ids if rotary_position_ids is None else rotary_position_ids
        result, present, rotation = self.attend(
            x, attention_mask, positions, past_key_value, (cos_cache, sin_cache)
        )
        return NeuronAttentionBaseOutput(result, present, *rotation, residual)
