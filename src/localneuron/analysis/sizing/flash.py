"""Attention with the work of the libraries' flash-attention kernels, for sizing long sequences."""

import torch
from torch import Tensor

from localneuron.compiler.memory import Buffer
from localneuron.graph.ir import Graph
from localneuron.libraries.decoder.attention import Attention
from localneuron.libraries.decoder.heads import share
from localneuron.libraries.nxd.recomputation import checkpoint

# The lengths from which NxD Inference on Trn1 and Inf2, and NxD Training, use their kernels.
_SHORTEST_SERVED, _SHORTEST_TRAINED = 4096, 2048
_SMALLEST_BLOCK, _WORKING_BYTES = 1024, 256 * 2**20
_MOST_BLOCKS, _MOST_IN_A_WINDOW = 8, 32  # More blocks would take longer to record.


def is_used(tokens: int, is_training: bool) -> bool:
    return tokens >= (_SHORTEST_TRAINED if is_training else _SHORTEST_SERVED)


def _holds_scores(buffer: Buffer, graph: Graph, tokens: int) -> bool:
    """Whether a buffer has a block's scores or their mask."""
    node = buffer.node
    shape = node.result_types[0].shape
    if len(shape) < 2 or not _SMALLEST_BLOCK <= shape[-1] <= tokens:  # The keys. No head is that wide.
        return False
    if node.result_types[0].dtype == "i1":
        return True
    # A matmul takes and gives them with the heads folded into the rows.
    while node.op in ("convert", "reshape", "transpose") and node.rank < 4:
        node = node.operands[0]
    readers = [node]
    for _ in range(2):
        readers += [user for x in readers for user in graph.users[x] if user.op in ("convert", "reshape")]
    return any(len(x.result_types[0].shape) > 3 and x.shape[-1] == shape[-1] for x in readers)


def as_kept(buffer: Buffer, graph: Graph, tokens: int) -> Buffer:
    """A kernel's working memory does not grow with the square of the sequence, as our blocks' scores do."""
    is_capped = buffer.nbytes > _WORKING_BYTES and _holds_scores(buffer, graph, tokens)
    return buffer._replace(nbytes=_WORKING_BYTES) if is_capped else buffer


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
        tokens = k.shape[2]
        if not is_used(tokens, q.requires_grad) or not getattr(mask, "is_causal", False):
            return super()._prefill_attention(q, k, v, mask)
        block = max(share(tokens, _MOST_IN_A_WINDOW if self.window else _MOST_BLOCKS), _SMALLEST_BLOCK)
        places, results = torch.arange(tokens, dtype=torch.int32, device=q.device), []
        for start in range(0, tokens, block):
            end, first = start + block, max(start - (self.window or tokens), 0)
            parts = q[:, :, :, start:end], k[:, :, first:end], v[:, :, first:end], places[start:end]
            results.append(checkpoint(_block, *parts) if q.requires_grad else _block(*parts))
        return torch.cat(results, 3)
