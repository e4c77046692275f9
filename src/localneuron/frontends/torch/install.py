"""What importing `torch_neuronx` does to PyTorch."""

import os

from localneuron import overlay, settings
from localneuron.frontends.torch import clashes, kernels
from localneuron.frontends.torch.inference import placement
from localneuron.frontends.torch.lazy import device, roles
from localneuron.frontends.torch.tracing import failures, operators, saved
from localneuron.frontends.torch.xla import (
    addresses,
    autocast,
    fused_optimizers,
    loading,
    moves,
    recomputation,
)


def install() -> None:
    clashes.check_environment()
    os.environ.setdefault(settings.HUB_KERNELS.name, "0")
    device.install()
    roles.install()
    addresses.install()
    autocast.install()
    fused_optimizers.install()
    loading.install()
    moves.install()
    recomputation.install()
    operators.install()
    failures.install()
    kernels.install()
    saved.install()
    placement.install()
    overlay.start()
