"""Decides which of the SDK's packages a program finds, before it has imported anything of ours.

It lets `torch.neuron` or `tensorflow.neuron` be a first Neuron import, with no file in their framework, and
hides the packages that a named release or instance lacks.
A .pth file imports this when Python starts, so it imports next to nothing itself.
That happens before pytest starts, which would warn of it without this word: PYTEST_DONT_REWRITE
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

_FOLDER = os.path.dirname(__file__)
_REAL_NAMES = {"tensorflow.neuron": "tensorflow_neuron", "torch.neuron": "torch_neuron.in_torch"}


class _Aliases:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _REAL_NAMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty one, which `exec_module` replaces."""

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name == "torch.neuron" and import_module("localneuron.targets.stacks").uses_native_torch():
            import_module("torch_neuronx")
            sys.modules[name] = import_module("torch").neuron
        else:
            sys.modules[name] = import_module(_REAL_NAMES[name])


def may_be_hidden(name: str) -> bool:
    """Tell the SDK's packages from their neighbours in site-packages, which must import nothing of ours."""
    return name in ("nki", "nrtpy", "torch_xla") or ("neuron" in name and "localneuron" not in name)


def _hiding(find_spec: "Callable[..., ModuleSpec | None]") -> "Callable[..., ModuleSpec | None]":
    def find_shown_spec(name: str, target: object = None) -> ModuleSpec | None:
        spec = find_spec(name, target)
        if spec and may_be_hidden(name) and (_is_set("RELEASE") or _is_set("INSTANCE")):
            return None if import_module("localneuron.packages").is_hidden(name) else spec
        return spec

    return find_shown_spec


class _Metadata:
    """Gives `importlib.metadata` the named release's versions, in place of those of the .egg-info folders."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """It finds no module."""

    def find_distributions(self, context: object = None) -> "Iterable[object]":
        if context is None or not _is_set("RELEASE"):
            return ()
        return import_module("localneuron.packages").distributions(context, _FOLDER)


def _is_set(variable: str) -> bool:
    return bool(os.environ.get(f"LOCALNEURON_{variable}"))


sys.meta_path.insert(0, _Metadata())
sys.meta_path.append(_Aliases())
# Every way to look for a module, from `import` to `importlib.util.find_spec`, ends at its folder's finder.
if _finder := sys.path_importer_cache.get(_FOLDER):
    vars(_finder)["find_spec"] = _hiding(_finder.find_spec)

# Every Python process of a dry run or a trial run must leave the user's files alone, Neuron or not.
if os.environ.get("LOCALNEURON_OVERLAY"):
    import_module("localneuron.overlay").join()

if os.environ.get("LOCALNEURON_LAUNCHED"):
    import_module("_localneuron_machine").show_driver_files()
