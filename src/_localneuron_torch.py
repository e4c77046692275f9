"""PyTorch's `torch.backends` entry point, which every `import torch` calls, so it must stay light."""

import os
import warnings
from importlib import import_module


def autoload() -> None:
    """Register the `neuron` device, if the named release and instance have it."""
    if os.environ.get("LOCALNEURON_JOURNAL"):  # So that `check` can explain a device that is missing.
        import_module("localneuron")
    if not os.environ.get("LOCALNEURON_RELEASE"):
        return
    from localneuron.errors import LocalNeuronError
    from localneuron.targets import stacks

    try:
        if stacks.uses_native_torch():
            import_module("localneuron.frontends.torch.native.install").install()
    except LocalNeuronError as error:  # PyTorch works without the device.
        warnings.warn(f"There is no neuron device. {error}", stacklevel=1)
