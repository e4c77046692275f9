"""The simulated instance as one process sees it. Nothing here creates or opens a file."""

import hashlib
import os
from dataclasses import dataclass, field
from functools import cached_property

from localneuron import differences, settings
from localneuron.errors import SettingError
from localneuron.targets import releases
from localneuron.targets.chips import INF1, Chip
from localneuron.targets.instances import INSTANCE_TYPES, InstanceType

differences.Matched(
    "The hosts of `trn2.3xlarge` and of every Trn3 size, most PCI addresses, and NUMA nodes outside Trn2.",
    "inferred",
)


def home_folder() -> str:
    # Not under TMPDIR, which differs between a user's shells and services, nor under a home folder,
    # which machines may share.
    return os.path.abspath(os.path.expanduser(settings.HOME.get() or f"/tmp/localneuron-{os.geteuid()}"))


@dataclass(frozen=True)
class Instance:
    """An instance type, with this process's view of it: logical core size, visible devices and node."""

    type: InstanceType
    chosen_lnc_size: int | None = None
    device_ranges: tuple[range, ...] | None = None  # Those of a container, if it was given only some.
    node: int = 0
    home: str = field(default_factory=home_folder)

    # What `from_settings` reads.
    SETTINGS = (
        settings.INSTANCE,
        settings.RELEASE,
        settings.IMPLIED_RELEASE,
        settings.LOGICAL_NC_CONFIG,
        settings.RT_VIRTUAL_CORE_SIZE,
        settings.VISIBLE_DEVICES,
        settings.GROUP_RANK,
        settings.DMLC_WORKER_ID,
        settings.HOME,
    )

    @classmethod
    def from_settings(cls) -> "Instance":
        name, rank = releases.instance_name(), settings.GROUP_RANK.get()
        if name not in INSTANCE_TYPES:
            raise SettingError(
                f"Invalid value for {settings.INSTANCE.name}: {name!r}",
                cause="no instance type has this name",
                fix=f"Set {settings.INSTANCE.name} to one of {', '.join(INSTANCE_TYPES)}, or unset it.",
            )
        type, size = INSTANCE_TYPES[name], None
        releases.require_target(releases.selected(), type.target or INF1, name)
        if len(type.chip.lnc_sizes) > 1:
            size = settings.LOGICAL_NC_CONFIG.get() or settings.RT_VIRTUAL_CORE_SIZE.get()
        node = rank if rank is not None else settings.DMLC_WORKER_ID.get() or 0
        return cls(type, size, settings.VISIBLE_DEVICES.get(), node)

    def is_same(self, other: "Instance") -> bool:
        """Compare by meaning, so that a linked home folder or a spelled-out default makes no difference."""
        first, second = ((x.id, x.lnc_size, x.device_ranges) for x in (self, other))
        return first == second

    @property
    def chip(self) -> Chip:
        return self.type.chip

    @property
    def lnc_size(self) -> int:
        """The number of physical cores in each logical NeuronCore."""
        return self.chosen_lnc_size or self.chip.lnc_sizes[0]

    @property
    def cores_per_device(self) -> int:
        return self.chip.physical_cores // self.lnc_size

    @cached_property
    def visible_devices(self) -> tuple[int, ...]:
        if self.device_ranges is None:
            return tuple(range(self.type.devices))
        highest, name = max(devices.stop for devices in self.device_ranges) - 1, settings.VISIBLE_DEVICES.name
        if highest >= self.type.devices:
            raise SettingError(
                f"Invalid value for {name}: {os.environ.get(name)!r}",
                cause=f"{self.type.name} has no device {highest}",
                fix=f"Set {name} to ALL or to devices from 0 to {self.type.devices - 1}, or unset it.",
            )
        return tuple(sorted({device for devices in self.device_ranges for device in devices}))

    @property
    def visible_cores(self) -> list[int]:
        """The ids of the visible devices' cores, whoever owns them."""
        count = self.cores_per_device
        return [device * count + nc for device in self.visible_devices for nc in range(count)]

    def physical_cores(self, core_id: int) -> range:
        return range(core_id * self.lnc_size, (core_id + 1) * self.lnc_size)

    @property
    def state_folder(self) -> str:
        """The instance's shared state. Processes with the same folder compete for the same cores."""
        return os.path.join(self.home, f"{self.type.name}-node{self.node}")

    @property
    def id(self) -> str:
        """An instance id in EC2's form, which all processes of the instance agree on."""
        return "i-0" + hashlib.sha256(os.fsencode(os.path.realpath(self.state_folder))).hexdigest()[:16]
