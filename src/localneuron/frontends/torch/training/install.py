"""What importing `torch_xla` does, beyond what `torch_neuronx` does."""

import os

import torch

from localneuron import settings
from localneuron.frontends.torch.training import devices, process_group, saving


def install() -> None:
    os.environ.setdefault(settings.PJRT_DEVICE.name, devices.DEVICE_TYPE)
    process_group.install()
    torch.serialization.add_safe_globals([saving.TensorReference])
