"""One core's share of a decoder layer."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.decoder.group import Group

# Longer prompts attend block by block and skip the keys ahead, as the libraries' flash attention does.
_LONGEST_UNBLOCKED, _SMALLEST_BLOCK, _MOST_BLOCKS, _KEY_LENGTHS = 4096, 2048, 32, 8
_MOST_TOKENS_FOR_ALL_EXPERTS, _CAPACITY_FACTOR = 512, 2


class Precision(NamedTuple):
    dtype: torch.dtype
    weights: torch.dtype  # Of the layers' matrices. If it is narrower, each output channel has a scale.


def share(size: int, degree: int) -> int:
    """One core's part, padded."""
    return -(-size // degree)


def heads_per_core(config: DecoderConfig, degree: int) -> tuple[int, int]:
    """Query heads and key-value heads. Those that do not divide are repeated or padded, as NxD does."""
    if config.kv_heads % degree == 0:
        return config.heads // degree, config.kv_heads // degree
    if degree % config.kv_heads == 0:
        return share(config.heads, degree), 1
    return share(config.heads, degree), share(config.heads, degree)


class Projection(nn.Module):
    def __init__(self, *shape: int, precision: Precision, bias: bool = False) -> None:
        """`shape` is that of the weight: any experts, then outputs, then inputs."""
        super().__init__()
        is_quantized = precision.weights != precision.dtype
        self.weight = nn.Parameter(torch.empty(shape, dtype=precision.weights), not is_quantized)
        self.scale = nn.Parameter(torch.empty(shape[:-1], dtype=precision.dtype)) if is_quantized else None
        self.bias = nn.Parameter(torch.empty(shape[:-1], dtype=precision.dtype)) if bias else None

    def forward(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        def chosen(tensor: Tensor) -> Tensor:
            return tensor if experts is None else tensor[experts]

        y = x @ chosen(self.weight).to(x.dtype).mT
        y = y if self.scale is None else y * chosen(self.scale).unsqueeze(-2)
        return y if self.bias is None else y + chosen(self.bias).unsqueeze(-2)


def norm(config: DecoderConfig, dtype: torch.dtype) -> nn.Module:
    kind = nn.LayerNorm if config.family.has_layer_norm else nn.RMSNorm
    return kind(config.width, config.norm_epsilon, dtype=dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
    """`q` is [batch, key-value heads, queries of each, tokens, size], and a key's position is its index."""
    scores = (q.flatten(2, 3) @ k.mT).float() / math.sqrt(q.shape[-1])
    is_ahead = torch.arange(k.shape[2], device=q.device) > positions.repeat(1, q.shape[2])[:, None, :, None]
    weights = scores.masked_fill(is_ahead, -1e30).softmax(-1)
    return (weights.to(v.dtype) @ v).view(q.shape)


def _attend_to_prompt(q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
    tokens = k.shape[2]
    block = tokens if tokens <= _LONGEST_UNBLOCKED else max(_SMALLEST_BLOCK, share(tokens, _MOST_BLOCKS))
    step, results = share(tokens, _KEY_LENGTHS), []
    for start in range(0, tokens, block):
        end, seen = start + block, share(start + block, step) * step
        parts = q[:, :, :, start:end], k[:, :, :seen], v[:, :, :seen], positions[:, start:end]
        # Training keeps no scores, and computes them again.
        results.append(
            checkpoint(_attend, *parts, use_reentrant=False) if q.requires_grad else _attend(*parts)
        )
    return torch.cat(results, 3)


def _rotated(x: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
    first, second = x.tensor_split(2, -1)
    return x * rotation[0] + torch.cat([-second, first], -1) * rotation[1]


class Attention(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, config: DecoderConfig, group: Group, precision: Precision) -> None:
        super().__init__()
        self.heads, self.kv_heads = heads_per_core(config, group.size)
        self.head_size, bias = config.head_size, config.family.has_biases
        width = (self.heads + 2 * self.kv_heads) * self.head_size
        self.qkv = Projection(width, config.width, precision=precision, bias=bias)
        self.output = Projection(config.width, self.heads * self.head_size, precision=precision, bias=bias)

    def allocate_cache(self, batch: int, length: int, dtype: torch.dtype) -> None:
        for name in ("keys", "values"):
            shape = batch, self.kv_heads, length, self.head_size
            self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=self.qkv.weight.device), False)

    def forward(
        self, x: Tensor, positions: Tensor, rotation: tuple[Tensor, Tensor] | None, is_prompt: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """This core's term of the result, and its new caches if it has any."""
        heads = self.qkv(x).unflatten(-1, (-1, self.head_size))
        q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], 2)
        if rotation:
            q, k = _rotated(q, rotation), _rotated(k, rotation)
        caches = []
        if hasattr(self, "keys"):
            rows = torch.arange(len(x), device=x.device)[:, None]
            for old, new in ((self.keys, k), (self.values, v)):
                caches.append(torch.ops.aten.index_put(old, [rows, None, positions], new))
        q = q.transpose(1, 2).unflatten(1, (self.kv_heads, -1))
        if is_prompt:
            mixed = _attend_to_prompt(q, k.transpose(1, 2), v.transpose(1, 2), positions)
        else:
            mixed = _attend(q, caches[0], caches[1], positions)
        return self.output(mixed.flatten(1, 2).transpose(1, 2).flatten(2)), caches


class Mlp(nn.Module):
    def __init__(self, config: DecoderConfig, group: Group, precision: Precision) -> None:
        super().__init__()
        width, bias = share(config.mlp_width, group.size), config.family.has_biases
        experts = (config.experts,) if config.experts else ()
        self.up = Projection(*experts, width, config.width, precision=precision, bias=bias)
        self.gate = (
            Projection(*experts, width, config.width, precision=precision) if config.family.is_gated else None
        )
        self.down = Projection(*experts, config.width, width, precision=precision, bias=bias)

    def forward(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        up = self.up(x, experts)
        hidden = functional.gelu(up) if self.gate is None else functional.silu(self.gate(x, experts)) * up
        return self.down(hidden, experts)


class Mixture(nn.Module):
    """Every core has a share of each expert."""

    def __init__(self, config: DecoderConfig, group: Group, precision: Precision) -> None:
        super().__init__()
        self.count, self.active = config.experts, config.active_experts
        self.router = Projection(
            self.count, config.width, precision=precision._replace(weights=precision.dtype)
        )
        self.experts = Mlp(config, group, precision)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        scores, chosen = self.router(tokens).topk(self.active)
        shares = scores.softmax(-1)
        if chosen.numel() < self.count:  # Load only the experts that are asked for.
            results = self.experts(tokens.repeat_interleave(self.active, 0)[:, None], chosen.flatten())
            return (results.view(*shares.shape, -1) * shares[..., None]).sum(1).view(x.shape)
        gates = shares.new_zeros(len(tokens), self.count).scatter(1, chosen, shares).T
        capacity = share(chosen.numel() * _CAPACITY_FACTOR, self.count)
        if len(tokens) <= max(_MOST_TOKENS_FOR_ALL_EXPERTS, capacity):
            return (self.experts(tokens.expand(self.count, -1, -1)) * gates[..., None]).sum(0).view(x.shape)
        gates, rows = gates.topk(capacity)
        results = self.experts(tokens[rows]) * gates[..., None]
        return torch.zeros_like(tokens).index_add(0, rows.flatten(), results.flatten(0, 1)).view(x.shape)


class Layer(nn.Module):
    def __init__(self, config: DecoderConfig, group: Group, precision: Precision) -> None:
        super().__init__()
        self.group = group
        self.attention_norm = norm(config, precision.dtype)
        self.attention = Attention(config, group, precision)
        self.mlp_norm = None if config.family.is_parallel else norm(config, precision.dtype)
        self.mlp = (Mixture if config.experts else Mlp)(config, group, precision)

    def forward(
        self, x: Tensor, positions: Tensor, rotation: tuple[Tensor, Tensor] | None, is_prompt: bool
    ) -> tuple[Tensor, list[Tensor]]:
        with self.group.entered(self.attention_norm(x)) as normed:
            term, caches = self.attention(normed, positions, rotation, is_prompt)
            if self.mlp_norm is None:
                return x + self.group.leave(term + self.mlp(normed)), caches
        x = x + self.group.leave(term)
        with self.group.entered(self.mlp_norm(x)) as normed:
            return x + self.group.leave(self.mlp(normed)), caches
