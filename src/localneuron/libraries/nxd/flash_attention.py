"""`nki_flash_attn_func`: NKI's two flash attention kernels, as one function with a gradient."""

from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.nki.library.attention import FlashConfig, flash_attn_bwd, flash_fwd
from localneuron.libraries.nxd.attention import FLASH_TILE, SEQUENCE, with_all_heads
from localneuron.libraries.nxd.grid import Refusal
from localneuron.libraries.nxd.mappings import untraced
from localneuron.libraries.nxd.utilities import hardware
from localneuron.simulations import current_simulation
from localneuron.targets.chips import TARGETS

_GRID = differences.IgnoredOption(
    "`lnc` of `nki_flash_attn_func`", "Its grid is always the batch by the heads."
)
differences.Matched("By default, `nki_flash_attn_func` takes [batch, heads, size, tokens].", "real library")


class _FlashAttention(torch.autograd.Function):
    """Takes [batch, heads, size, tokens], and returns [batch, heads, tokens, size]."""

    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, seed: Tensor, options: Any) -> Tensor:
        config = FlashConfig(should_transpose_v=True)
        result, log_sums = flash_fwd[q.shape[:2]](q, k, v, seed, config=config, **options)
        context.save_for_backward(q, k, v, result, log_sums, seed)
        context.options = options
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, result, log_sums, seed = context.saved_tensors
        kernel = flash_attn_bwd[q.shape[:2]]
        return *kernel(q, k, v, result.mT, gradient.mT, log_sums, seed, **context.options), None, None


@untraced
def nki_flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lnc: int = 1,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = True,
    mixed_precision: bool = True,
    seed: Tensor | int | None = None,
    hardware_type: Any = None,
    transpose_nki_inputs: bool = True,
) -> Tensor:
    """Attend on [batch, heads, tokens, size]. Transposed inputs have the last two dimensions swapped."""
    k, v = with_all_heads(q, k, v)
    if not transpose_nki_inputs:
        q, k, v = q.mT, k.mT, v.mT
    if q.shape[3] % FLASH_TILE:
        raise SEQUENCE.error(
            "Only support sequence as multiples of 2K",
            cause=f"the kernel takes tiles of {FLASH_TILE} tokens, and the sequence has {q.shape[3]}",
            fix="Pad the sequence. If the inputs are [batch, heads, tokens, size], pass "
            "transpose_nki_inputs=False.",
        )
    chip = TARGETS[hardware(hardware_type).value] if hardware_type else current_simulation().instance.chip
    if lnc != 1 and chip.lnc_sizes == (1,):
        raise Refusal("ERROR: lnc > 1 is not supported on trn1 architecture", cause=f"lnc is {lnc}")
    if lnc != 1:
        _GRID.note("lnc")
    if seed is None:
        seed = torch.randint(2**30, (1,), dtype=torch.int32, device=q.device) if dropout_p else 0
    options = {
        "use_causal_mask": causal,
        "mixed_precision": mixed_precision,
        "dropout_p": dropout_p,
        "softmax_scale": softmax_scale,
    }
    return _FlashAttention.apply(q, k, v, torch.as_tensor(seed).reshape(1).to(q.device, torch.int32), options)
