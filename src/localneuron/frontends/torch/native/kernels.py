"""Say which kernel each operator has on the `neuron` device. Any that is not named here goes to `eager`."""

import itertools
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch import patches, private
from localneuron.frontends.torch.native import (
    backend,
    eager,
    fallbacks,
    layers,
    metrics,
    observing,
    pinning,
    refusals,
    tensors,
)
from localneuron.frontends.torch.native.compile import install as compiling

# These composites make views, change metadata, or fill a new tensor with an operator that has a kernel.
_LEFT_TO_PYTORCH = re.compile(
    r"(_has_same_storage_numel|_lazy_clone|_pack_padded_sequence|_pin_memory|_unsafe_view|as_strided_|detach_"
    r"|is_pinned|is_same_size|lift|lift_fresh|resize_as_|set_|squeeze_|t_|transpose_|unsqueeze_|unsafe_split\w*"
    r"|_new_zeros_with_same_feature_meta|arange|rand\w*|bernoulli|normal\w*|uniform)(\.|$)"
)


def _is_claimed(name: str) -> bool:
    """Whether a composite operator is one launch on the device. Any other runs as its parts."""
    base, _, overload = name.partition(".")
    if _LEFT_TO_PYTORCH.match(name) or fallbacks.is_named(base.removesuffix("_")):
        return False
    return "Device" not in str(torch._C._get_schema(f"aten::{base}", overload))


def _formatting_on_cpu(format: Callable[[Tensor, int], str]) -> Callable[[Tensor, int], str]:
    return lambda self, indent: format(self.cpu() if backend.is_on_device(self) else self, indent)


def _argsort(self: Tensor, *, stable: bool, **options: Any) -> Tensor:
    """The device has the stable order itself, although `sort` runs on the CPU."""
    if not stable or type(self) is not Tensor:  # A subclass, as in `torch.compile`, expects PyTorch's parts.
        return self.sort(stable=stable, **options).indices
    return eager.kernel_of(torch.ops.aten.argsort.stable)(self, stable=True, **options)


_KERNELS: dict[str, Callable[..., Any]] = {
    **tensors.KERNELS,
    **refusals.KERNELS,
    "_thnn_fused_lstm_cell": layers.lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": layers.lstm_cell_backward,
}
# PyTorch would decompose these before autograd, and so before any device sees them.
_ABOVE_AUTOGRAD: dict[str, Callable[..., Any]] = {
    "_has_compatible_shallow_copy_type": tensors.can_assign_data,
    "argsort.stable": _argsort,
    "scaled_dot_product_attention": layers.attention,
}


def _claimed(name: str) -> Callable[..., Any]:
    find = cache(lambda: eager.kernel_of(private.find_op(name)))  # Finding them all up front would be slow.
    return lambda *args, **kwargs: find()(*args, **kwargs)


@cache
def install() -> tuple[torch.library.Library, ...]:
    """Register the kernels. The cached result keeps the registrations alive."""
    key = backend.DISPATCH_KEY
    own, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    everything.fallback(lambda op, *args, **kwargs: eager.kernel_of(op)(*args, **kwargs), key)
    for keys, kernels in (
        ([key], _KERNELS),
        ([key, f"Autograd{key}"], _ABOVE_AUTOGRAD),
        (["CPU"], pinning.KERNELS),
    ):
        for (name, kernel), each in itertools.product(kernels.items(), keys):
            own.impl(name, kernel, each)
    # A fallback loses to a composite kernel, so those operators are claimed by name.
    for qualified in private.explicit_composites():
        name = qualified.removeprefix("aten::")
        if name not in _KERNELS and _is_claimed(name):
            own.impl(name, _claimed(qualified), key)
    patches.keep_backward_on_calling_thread()
    patches.wrap(_formatting_on_cpu, "torch._tensor_str._tensor_str")
    patches.wrap(refusals.refusing_scatter, "torch.nn.parallel.comm.scatter")
    # Its fused layers need nested tensors, and PyTorch takes that path on any PrivateUse1 device.
    torch.backends.mha.set_fastpath_enabled(False)
    refusals.check_settings()
    observing.install()
    metrics.start()
    compiling.install()
    return own, everything
