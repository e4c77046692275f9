"""Which instance this process runs on. Nothing here creates or opens a file."""

import hashlib
import os

from localneuron import differences, settings
from localneuron.errors import SettingError
from localneuron.targets.instances import INSTANCE_TYPES, InstanceType

differences.Matched(
    "The figures of `trn2.3xlarge`, and most PCI addresses outside the 16-device sizes.", "inferred"
)


def instance_type() -> InstanceType:
    name = settings.INSTANCE.get()
    if name not in INSTANCE_TYPES:
        raise SettingError(
            f"Invalid value for {settings.INSTANCE.name}: {name!r}",
            cause="no instance type has this name",
            fix=f"Set {settings.INSTANCE.name} to one of {', '.join(INSTANCE_TYPES)}, or unset it.",
        )
    return INSTANCE_TYPES[name]


def logical_nc_size() -> int:
    """Physical cores in each core that software sees."""
    sizes = instance_type().chip.lnc_sizes
    if len(sizes) == 1:
        return sizes[0]
    return settings.LOGICAL_NC_CONFIG.get() or settings.RT_VIRTUAL_CORE_SIZE.get() or sizes[0]


def cores_per_device() -> int:
    return instance_type().chip.physical_cores // logical_nc_size()


def visible_devices() -> tuple[int, ...]:
    """The devices that this process can see, as in a container that was given only some."""
    instance, ranges = instance_type(), settings.VISIBLE_DEVICES.get()
    if ranges is None:
        return tuple(range(instance.devices))
    highest = max(devices.stop for devices in ranges) - 1
    if highest >= instance.devices:
        name = settings.VISIBLE_DEVICES.name
        raise SettingError(
            f"Invalid value for {name}: {os.environ[name]!r}",
            cause=f"{instance.name} has no device {highest}",
            fix=f"Set {name} to ALL or to devices from 0 to {instance.devices - 1}, or unset it.",
        )
    return tuple(sorted({device for devices in ranges for device in devices}))


def node() -> int:
    rank = settings.GROUP_RANK.get()
    return rank if rank is not None else settings.DMLC_WORKER_ID.get() or 0


def home() -> str:
    # Not under TMPDIR, which differs between a user's shells and services, nor under a home folder,
    # which machines may share.
    return os.path.abspath(os.path.expanduser(settings.HOME.get() or f"/tmp/localneuron-{os.geteuid()}"))


def state_folder() -> str:
    """Processes for which this is the same folder contend for the same cores."""
    return os.path.join(home(), f"{instance_type().name}-node{node()}")


def instance_id() -> str:
    """An id in EC2's form, on which the processes of one instance agree."""
    return "i-0" + hashlib.sha256(os.fsencode(os.path.realpath(state_folder()))).hexdigest()[:16]
