"""Attention with the work of the libraries' flash-attention kernels, for sizing long sequences."""

import torch
from torch import Tensor

from localneuron.libraries.decoder.attention import Attention
from localneuron.libraries.decoder.heads import share
from localneuron.libraries.nxd.recomputation import checkpoint

# The lengths from which NxD Inference on Trn1 and Inf2, and NxD Training, use their kernels.
_SHORTEST_SERVED, _SHORTEST_TRAINED = 4096, 2048
_SMALLEST_BLOCK, _MOST_BLOCKS = 1024, 32  # More blocks would take longer to record.


def _block(q: Tensor, k: Tensor, v: Tensor, places: Tensor) -> Tensor:
    """The queries are scaled before the product, and the sum divides the result, not each score."""
    scores = ((q * q.shape[-1] ** -0.5).flatten(2, 3) @ k.mT).float().unflatten(2, q.shape[2:4])
    keys = torch.arange(k.shape[2], dtype=torch.int32, device=q.device)
    scores = torch.where(keys <= places[:, None], scores, -1e30)
    weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    total = weights.sum(-1, keepdim=True)
    return ((weights.to(v.dtype).flatten(2, 3) @ v).view(q.shape) / total).to(q.dtype)


class FlashAttention(Attention):
    """Each block of queries reads only the keys before its end, and within the window."""

    def __init__(self, window: int | None = None) -> None:
        super().__init__()
        self.window = window

    def _prefill_attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        tokens, shortest = k.shape[2], _SHORTEST_TRAINED if q.requires_grad else _SHORTEST_SERVED
        if tokens < shortest or not getattr(mask, "is_causal", False):
            return super()._prefill_attention(q, k, v, mask)
        block = max(share(tokens, _MOST_BLOCKS), _SMALLEST_BLOCK)
        places, results = torch.arange(tokens, dtype=torch.int32, device=q.device), []
        for start in range(0, tokens, block):
            end, first = start + block, max(start - (self.window or tokens), 0)
            parts = q[:, :, :, start:end], k[:, :, first:end], v[:, :, first:end], places[start:end]
            results.append(checkpoint(_block, *parts) if q.requires_grad else _block(*parts))
        return torch.cat(results, 3)
