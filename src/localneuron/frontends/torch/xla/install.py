"""The setup that importing `torch_xla` adds to that of `torch_neuronx`."""

import os

import torch

from localneuron import settings
from localneuron.frontends.torch import patches
from localneuron.frontends.torch.distributed import membership
from localneuron.frontends.torch.xla import devices, optimizers, saving, steps, unsupported, updates
from localneuron.frontends.torch.xla.distributed import process_group


def install() -> None:
    os.environ.setdefault(settings.PJRT_DEVICE.name, devices.DEVICE_TYPE)
    if settings.EAGER_MODE.get():
        steps.eager_mode(True)
    optimizers.install_clipping()
    updates.install()
    patches.wrap(unsupported.refusing_device_graphs, "torch._TorchCompileInductorWrapper.__call__")
    membership.install()
    process_group.install()
    torch.serialization.add_safe_globals([saving.TensorReference])
