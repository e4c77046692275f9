import sys

import torch

from localneuron.frontends.torch.inf1 import placement as _placement
from localneuron.frontends.torch.inf1.float16 import Optimization
from localneuron.frontends.torch.inf1.packed import install as _install_operators
from localneuron.frontends.torch.inf1.placement import DataParallel, is_available
from localneuron.frontends.torch.inf1.support import analyze_model, get_supported_operations
from localneuron.frontends.torch.inf1.trace import trace
from localneuron.frontends.torch.install import install as _install
from localneuron.targets import releases as _releases
from torch_neuron import experimental, in_torch

_install()
_install_operators()
_placement.keep_libraries_on_cpu()
sys.modules["torch.neuron"] = vars(torch)["neuron"] = in_torch
sys.modules["torch.neuron.experimental"] = experimental

__all__ = [
    "DataParallel",
    "Optimization",
    "__version__",
    "analyze_model",
    "experimental",
    "get_supported_operations",
    "is_available",
    "trace",
]

__version__ = _releases.selected().torch_neuron
