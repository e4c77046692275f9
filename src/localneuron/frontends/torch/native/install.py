"""Register the `neuron` device. This runs inside `import torch`, so the kernels wait for their first use."""

import os
from functools import cache

import torch

from localneuron import differences, overlay, settings
from localneuron.device.eager import WeightMade
from localneuron.frontends.torch import private, startup
from localneuron.frontends.torch.native import (
    autocast,
    backend,
    module,
    pinning,
    profiling,
    runtime,
    stand_ins,
)
from localneuron.frontends.torch.native.distributed import registration
from localneuron.settings import native_torch
from localneuron.simulations import current_events

_HOST_CC_NEEDS_STREAMS = differences.Refusal(
    "`TORCH_NEURONX_ENABLE_HOST_CC=1` with `TORCH_NEURONX_ENABLE_STREAMS=0`.", "real library"
)


def _check_settings() -> None:
    native_torch.INT64_MODE.get()
    streams, collectives = native_torch.ENABLE_STREAMS, native_torch.ENABLE_HOST_CC
    if collectives.get() > streams.get():
        raise _HOST_CC_NEEDS_STREAMS.error(
            f"{collectives.name}=1 requires {streams.name}=1",
            cause="host collectives run on streams of their own",
            fix=f"Unset {streams.name}.",
        )


def _note_weight(module: torch.nn.Module, name: str, weight: torch.Tensor | None) -> None:
    if torch.compiler.is_compiling() or not current_events().journal:
        return
    if weight is not None and not torch.nn.parameter.is_lazy(weight):
        current_events().record(WeightMade(tuple(private.local_part(weight).shape)))


@cache
def install() -> None:
    """Register the device, unless another backend holds PrivateUse1."""
    if torch._C._get_privateuse1_backend_name() != "privateuseone":
        return
    startup.check_environment()
    _check_settings()
    lnc_size = runtime.current().simulation.instance.lnc_size
    stand_ins.install()
    autocast.install()
    pinning.install()
    profiling.install()
    torch.utils.rename_privateuse1_backend(backend.NAME)
    torch._register_device_module(backend.NAME, module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    registration.install()
    runtime.follow_forks()
    torch.nn.modules.module.register_module_parameter_registration_hook(_note_weight)
    os.environ.setdefault(settings.HUB_KERNELS.name, "0")
    os.environ.setdefault(settings.LOGICAL_NC_CONFIG.name, str(lnc_size))
    overlay.start()
