"""Register the `xla` device with PyTorch."""

import types
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch

from localneuron import settings
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import eager, recording, seeds, step
from localneuron.frontends.torch.lazy.composites import KEPT_WHOLE, whole_kernel
from localneuron.frontends.torch.lazy.dispatch import record
from localneuron.frontends.torch.lazy.kernels import KERNELS

# These change only metadata, make an empty tensor or read a CPU one, and PyTorch's own kernels suit us.
_LEFT_TO_PYTORCH = frozenset(
    "_has_same_storage_numel _new_zeros_with_same_feature_meta detach_ empty_like empty_permuted "
    "is_pinned is_same_size lift lift_fresh new_empty new_empty_strided resize_as_ set_ squeeze_ t_ "
    "transpose_ unsafe_split unsafe_split_with_sizes unsqueeze_ _pack_padded_sequence".split()
)


def _recorder(name: str) -> Callable[..., Any]:
    find = cache(lambda: private.find_op(name))  # Finding them all up front would slow the import.
    return lambda *args, **kwargs: record(find(), *args, **kwargs)


def _get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.tensor(list(seeds.get_rng_state().to_bytes(8)), dtype=torch.uint8, device="cpu")


def _set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    seeds.set_rng_state(int.from_bytes(state.tolist()))


def _device_module() -> types.ModuleType:
    module = types.ModuleType("torch.xla")
    vars(module).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda _: nullcontext(),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        # With these, `torch.utils.checkpoint` and `torch.random.fork_rng` restore the device's generator.
        _initialized=True,
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
    )
    return module


@cache
def install() -> tuple[torch.library.Library, ...]:
    """The result keeps the registrations alive."""
    key = private.DISPATCH_KEY
    private.register_device(_device_module())
    private.keep_backward_on_calling_thread()
    private.allow_fused_optimizers()
    step.mode.is_eager = settings.EAGER_DEBUG_MODE.get()
    private.report_tracing(recording.is_tracing)
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    everything.fallback(record, key)
    for op, kernel in KERNELS.items():
        aten.impl(op, eager.allocating(kernel) if op in eager.ALLOCATORS else kernel, key)
    # A fallback loses to a composite kernel, so those operators are claimed by name.
    own = {op.name() for op in KERNELS}
    for name in private.explicit_composites():
        short = name.removeprefix("aten::")
        if name not in own and short.partition(".")[0] not in _LEFT_TO_PYTORCH and "_foreach" not in name:
            aten.impl(short, _recorder(name), key)
    # Lets `parameter.data = ...` cross devices, so that `Module.to` keeps ties between parameters.
    for prefix in ("", "Autograd"):
        aten.impl("_has_compatible_shallow_copy_type", lambda *_: True, prefix + key)
        for op in KEPT_WHOLE:
            aten.impl(op, whole_kernel(op), prefix + key)
    return aten, everything
