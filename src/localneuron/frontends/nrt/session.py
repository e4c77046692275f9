"""Starting and closing the runtime."""

from enum import IntEnum
from typing import NamedTuple

from localneuron import differences, version
from localneuron.device.cores import Core
from localneuron.simulations import current_simulation
from localneuron.status import NrtError, Status
from localneuron.targets import releases

differences.Harmless(
    "The arguments of `nrt_init` have no effect: monitors name a process by its command line and its tag.",
    "manual",
)


class FrameworkType(IntEnum):
    INVALID = 0
    NO_FW = 1
    TENSORFLOW = 2
    PYTORCH = 3
    MXNET = 4


class Version(NamedTuple):
    rt_major: int
    rt_minor: int
    rt_patch: int
    rt_maintenance: int
    rt_detail: str
    git_hash: str


_was_closed = False


def nrt_init(framework: int = FrameworkType.NO_FW, fw_version: str = "", fal_version: str = "") -> None:
    """Take this process's cores. The arguments only label a process for the tools, and have no effect."""
    global _was_closed
    current_simulation().acquire_cores()
    _was_closed = False


def nrt_close() -> None:
    """Give the cores back, with every model and tensor on them."""
    global _was_closed
    owned_cores()
    current_simulation().cores.release()
    _was_closed = True


def owned_cores() -> tuple[Core, ...]:
    if owned := current_simulation().cores.held:
        return owned
    status = Status.CLOSED if _was_closed else Status.UNINITIALIZED
    cause = "nrt_close has been called" if _was_closed else "nrt_init has not been called in this process"
    raise NrtError(status, f"NRT_{status.name}", cause=cause, fix="Call nrt_init first.")


def nrt_get_version() -> Version:
    major, minor, patch, maintenance = map(int, releases.selected().runtime.split("."))
    return Version(major, minor, patch, maintenance, f"localneuron {version.LOCALNEURON}", "")


def nrt_get_total_nc_count() -> int:
    return len(current_simulation().instance.visible_cores)


def nrt_get_visible_nc_count() -> int:
    return current_simulation().cores.visible_count
