"""PyTorch's operators as StableHLO nodes, with one module for each family.

To add an operator, write one function in the module that fits. A new module is imported automatically.
Tracing, training, `analyze`, and the in-place and `out=` variants all find the function by its decorator:

| Decorator | The function takes | Example |
|---|---|---|
| `@pointwise(aten.x)` | Nodes that are already promoted to the result's type | `elementary.hypot` |
| `@lowers(aten.x)` | The result's type, and ATen's arguments with nodes for tensors | `data_movement.flip` |
| `@decomposes(aten.x)` | ATen's arguments, and is written in PyTorch | `searching.isin` |

`registry.py` gives the full rules. An operator that PyTorch itself decomposes needs no function.
"""

import importlib
import pkgutil

from localneuron.frontends.torch.lowerings.registry import DECOMPOSITIONS, LOWERINGS

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["DECOMPOSITIONS", "LOWERINGS"]
