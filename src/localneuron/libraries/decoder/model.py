"""One core's share of a decoder-only language model. Build it under `torch.device("meta")` for sizes alone.

Its values are those of Llama and Mixtral. For other families it has the right sizes and structure, but not
their every detail, such as ALiBi or a sliding window.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.decoder.group import Group
from localneuron.libraries.decoder.layers import Attention, Layer, Precision, norm, share


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig, group: Group, precision: Precision) -> None:
        super().__init__()
        self.config, self.group, self.dtype = config, group, precision.dtype

        def table(rows: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(rows, config.width, dtype=precision.dtype))

        self.tokens = table(share(config.vocabulary, group.size))
        self.places = table(config.positions or 1) if config.family.learns_positions else None
        self.layers = nn.ModuleList(Layer(config, group, precision) for _ in range(config.layers))
        self.norm = norm(config, precision.dtype)
        self.head = self.tokens if config.is_tied else table(len(self.tokens))

    def allocate_caches(self, batch: int, length: int) -> dict[Tensor, int]:
        """Returns the aliases for a trace: each cache, with the output that holds its next value."""
        attentions = [module for module in self.modules() if isinstance(module, Attention)]
        for attention in attentions:
            attention.allocate_cache(batch, length, self.dtype)
        caches = (cache for attention in attentions for cache in (attention.keys, attention.values))
        return {cache: index for index, cache in enumerate(caches, 1)}

    def _own(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row in this core's tables, and whether it has one."""
        rows = ids - self.group.rank * len(self.tokens)
        return rows.clamp(0, len(self.tokens) - 1), (rows >= 0) & (rows < len(self.tokens))

    def _rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        size = self.config.head_size
        pairs = torch.arange(size, device=positions.device) % share(size, 2)
        angles = positions[:, :, None, None] * self.config.rope_theta ** (pairs * -2 / size)
        return angles.cos().to(self.dtype), angles.sin().to(self.dtype)

    def _hidden(self, ids: Tensor, positions: Tensor, is_prompt: bool) -> tuple[Tensor, list[Tensor]]:
        rows, is_own = self._own(ids)
        x = functional.embedding(rows, self.tokens) * is_own[..., None]
        if self.places is not None and self.group.rank == 0:
            x = x + functional.embedding(positions, self.places)
        x, caches = self.group.leave(x), []
        rotation = self._rotation(positions) if self.places is None else None
        for layer in self.layers:
            x, new = layer(x, positions, rotation, is_prompt)
            caches += new
        return x, caches

    def forward(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """The last token's logits, then the new caches. Both arguments are [batch, tokens].

        Several tokens are a prompt, from position 0. A single one attends to the cache.
        """
        x, caches = self._hidden(ids, positions, is_prompt=ids.shape[1] > 1)
        logits = self.group.all_gather(self.norm(x[:, -1]) @ self.head.T, 1)
        return logits[:, : self.config.vocabulary], *caches

    def loss(self, ids: Tensor, positions: Tensor, labels: Tensor) -> Tensor:
        """The mean cross entropy, for which no core gathers the whole vocabulary."""
        x, _ = self._hidden(ids, positions, is_prompt=True)
        with self.group.entered(self.norm(x)) as normed:
            logits = (normed @ self.head.T).float()
        logits = logits - self.group.all_reduce(logits.detach().amax(-1, keepdim=True), "maximum")
        rows, is_own = self._own(labels)
        picked = logits.gather(-1, rows[..., None])[..., 0] * is_own
        return (self.group.sum(logits.exp().sum(-1)).log() - self.group.sum(picked)).mean()
