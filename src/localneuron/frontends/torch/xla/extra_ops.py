"""The functions of `torch_neuronx.xla_impl.ops` and `torch_xla.experimental.custom_kernel`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from localneuron.frontends import jit
from localneuron.simulations import current_simulation


class _Operator:
    """Wraps a differentiable function so that it is called through `apply`, as an autograd function is."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.apply = function


def _rms_norm(input: Tensor, weight: Tensor, eps: float, dim: int = -1) -> Tensor:
    x = input.float().transpose(dim, -1)
    return functional.rms_norm(x, x.shape[-1:], weight.float(), eps).transpose(dim, -1).to(input.dtype)


def _topk(input: Tensor, k: int, dim: int = -1) -> tuple[Tensor, Tensor]:
    values, indices = input.topk(k, dim)
    return values, indices


def _concatenate(*tensors: Tensor, dim: int = 0) -> Tensor:
    return torch.cat(tensors, dim)


Argmax, Argmin, TopK = _Operator(torch.argmax), _Operator(torch.argmin), _Operator(_topk)
Gelu, SiLU, Softmax = _Operator(functional.gelu), _Operator(functional.silu), _Operator(torch.softmax)
ConcatenateOp, RmsNorm = _Operator(_concatenate), _Operator(_rms_norm)


def set_unload_prior_neuron_models_mode(mode: bool) -> None:
    """Choose whether loading a graph unloads all the others. They are loaded again when needed."""
    current_simulation().cache(jit.GraphCache).keeps_one_loaded = bool(mode)


def repeat_with_fixed_output_size(input: Tensor, repeats: Tensor, total_repeat_length: int) -> Tensor:
    """Repeat each element of a vector. The result is truncated, or padded with the last element."""
    if input.dim() != 1 or repeats.shape != input.shape:
        raise ValueError("input and repeats must be vectors of one length")
    positions = torch.arange(total_repeat_length, device=input.device)
    return input[(positions[:, None] >= repeats.cumsum(0)[:-1]).sum(1)]
