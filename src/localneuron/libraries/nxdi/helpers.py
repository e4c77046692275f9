"""Small functions that NxD Inference's published models and tests import."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from localneuron.libraries.decoder.rotary import RotaryEmbedding
from localneuron.libraries.nxd import parallel_state
from localneuron.libraries.nxd.experts import SharedExperts
from localneuron.libraries.nxd.moe import ExpertMLPs, MoE, RouterTopK


def get_tp_group(config: Any) -> Any:
    return parallel_state.get_tensor_model_parallel_group()


def set_random_seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def pad_tensor(
    unpadded_tensor: Tensor, target_shape: Sequence[int], pad_value: float | None = None
) -> tuple[Tensor, Tensor]:
    """Pad the end of each dimension, by default with the largest value. Return that, and the data's mask."""
    shape = list(unpadded_tensor.shape)
    if len(shape) != len(target_shape):
        raise AssertionError(f"Cannot pad the shape {shape} to {list(target_shape)}, which has another rank")
    ends = [max(wanted - size, 0) for size, wanted in zip(shape, target_shape, strict=True)]
    value = unpadded_tensor.max().item() if pad_value is None else pad_value
    padded = nn.functional.pad(unpadded_tensor, [x for end in reversed(ends) for x in (0, end)], value=value)
    mask = torch.zeros(list(target_shape), dtype=torch.int32, device=padded.device)
    mask[tuple(map(slice, shape))] = 1
    return padded, mask


def unpad_tensor(padded_tensor: Tensor, mask: Tensor) -> Tensor:
    return padded_tensor[tuple(slice(int(x.min()), int(x.max()) + 1) for x in mask.nonzero(as_tuple=True))]


def rotate_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def repeat_kv(hidden_states: Tensor, n_rep: int) -> Tensor:
    """Repeat each head of [batch, heads, tokens, size] `n_rep` times."""
    return hidden_states[:, :, None].expand(-1, -1, n_rep, -1, -1).flatten(1, 2)


def move_heads_front(
    tensor: Tensor, bsz: int, seq_len: int, num_head: int, head_dim: int, layernorm: nn.Module | None = None
) -> Tensor:
    heads = tensor.reshape(bsz, seq_len, num_head, head_dim)
    return (heads if layernorm is None else layernorm(heads)).transpose(1, 2).contiguous()


class Llama3RotaryEmbedding(RotaryEmbedding):
    def __init__(
        self,
        dim: int,
        max_position_embeddings: int = 131072,
        base: float = 500000.0,
        factor: float = 8.0,
        low_freq_factor: float = 1.0,
        high_freq_factor: float = 4.0,
        original_max_position_embeddings: int = 8192,
    ) -> None:
        scaling = {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": low_freq_factor,
            "high_freq_factor": high_freq_factor,
            "original_max_position_embeddings": original_max_position_embeddings,
        }
        super().__init__(dim, max_position_embeddings, base, scaling)


def calculate_num_cores_per_group(num_attn_heads: int, num_kv_heads: int, tp_degree: int) -> int:
    """Return how many cores hold copies of one key-value head."""
    per_core = -(-num_attn_heads // tp_degree)
    return -(-(num_attn_heads // num_kv_heads) // per_core)


def manual_softmax(
    prior_scores: Tensor, active_scores: Tensor, is_speculation: bool
) -> tuple[Tensor, Tensor]:
    """Take one softmax over the cached keys and the new ones, and return its two parts."""
    shares = torch.cat([prior_scores, active_scores], -1).softmax(-1)
    return shares[..., : prior_scores.shape[-1]], shares[..., prior_scores.shape[-1] :]


def convert_state_dict_to_fused_qkv(llama_state_dict: dict[str, Tensor], cfg: Any) -> dict[str, Tensor]:
    """Fuse each layer's query, key and value projections into `Wqkv`, in place."""
    for key in [key for key in llama_state_dict if ".self_attn.q_proj." in key]:
        if llama_state_dict[key].numel() > 1:  # A scale for a whole tensor stays with it.
            parts = [llama_state_dict.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
            llama_state_dict[key.replace("q_proj", "Wqkv")] = torch.cat(parts)
    return llama_state_dict


def initialize_moe_module(
    config: Any,
    num_experts: int,
    top_k: int,
    hidden_size: int,
    intermediate_size: int,
    hidden_act: str,
    normalize_top_k_affinities: bool = True,
) -> MoE:
    """Build a mixture of experts. If normalised, the affinities of a token's experts add up to 1."""
    settings, sizes = config.neuron_config, (num_experts, top_k, hidden_size)
    experts = ExpertMLPs(
        *sizes,
        intermediate_size,
        hidden_act,
        settings.glu_mlp,
        settings.capacity_factor,
        normalize_top_k_affinities=normalize_top_k_affinities and top_k > 1,
        dtype=settings.torch_dtype,
    )
    return MoE(RouterTopK(*sizes, dtype=settings.torch_dtype), experts, sequence_dimension=1).eval()


def initialize_moe_module_v2(config: Any) -> MoE:
    """Build a mixture with the options of its `MoENeuronConfig`, and any shared experts."""
    settings, width = config.neuron_config, config.hidden_size
    sizes, router = (config.num_local_experts, config.num_experts_per_tok, width), settings.router_config
    experts = ExpertMLPs(
        *sizes,
        config.intermediate_size,
        config.hidden_act,
        settings.glu_mlp,
        None,
        normalize_top_k_affinities=settings.normalize_top_k_affinities,
        early_expert_affinity_modulation=settings.early_expert_affinity_modulation,
        dtype=settings.torch_dtype,
    )
    shared = None
    if config.n_shared_experts:
        shared = SharedExperts(
            width,
            config.intermediate_size,
            config.n_shared_experts,
            config.hidden_act,
            settings.torch_dtype,
            fused_gate_up_projection=settings.fused_shared_experts,
        )
    routing = RouterTopK(*sizes, dtype=router.dtype, act_fn=router.act_fn)
    return MoE(routing, experts, shared, sequence_dimension=1).eval()
