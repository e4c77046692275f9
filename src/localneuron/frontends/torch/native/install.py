"""Register the `neuron` device. This runs inside `import torch`, so the kernels wait for their first use."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from localneuron import differences, overlay, settings
from localneuron.frontends.torch import startup
from localneuron.frontends.torch.native import allocator, autocast, backend, module, runtime, snapshots
from localneuron.settings import native_torch

_HOST_CC_NEEDS_STREAMS = differences.Refusal(
    "`TORCH_NEURONX_ENABLE_HOST_CC=1` with `TORCH_NEURONX_ENABLE_STREAMS=0`.", "real library"
)


def _reserve(device: int, requested: int, size: int) -> None:
    module._lazy_init()
    allocator.reserve(device, requested, size)


_CALLBACKS: dict[str, Callable[..., Any]] = {
    "reserve(int device, int requested, int size)": _reserve,
    "allocated()": snapshots.catch_up,
    "empty_cache()": allocator.empty_cache,
    "synchronize()": module.synchronize,
}


def _check_settings() -> None:
    native_torch.INT64_MODE.get()
    streams, collectives = native_torch.ENABLE_STREAMS, native_torch.ENABLE_HOST_CC
    if collectives.get() > streams.get():
        raise _HOST_CC_NEEDS_STREAMS.error(
            f"{collectives.name}=1 requires {streams.name}=1",
            cause="host collectives run on streams of their own",
            fix=f"Unset {streams.name}.",
        )


@cache
def install() -> None:
    """Register the device, unless another backend holds PrivateUse1."""
    if torch._C._get_privateuse1_backend_name() != "privateuseone":
        return
    startup.check_environment()
    _check_settings()
    backend.call("register_device")
    allocator.configure()
    for schema, function in _CALLBACKS.items():
        backend.operators.impl(backend.operators.define(f"{schema} -> ()"), function, "CPU")
    autocast.install()
    torch.utils.rename_privateuse1_backend(backend.NAME)
    torch._register_device_module(backend.NAME, module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    runtime.follow_forks()
    os.environ.setdefault(settings.HUB_KERNELS.name, "0")
    overlay.start()
