"""The compiler's private kernels for a decoder's MLP and QKV projection.

They are recorded as plain operators, so their predicted time is that of the same layers without a kernel.
"""

import torch
from torch import Tensor
from torch.nn import functional

from localneuron import differences
from localneuron.frontends.torch.kernels import OperatorKernel
from localneuron.kernels.errors import KernelError, listed

differences.Harmless(
    "The private MLP and QKV kernels are recorded as plain operators, and get those operators' predicted "
    "time."
)


def _require(kernel: str, **tensors: tuple[Tensor, tuple[int, ...]]) -> None:
    for name, (tensor, shape) in tensors.items():
        if tensor.shape != shape:
            cause = f"{name} must be {listed(shape)}, and is {listed(tensor.shape)}"
            raise KernelError(f"Invalid arguments for the {kernel} kernel", cause=cause)


def _normed(kernel: str, x: Tensor, gains: Tensor, eps: float) -> Tensor:
    _require(kernel, ln_w=(gains, (1, x.shape[-1])))
    return functional.rms_norm(x.float(), x.shape[-1:], gains[0].float(), eps).to(x.dtype)


def _mlp(x: Tensor, gate_w: Tensor, up_w: Tensor, down_w: Tensor) -> Tensor:
    shape = x.shape[-1], gate_w.shape[-1]
    _require("MLP", gate_w=(gate_w, shape), up_w=(up_w, shape), down_w=(down_w, shape[::-1]))
    x = x.to(gate_w.dtype)
    return (functional.silu(x @ gate_w) * (x @ up_w)) @ down_w


@OperatorKernel
def mlp_isa_kernel(
    hidden: Tensor,
    ln_w: Tensor,
    gate_w: Tensor,
    up_w: Tensor,
    down_w: Tensor,
    out: Tensor,
    kernel_name: str = "MLP",
    fused_rmsnorm: bool = True,
    eps: float = 1e-6,
) -> None:
    """Write a gated SiLU MLP of `hidden` to `out`. Each weight is (inputs, outputs)."""
    _require("MLP", out=(out, hidden.shape))
    out.copy_(_mlp(_normed("MLP", hidden, ln_w, eps) if fused_rmsnorm else hidden, gate_w, up_w, down_w))


@OperatorKernel
def mlp_fused_add_isa_kernel(
    attn_output: Tensor,
    hidden: Tensor,
    ln_w: Tensor,
    gate_w: Tensor,
    up_w: Tensor,
    down_w: Tensor,
    out: Tensor,
    kernel_name: str = "MLP",
    fused_rmsnorm: bool = True,
    eps: float = 1e-6,
    store_add: bool = False,
) -> None:
    """The MLP of `attn_output + hidden`. With `store_add`, that sum follows it along `out`'s sequence."""
    batch, length, features = hidden.shape
    shape = batch, length * (1 + store_add), features
    _require("MLP", attn_output=(attn_output, hidden.shape), out=(out, shape))
    total = attn_output + hidden
    result = _mlp(_normed("MLP", total, ln_w, eps) if fused_rmsnorm else total, gate_w, up_w, down_w)
    out.copy_(torch.cat([result, total], 1) if store_add else result)


@OperatorKernel
def rmsnorm_qkv_isa_kernel(
    hidden: Tensor,
    weights: Tensor,
    ln_w: Tensor,
    out: Tensor,
    kernel_name: str = "QKV",
    eps: float = 1e-6,
    fused_rmsnorm: bool = True,
) -> None:
    """Write `rms_norm(hidden) @ weights` to `out`."""
    *rows, features = hidden.shape
    _require("QKV", weights=(weights, (features, out.shape[-1])), out=(out, (*rows, weights.shape[-1])))
    x = _normed("QKV", hidden, ln_w, eps) if fused_rmsnorm else hidden
    out.copy_(x.to(weights.dtype) @ weights)
