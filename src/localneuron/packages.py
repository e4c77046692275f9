"""Which of the SDK's packages a process finds, and their versions, under a named release or instance.

`localneuron_submodules` asks this on behalf of Python's import system and `importlib.metadata`.
"""

import builtins
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from localneuron import differences, errors, settings
from localneuron.targets import releases, stacks
from localneuron.targets.instances import INSTANCE_TYPES, InstanceType

differences.Matched(
    "A named release and instance decide which packages can be found, as AWS's separate virtual environments "
    "do. With neither named, all are found.",
    "manual",
)

differences.NotBuilt(
    "A release's own versions of Python, PyTorch and JAX, and its choice of several PyTorch versions",
    "A process has one of each, so the installed ones run. `torch_xla` has the names of the release's "
    "newest.",
)
differences.NotBuilt(
    "PyTorch/XLA on Trn2 and Trn3 in release 2.33, where AWS keeps the packages of 2.31 in a second "
    "environment",
    "A release has one set of packages for each chip here, so `torch_xla` is not found. Name 2.32.",
)
differences.NotBuilt(
    "The package `torchao` of release 2.34",
    "It is not shipped, so the import raises `ModuleNotFoundError`.",
)
differences.NotBuilt(
    "A release's choice of vLLM: the V1 plugin from 2.27, the end of V0 in 2.28, and vLLM Neuron on native "
    "PyTorch",
    "vLLM is not simulated. The installed vLLM and plugin run, if the release has the packages that they "
    "import.",
)

_NATIVE_ENTRY_POINTS = (
    "[torch_dynamo_backends]\nneuron = torch_neuronx.neuron_dynamo_backend:neuron_backend\n"
)
_INF1_PACKAGE = "torch_neuron"  # Clients take a machine on which they find it for an Inf1.


class ModuleNotFoundError(errors.DeviceError, builtins.ModuleNotFoundError):
    """The release lacks a package. It has Python's name for that, which people search logs for."""

    finding = "ended"


def _named() -> tuple[releases.Release | None, InstanceType | None]:
    """The named release and the instance. A bad name hides nothing: it is refused where it is used."""
    release = releases.BY_NAME.get(settings.RELEASE.get() or "")
    return release, INSTANCE_TYPES.get(
        settings.INSTANCE.get() or (release.default_instance if release else "")
    )


def _is_importing() -> bool:
    """Whether the search for a module comes from an import, and not from a probe such as `find_spec`."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_name, frame.f_code.co_filename[:7]) != ("_find_spec", "<frozen"):
        frame = frame.f_back
    return bool(frame and frame.f_back and frame.f_back.f_code.co_name == "_find_and_load_unlocked")


def is_hidden(module: str) -> bool:
    """Whether a probe must not find this top-level module. An import of it raises, and says why."""
    release, instance = _named()
    if module not in stacks.PACKAGES or not instance:
        return False
    if release and (absence := stacks.absence_of(module, release, instance.target)):
        if _is_importing():
            cause = f"{absence.text}: {absence.cause}"
            error = ModuleNotFoundError(f"No module named '{module}'", cause=cause, fix=absence.fix)
            error.name = module
            raise error
        return True
    if module != _INF1_PACKAGE or not settings.INSTANCE.get() or instance.chip.uses_neuron_cc:
        return False
    if not _is_importing():
        return True
    # A program that compiles for Inf1 still runs where its user has named no instance.
    if settings.LAUNCHED.get() == "default":
        return False
    raise builtins.ModuleNotFoundError(
        f"No module named '{module}'\n[localneuron] It is Inf1's package, and the instance is a "
        f"{instance.name}. Import torch_neuronx, or set {settings.INSTANCE.name} to an Inf1 type.",
        name=module,
    )


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def distributions(context: Any, folder: str) -> Iterator[Any]:
    """Search as `importlib.metadata` does, but with the named release's packages for those in `folder`.

    This takes over the whole search, since no finder can hide what a later one finds.
    """
    release, instance = _named()
    if not release or not instance or folder not in map(str, context.path):
        return
    metadata = sys.modules[type(context).__module__]  # The standard library's, or its backport.

    class StandIn(metadata.PathDistribution):  # type: ignore[name-defined]
        def __init__(self, name: str, version: str, entry_points: str | None) -> None:
            super().__init__(Path(folder, f"{name.replace('-', '_')}.egg-info"))
            about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            self._files = {"PKG-INFO": about, "entry_points.txt": entry_points}

        def read_text(self, filename: str) -> str | None:
            return self._files.get(filename)

    ours = {Path(folder, f"{x.distribution.replace('-', '_')}.egg-info") for x in stacks.PACKAGES.values()}
    for found in metadata.MetadataPathFinder().find_distributions(context):
        if found._path not in ours:
            yield found
    for module, package in stacks.PACKAGES.items():
        is_wanted = not context.name or _normal(context.name) == package.distribution
        is_for_chip = instance.chip.uses_neuron_cc or not package.is_for_inf1
        if is_wanted and is_for_chip and not stacks.absence_of(module, release, instance.target):
            is_native = module == "torch_neuronx" and stacks.is_native(release, instance.target)
            version = stacks.version_of(module, release, instance.target)
            yield StandIn(package.distribution, version, _NATIVE_ENTRY_POINTS if is_native else None)
    vars(context)["path"] = []
