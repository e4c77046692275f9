"""PyTorch's operators in StableHLO, one module for each family. `registry` says how to add one."""

import importlib
import pkgutil

from localneuron.frontends.torch.lowerings.registry import DECOMPOSITIONS, LOWERINGS

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["DECOMPOSITIONS", "LOWERINGS"]
