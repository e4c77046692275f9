"""The kernels of layers for which PyTorch asks an accelerator what to do: attention, and the LSTM's cell."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from localneuron.frontends.torch import private
from localneuron.frontends.torch.private import aten

_choose_attention = private.metadata_kernel(aten._fused_sdp_choice.default)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Where the CPU's fused kernel applies, attention is one operator, which keeps no matrix of scores."""
    given, options = (query, key, value, mask, dropout, is_causal), {"scale": scale, "enable_gqa": enable_gqa}
    if private.local_part(query) is not query:
        from localneuron.frontends.torch.native import sharded_attention as sharded  # It imports DTensor.

        if sharded.applies(*given[:4]):
            return sharded.attention(attention, *given, scale=scale, enable_gqa=enable_gqa)
    # DTensor has no rule for the fused operator, and PyTorch's own kernel has the errors for bad arguments.
    is_plain = private.local_part(query) is query and query.dtype == key.dtype == value.dtype
    has_usual_mask = mask is None or (mask.dtype in (torch.bool, query.dtype) and not is_causal)
    if not (
        is_plain
        and has_usual_mask
        and _choose_attention(*given, **options) == SDPBackend.FLASH_ATTENTION.value
    ):
        return private.decompose(aten.scaled_dot_product_attention.default, *given, **options)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, dropout, is_causal, attn_mask=mask, scale=scale)[0]


def _gates(gates: Tensor) -> tuple[Tensor, ...]:
    return gates.unsafe_chunk(4, 1)


def lstm_cell(
    inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Tensor | None = None, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The step that PyTorch's LSTM takes on every accelerator. The CPU has no kernel for it."""
    total = inputs + hidden if input_bias is None or bias is None else inputs + hidden + input_bias + bias
    opened, kept, new, shown = _gates(total)
    opened, kept, new, shown = opened.sigmoid(), kept.sigmoid(), new.tanh(), shown.sigmoid()
    state = kept * cell + opened * new
    return shown * state.tanh(), state, torch.cat([opened, kept, new, shown], 1)


def lstm_cell_backward(
    of_hidden: Tensor | None,
    of_state: Tensor | None,
    cell: Tensor,
    state: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    opened, kept, new, shown = _gates(gates)
    squashed, of_hidden = state.tanh(), torch.zeros_like(state) if of_hidden is None else of_hidden
    total = aten.tanh_backward(of_hidden * shown, squashed) + (0 if of_state is None else of_state)
    parts = (
        aten.sigmoid_backward(total * new, opened),
        aten.sigmoid_backward(total * cell, kept),
        aten.tanh_backward(total * opened, new),
        aten.sigmoid_backward(of_hidden * squashed, shown),
    )
    of_gates = torch.cat(parts, 1)
    return of_gates, total * kept, of_gates.sum(0) if has_bias else None
