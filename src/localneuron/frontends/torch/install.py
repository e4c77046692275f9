"""Install the device and the patches, as importing `torch_neuronx` does."""

import os

from localneuron import overlay, settings
from localneuron.frontends.torch import kernels, startup
from localneuron.frontends.torch.dispatch import device
from localneuron.frontends.torch.inference import placement
from localneuron.frontends.torch.lazy import roles
from localneuron.frontends.torch.tracing import operators, saved
from localneuron.frontends.torch.xla import autocast, moves, optimizers, recomputation, storages
from localneuron.frontends.torch.xla.distributed import collectives
from localneuron.frontends.torch.xla.rules import stack


def install() -> None:
    startup.check_environment()
    os.environ.setdefault(settings.HUB_KERNELS.name, "0")
    device.install()
    stack.install()
    roles.install()
    storages.install()
    autocast.install()
    optimizers.install()
    moves.install()
    recomputation.install()
    operators.install()
    kernels.install(collectives.exchanged)
    saved.install()
    placement.install()
    overlay.start()
