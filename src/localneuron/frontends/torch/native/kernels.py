"""Say which kernel each operator has on the `neuron` device. Any that is not named here goes to `eager`."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch import patches, private
from localneuron.frontends.torch.native import allocator, backend, devices, eager, fallbacks, refusals
from localneuron.frontends.torch.native.backend import Kernel

aten = torch.ops.aten

_METADATA_ONLY = """
    _reshape_alias as_strided is_set_to resize_ set_.source_Storage set_.source_Storage_storage_offset
    set_.source_Tensor unfold view view_as_complex view_as_real
""".split()
# These composites make views, change metadata, or fill a new tensor with an operator that has a kernel.
_LEFT_TO_PYTORCH = re.compile(
    r"(_has_same_storage_numel|_lazy_clone|_pack_padded_sequence|_pin_memory|_unsafe_view|as_strided_|detach_"
    r"|is_pinned|is_same_size|lift|lift_fresh|resize_as_|set_|squeeze_|t_|transpose_|unsqueeze_|unsafe_split\w*"
    r"|_new_zeros_with_same_feature_meta|_to_copy|arange|rand\w*|bernoulli|normal\w*|uniform)(\.|$)"
)


def _is_claimed(name: str) -> bool:
    """Whether a composite operator is one launch on the device. Any other runs as its parts."""
    base, _, overload = name.partition(".")
    if _LEFT_TO_PYTORCH.match(name) or fallbacks.is_named(base.removesuffix("_")):
        return False
    return "Device" not in str(torch._C._get_schema(f"aten::{base}", overload))


def _set_empty(self: Tensor) -> Tensor:
    return self.set_(self.new_empty(0))


def _gates(gates: Tensor) -> tuple[Tensor, ...]:
    return gates.unsafe_chunk(4, 1)


def _lstm_cell(
    inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Tensor | None = None, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The step that PyTorch's LSTM takes on every accelerator. The CPU has no kernel for it."""
    total = inputs + hidden if input_bias is None or bias is None else inputs + hidden + input_bias + bias
    opened, kept, new, shown = _gates(total)
    opened, kept, new, shown = opened.sigmoid(), kept.sigmoid(), new.tanh(), shown.sigmoid()
    state = kept * cell + opened * new
    return shown * state.tanh(), state, torch.cat([opened, kept, new, shown], 1)


def _lstm_cell_backward(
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


def _formatting_on_cpu(format: Callable[[Tensor, int], str]) -> Callable[[Tensor, int], str]:
    return lambda self, indent: format(self.cpu() if backend.is_on_device(self) else self, indent)


_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "set_": _set_empty,
    "record_stream": lambda self, stream: None,
    "_efficientzerotensor": torch.zeros,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    **refusals.KERNELS,
}


@cache
def install() -> tuple[torch.library.Library, ...]:
    """Register the kernels. The cached result keeps the registrations alive."""
    own, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    everything.fallback(eager.call, backend.PYTHON_KEY)
    for name in _METADATA_ONLY:
        backend.register(name, Kernel.CHANGE_METADATA)
    for name, kernel in _IN_PYTHON.items():
        own.impl(name, kernel, backend.DISPATCH_KEY)
    # A fallback loses to a composite kernel, so those operators are claimed by name.
    for qualified in private.explicit_composites():
        name = qualified.removeprefix("aten::")
        if name not in _IN_PYTHON and name not in _METADATA_ONLY and _is_claimed(name):
            backend.register(name, Kernel.COMPUTE)
    patches.keep_backward_on_calling_thread()
    patches.wrap(_formatting_on_cpu, "torch._tensor_str._tensor_str")
    allocator.configure()
    devices.device_count()
    return own, everything
