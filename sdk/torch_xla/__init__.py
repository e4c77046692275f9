import torch_neuronx as _torch_neuronx  # noqa: F401
from localneuron.frontends.torch.training import legacy as _legacy
from localneuron.frontends.torch.training.devices import device, device_count, devices, real_devices
from localneuron.frontends.torch.training.distributed.launching import launch
from localneuron.frontends.torch.training.install import install as _install
from localneuron.frontends.torch.training.rng import manual_seed
from localneuron.frontends.torch.training.steps import compile, step, sync
from localneuron.frontends.torch.unbuilt import save_as_stablehlo, save_torch_model_as_stablehlo
from localneuron.versions import TORCH_XLA as __version__
from torch_xla import _XLAC, core, debug, distributed, experimental, runtime, stablehlo, utils, version

_install()
__getattr__ = _legacy.on_first_use(__name__, "amp")


__all__ = [
    "_XLAC",
    "__version__",
    "compile",
    "core",
    "debug",
    "device",
    "device_count",
    "devices",
    "distributed",
    "experimental",
    "launch",
    "manual_seed",
    "real_devices",
    "runtime",
    "save_as_stablehlo",
    "save_torch_model_as_stablehlo",
    "stablehlo",
    "step",
    "sync",
    "utils",
    "version",
]
