"""`repeat_interleave` with a result of fixed size, which needs no graph break."""

import torch
from torch import Tensor


def repeat_with_fixed_output_size(input: Tensor, repeats: Tensor, total_repeat_length: int) -> Tensor:
    """Repeat each element of a vector. The result is cut short, or filled up with the last element."""
    if input.dim() != 1 or repeats.shape != input.shape:
        raise ValueError("input and repeats must be vectors of one length")
    positions = torch.arange(total_repeat_length, device=input.device)
    return input[(positions[:, None] >= repeats.cumsum(0)[:-1]).sum(1)]
