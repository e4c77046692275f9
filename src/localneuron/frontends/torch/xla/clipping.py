"""torch-xla replaces `nn.utils.clip_grad_norm_` with a version that has no `foreach`."""

from collections.abc import Iterable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.lazy.tensor import is_lazy

_FOREACH = differences.Refusal(
    "`nn.utils.clip_grad_norm_` refuses `foreach=True`.", "real library", fix="Leave foreach out."
)


@cache
def install() -> None:
    clip = torch.nn.utils.clip_grad_norm_

    @wraps(clip)
    def clip_grad_norm_(
        parameters: Tensor | Iterable[Tensor],
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: Any = None,
    ) -> Tensor:
        if foreach:
            cause = "importing torch_xla replaces this function, for tensors on any device"
            _FOREACH.refuse("foreach=True is not supported with XLA", cause=cause)
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if parameters and all(is_lazy(x) and x.grad is None for x in parameters):
            return torch.tensor(0.0).to(parameters[0].device)
        return clip(parameters, max_norm, norm_type, error_if_nonfinite, None if foreach else foreach)

    torch.nn.utils.clip_grad_norm_ = clip_grad_norm_
