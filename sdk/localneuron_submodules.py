"""Lets `torch.neuron` or `tensorflow.neuron` be a first Neuron import, with no file in their framework.

A .pth file imports this when Python starts, so it imports next to nothing itself.
That happens before pytest starts, which would warn of it without this word: PYTEST_DONT_REWRITE
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_REAL_NAMES = {"tensorflow.neuron": "tensorflow_neuron", "torch.neuron": "torch_neuron.in_torch"}


class _Aliases:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _REAL_NAMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty one, which `exec_module` replaces."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_REAL_NAMES[module.__name__])


sys.meta_path.append(_Aliases())

# Every Python process of a dry run or a trial run must leave the user's files alone, Neuron or not.
if os.environ.get("LOCALNEURON_OVERLAY"):
    import_module("localneuron.overlay").join()

if os.environ.get("LOCALNEURON_INSTANCE"):
    _machine, _launched = import_module("_localneuron_machine"), os.environ.get("LOCALNEURON_LAUNCHED")
    # A program that compiles for Inf1 still runs where its user has named no instance.
    _machine.hide_inf1_package(from_imports_too=_launched != "default")
    if _launched:
        _machine.show_driver_files()
