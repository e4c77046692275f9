"""Models as users write them, with plain layers or with parallel ones."""

import torch
from torch import nn
from torch.nn import functional

from neuronx_distributed.parallel_layers import (
    ColumnParallelLinear,
    ParallelEmbedding,
    RowParallelLinear,
    mappings,
)
from neuronx_distributed.parallel_layers.layer_norm import LayerNorm
from neuronx_distributed.parallel_layers.loss_functions import parallel_cross_entropy

VOCABULARY, WIDTH, TOKENS = 12, 8, 4


class Block(nn.Module):
    def __init__(self, is_parallel):
        super().__init__()
        if is_parallel:
            self.norm = LayerNorm(WIDTH, sequence_parallel_enabled=True)
            self.up = ColumnParallelLinear(
                WIDTH, 32, gather_output=False, stride=2, sequence_parallel_enabled=True
            )
            self.down = RowParallelLinear(16, WIDTH, input_is_parallel=True, sequence_parallel_enabled=True)
        else:
            self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 32), nn.Linear(16, WIDTH)

    def forward(self, x):
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(gate.sigmoid() * up), None


class Network(nn.Module):
    """Its head is tied, and its embedding also skips every layer. Both forms get the same weights."""

    def __init__(self, is_parallel=True, layers=4):
        super().__init__()
        torch.manual_seed(0)
        self.is_parallel = is_parallel
        if is_parallel:
            self.head = ColumnParallelLinear(WIDTH, VOCABULARY, bias=False, gather_output=False)
        else:
            self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.embed = (ParallelEmbedding if is_parallel else nn.Embedding)(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block(is_parallel) for _ in range(layers))
        self.head.weight = self.embed.weight

    def forward(self, input_ids, labels):
        _, tokens = input_ids.shape
        x = first = self.embed(input_ids).transpose(0, 1)
        x = mappings.scatter_to_sequence_parallel_region(x) if self.is_parallel else x
        for layer in self.layers:
            x = layer(x)[0]
        x = (
            mappings.gather_from_sequence_parallel_region(x, to_model_parallel=False)
            if self.is_parallel
            else x
        )
        logits = self.head((x + first) / tokens).transpose(0, 1)
        if self.is_parallel:
            return parallel_cross_entropy(logits, labels).mean(), logits
        return functional.cross_entropy(logits.mT, labels), logits


def batch(step):
    ids = torch.randint(VOCABULARY, (8, TOKENS + 1), generator=torch.Generator().manual_seed(step))
    return {"input_ids": ids[:, :-1], "labels": ids[:, 1:]}


def reference(steps):
    """Each step's loss and gradient norm in one CPU process, and then the model."""
    model, history = Network(is_parallel=False), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    for step in range(steps):
        loss = model(**batch(step))[0]
        loss.backward()
        history.append((loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.25).item()))
        optimizer.step()
        optimizer.zero_grad()
    return history, model
