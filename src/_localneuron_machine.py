"""Make this machine look like the simulated instance to the Python programs that probe it.

Clients such as optimum-neuron read the driver's files, and look for `torch_neuron`, before they import
anything of ours. So a `.pth` file imports this, in processes that have an instance, and it must stay light.
That happens before pytest starts, which would warn of it without this word: PYTEST_DONT_REWRITE
"""

import builtins
import importlib.util
import io
import os
import sys
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PROBED = (
    "/dev/neuron",
    "/proc/devices",
    "/sys/class/dmi/id/product_name",
    "/sys/class/neuron_device",
    "/sys/devices/virtual/dmi/id/product_name",
    "/sys/devices/virtual/neuron_device",
)
_INF1_PACKAGE = "torch_neuron"


class _Redirected:
    """A file function that gives the driver's paths to `observe.activity.driver_files`.

    It is an object because, like the built-in function, it must not become a method when a class holds it.
    """

    def __init__(self, real: "Callable[..., Any]") -> None:
        self.__wrapped__, self.__doc__ = real, real.__doc__
        self.__name__ = self.__qualname__ = real.__name__
        self.__module__ = "builtins" if real.__name__ == "open" else "os"

    def __call__(self, /, *args: "Any", **options: "Any") -> "Any":
        if args and isinstance(args[0], (str, os.PathLike)):
            path = os.fspath(args[0])
            if isinstance(path, str) and (path.startswith(_PROBED) or path in ("/dev", "/dev/")):
                files = import_module("localneuron.observe.activity.driver_files")
                return files.call(self.__wrapped__, path, *args[1:], **options)
        return self.__wrapped__(*args, **options)

    def __reduce__(self) -> str:
        return self.__name__


def show_driver_files() -> None:
    builtins.open = io.open = _Redirected(builtins.open)
    for name in ("access", "listdir", "lstat", "scandir", "stat"):
        real = getattr(os, name)
        setattr(os, name, redirected := _Redirected(real))
        for able in (
            os.supports_dir_fd,
            os.supports_effective_ids,
            os.supports_fd,
            os.supports_follow_symlinks,
        ):
            if real in able:
                able.add(redirected)


def _lacks_inf1_package() -> bool:
    row = import_module("localneuron.targets.instances").INSTANCE_TYPES.get(_instance_name())
    return bool(row) and not row.chip.uses_neuron_cc


def _instance_name() -> str:
    return os.environ.get("LOCALNEURON_INSTANCE", "").strip()


class _Inf1Guard:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == _INF1_PACKAGE and _lacks_inf1_package():
            raise ModuleNotFoundError(
                f"No module named '{name}'\n[localneuron] It is Inf1's package, and the instance is a "
                f"{_instance_name()}. Import torch_neuronx, or set LOCALNEURON_INSTANCE to an Inf1 type.",
                name=name,
            )


def hide_inf1_package(from_imports_too: bool) -> None:
    """Clients take a machine on which they can find `torch_neuron` for an Inf1."""
    find_spec = importlib.util.find_spec

    def find_spec_on_instance(name: str, package: str | None = None) -> "Any":
        return None if name == _INF1_PACKAGE and _lacks_inf1_package() else find_spec(name, package)

    importlib.util.find_spec = find_spec_on_instance
    if from_imports_too:
        sys.meta_path.insert(0, _Inf1Guard())
