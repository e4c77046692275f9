"""Make this machine look like the simulated instance to the Python programs that probe it.

Clients such as optimum-neuron read the driver's files before they import anything of ours.
So a `.pth` file imports this, in processes that a launcher started, and it must stay light.
That happens before pytest starts, which would warn of it without this word: PYTEST_DONT_REWRITE
"""

import builtins
import io
import os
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
