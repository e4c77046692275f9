import torch_neuronx as _torch_neuronx  # noqa: F401
from localneuron.frontends import names as _names
from localneuron.frontends.torch.xla import deprecation as _deprecation
from localneuron.frontends.torch.xla.devices import device, device_count, devices, manual_seed, real_devices
from localneuron.frontends.torch.xla.distributed.launching import launch
from localneuron.frontends.torch.xla.install import install as _install
from localneuron.frontends.torch.xla.steps import compile, step, sync
from localneuron.frontends.torch.xla.unbuilt import save_as_stablehlo, save_torch_model_as_stablehlo
from localneuron.targets import releases as _releases
from torch_xla import _XLAC, core, debug, distributed, experimental, runtime, stablehlo, utils, version

_install()
__getattr__ = _deprecation.on_first_use(__name__, "amp")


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

__version__ = _releases.selected().torch_xla

_names.follow_release(globals())
