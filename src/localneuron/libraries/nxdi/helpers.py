"""Small functions that NxD Inference's published models and tests import."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from localneuron.libraries.decoder.rotary import RotaryEmbedding
from localneuron.libraries.nxd import parallel_state


def get_tp_group(config: Any) -> Any:
    return parallel_state.get_tensor_model_parallel_group()


def set_random_seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def rotate_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def repeat_kv(hidden_states: Tensor, n_rep: int) -> Tensor:
    """Each head of [batch, heads, tokens, size], so many times in a row."""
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
