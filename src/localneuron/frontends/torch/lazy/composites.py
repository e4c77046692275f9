"""Operators that PyTorch would take apart before any device sees them, and that are recorded whole.

Its parts would unroll a loop, read lengths out of tensors, or copy slice by slice.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import live
from localneuron.frontends.torch.lazy.dispatch import record
from localneuron.frontends.torch.lazy.trees import leaves
from localneuron.frontends.torch.private import Op

aten = torch.ops.aten

KEPT_WHOLE = (
    aten.lstm.input,
    aten.gru.input,
    aten.rnn_tanh.input,
    aten.rnn_relu.input,
    aten.ctc_loss.Tensor,
    aten.ctc_loss.IntList,
    aten._pad_circular.default,
)


def whole_kernel(op: Op) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        tensors = (x for x in leaves((args, kwargs)) if isinstance(x, Tensor))
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return private.in_parts(op, *args, **kwargs)  # Only the parts have derivatives.
        if live.state.is_watching and private.packet(op) is aten.ctc_loss:
            return private.in_parts(op, *args, **kwargs)  # One of them runs on the CPU.
        return record(op, *args, **kwargs)

    return kernel
