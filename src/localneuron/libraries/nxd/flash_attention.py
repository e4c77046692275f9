"""`nki_flash_attn_func`: NKI's two flash attention kernels, as one function with a gradient."""

from typing import Any

import torch
from torch import Tensor

from localneuron.errors import DeviceError, DeviceValueError
from localneuron.libraries.nxd.mappings import untraced
from localneuron.nki.library.attention import FlashConfig, flash_attn_bwd, flash_fwd

_TILE = FlashConfig.seq_tile_size


class _SequenceError(DeviceError, NotImplementedError):
    """NxD's own type for it."""


class _FlashAttention(torch.autograd.Function):
    """Takes [batch, heads, size, tokens], and gives [batch, heads, tokens, size]."""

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
    transpose_nki_inputs: bool | None = None,
    hardware_type: Any = None,
) -> Tensor:
    """All are [batch, heads, tokens, size], but the inputs have the last two swapped if they are transposed.

    NxD's releases differ in their default. A head is always shorter than a sequence, so the shape can say.
    """
    if q.dim() != 4 or not q.shape == k.shape == v.shape:
        raise DeviceValueError(
            "Invalid inputs for flash attention",
            cause=f"q, k and v are {[list(x.shape) for x in (q, k, v)]}, and need one shape of 4 dimensions",
            fix="Repeat the key-value heads to match the queries'.",
        )
    if not (q.shape[2] < q.shape[3] if transpose_nki_inputs is None else transpose_nki_inputs):
        q, k, v = q.mT, k.mT, v.mT
    if q.shape[3] % _TILE:
        raise _SequenceError(
            "Only support sequence as multiples of 2K",
            cause=f"the kernel takes tiles of {_TILE} tokens, and the sequence has {q.shape[3]}",
            fix="Pad the sequence, or turn flash attention off.",
        )
    if seed is None:
        seed = torch.randint(2**30, (1,), dtype=torch.int32, device=q.device) if dropout_p else 0
    options = {
        "use_causal_mask": causal,
        "mixed_precision": mixed_precision,
        "dropout_p": dropout_p,
        "softmax_scale": softmax_scale,
    }
    return _FlashAttention.apply(q, k, v, torch.as_tensor(seed).reshape(1).to(q.device, torch.int32), options)
