"""Register the `xla` device and its kernels with PyTorch."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron import differences, settings
from localneuron.frontends.torch import patches, private
from localneuron.frontends.torch.dispatch import view_kernels
from localneuron.frontends.torch.dispatch.kernels import KERNELS
from localneuron.frontends.torch.dispatch.recorder import record
from localneuron.frontends.torch.lazy import eager, live, recording, step
from localneuron.frontends.torch.lazy.tensor import is_lazy
from localneuron.frontends.torch.lazy.trees import leaves
from localneuron.frontends.torch.private import Op

aten = torch.ops.aten

# PyTorch would decompose these before any device sees them. Their parts would unroll a loop, read lengths
# out of tensors, or copy slice by slice.
_NOT_DECOMPOSED = (
    aten.lstm.input,
    aten.gru.input,
    aten.rnn_tanh.input,
    aten.rnn_relu.input,
    aten.ctc_loss.Tensor,
    aten.ctc_loss.IntList,
    aten._pad_circular.default,
)


def _undecomposed_kernel(op: Op) -> Callable[..., Any]:
    """Make a kernel that records a composite operator as one, unless its parts are needed."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        tensors = (x for x in leaves((args, kwargs)) if isinstance(x, Tensor))
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return private.decompose(op, *args, **kwargs)  # Only the parts have derivatives.
        if live.state.is_tracking and private.packet(op) is aten.ctc_loss:
            return private.decompose(op, *args, **kwargs)  # One of them runs on the CPU.
        return record(op, *args, **kwargs)

    return kernel


# These change only metadata, make an empty tensor or read a CPU one, and PyTorch's own kernels suit us.
_LEFT_TO_PYTORCH = frozenset(
    "_has_same_storage_numel _new_zeros_with_same_feature_meta detach_ empty_like empty_permuted "
    "is_pinned is_same_size lift lift_fresh new_empty new_empty_strided resize_as_ set_ squeeze_ t_ "
    "transpose_ unsafe_split unsafe_split_with_sizes unsqueeze_ _pack_padded_sequence".split()
)


differences.Matched(
    "There is no `torch.xla` module, so `torch.random.fork_rng` refuses the device; nor is there a "
    '`torch.Generator(device="xla")`.',
    "real library",
)
_DATA_ACROSS_DEVICES = differences.Refusal(
    "`tensor.data = other` between the CPU and the device.",
    "real library",
    fix="Move the whole module with .to(device), or make a new nn.Parameter from the moved tensor.",
)


def _recorder(name: str) -> Callable[..., Any]:
    find = cache(lambda: private.find_op(name))  # Finding them all up front would slow the import.
    return lambda *args, **kwargs: record(find(), *args, **kwargs)


def _can_assign_data(self: Tensor, data: Tensor) -> bool:
    if is_lazy(self) != is_lazy(data):
        _DATA_ACROSS_DEVICES.refuse(
            "Attempted to call `variable.set_data(tensor)`, but `variable` and `tensor` have incompatible "
            "tensor type.",
            cause=f"a tensor on {self.device} cannot take one on {data.device} as its .data",
        )
    return True


@cache
def install() -> tuple[torch.library.Library, ...]:
    """Register the device. The cached result keeps the registrations alive."""
    key = private.DISPATCH_KEY
    private.register_device()
    patches.keep_backward_on_calling_thread()
    patches.wrap(view_kernels.watching_contiguous, "torch.Tensor.contiguous")
    step.mode.is_eager = settings.EAGER_DEBUG_MODE.get()
    patches.wrap(lambda original: lambda: recording.is_tracing() or original(), "torch._C._is_tracing")
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    everything.fallback(record, key)
    for op, kernel in KERNELS.items():
        aten.impl(op, live.exclusive(eager.allocating(kernel) if op in eager.ALLOCATORS else kernel), key)
    # A fallback loses to a composite kernel, so those operators are claimed by name.
    own = {op.name() for op in KERNELS}
    for name in private.explicit_composites():
        short = name.removeprefix("aten::")
        if name not in own and short.partition(".")[0] not in _LEFT_TO_PYTORCH and "_foreach" not in name:
            aten.impl(short, _recorder(name), key)
    for prefix in ("", "Autograd"):
        aten.impl("_has_compatible_shallow_copy_type", _can_assign_data, prefix + key)
        for op in _NOT_DECOMPOSED:
            aten.impl(op, _undecomposed_kernel(op), prefix + key)
    return aten, everything
