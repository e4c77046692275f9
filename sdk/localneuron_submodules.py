"""Lets `import torch.neuron` be a script's first Neuron import, with no file in PyTorch's own folder.

A .pth file imports this when Python starts, so it imports next to nothing itself.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_REAL_NAMES = {"torch.neuron": "torch_neuron.in_torch"}


class _Aliases:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _REAL_NAMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty one, which `exec_module` replaces."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_REAL_NAMES[module.__name__])


sys.meta_path.append(_Aliases())
