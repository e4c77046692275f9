"""The files by which programs recognise a Neuron instance: `/dev/neuron*`, sysfs and the product name.

`_localneuron_machine` sends a Python program's file calls on these paths here.
"""

import os
import posix
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from localneuron import differences
from localneuron.device.instance import Instance
from localneuron.observe.activity import sysfs
from localneuron.overlay.calls import Listing

differences.Harmless(
    "Under `localneuron run` and `check`, Python programs see `/dev/neuron*`, `/proc/devices`, the DMI "
    "product name and sysfs. Other programs do not, and a device node takes no `ioctl`."
)

_MAJOR = 4000  # Linux gives drivers numbers below 512, so no real device has this one.
_NODE = re.compile(r"/dev/neuron(0|[1-9]\d*)")
_SYSFS = re.compile(r"/sys/(?:class|devices/virtual)/neuron_device(/.*)?")
_PRODUCT_NAME = re.compile(r"/sys/(?:class|devices/virtual)/dmi/id/product_name")


class _Node:
    """The `os.DirEntry` of a device node."""

    def __init__(self, device: int) -> None:
        self.name, self.path, self._device = f"neuron{device}", f"/dev/neuron{device}", device

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        reduced: Any = posix.stat(os.devnull).__reduce__()
        fields, named = reduced[1]
        return os.stat_result(fields, named | {"st_rdev": os.makedev(_MAJOR, self._device)})

    def inode(self) -> int:
        return self.stat().st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return False

    is_file = is_symlink = is_junction = is_dir


def call(real: Callable[..., Any], path: str, /, *args: Any, **options: Any) -> Any:
    """Call a file function such as `open` or `os.stat` as it would go on the instance."""
    instance, function = Instance.from_settings(), real.__name__
    if path.rstrip("/") == "/dev" and function in ("listdir", "scandir"):
        nodes = list(map(_Node, instance.visible_devices))
        if function == "listdir":
            return [*real(path), *(node.name for node in nodes)]
        return Listing([*real(path), *nodes])
    if (node := _NODE.fullmatch(path)) and int(node[1]) in instance.visible_devices:
        if function in ("stat", "lstat"):
            return _Node(int(node[1])).stat()
        path = os.devnull
    elif inside := _SYSFS.fullmatch(path):
        tree = sysfs.tree_of(instance.state_folder)
        # Once the tree exists, the processes that own cores keep it up to date.
        if not (inside[1] or "").strip("/") or not tree.exists():
            sysfs.refresh(instance)
        path = f"{tree}{inside[1] or ''}"
    elif _PRODUCT_NAME.fullmatch(path):
        path = sysfs.publish(instance, "product_name", instance.type.name)
    elif path == "/proc/devices":
        path = sysfs.publish(instance, "devices", _drivers())
    return real(path, *args, **options)


def _drivers() -> str:
    listed = "Character devices:\n\nBlock devices:"
    with suppress(OSError), open(posix.open("/proc/devices", os.O_RDONLY)) as file:
        listed = file.read().rstrip()
    return listed.replace("\n\nBlock devices:", f"\n{_MAJOR} neuron\n\nBlock devices:")
