"""Starting and closing the runtime."""

from enum import IntEnum
from typing import NamedTuple

from localneuron import differences, version
from localneuron.device.cores import Core
from localneuron.device.model import Model
from localneuron.device.simulation import Simulation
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


class Session:
    """What the C API remembers between calls. It ends with its simulation."""

    def __init__(self, simulation: Simulation) -> None:
        self.was_closed = False
        self.cores_with_nan: set[int] = set()  # The ids of the cores that have had a numerical error.
        self.profiled: dict[str, tuple[Model, float]] = {}  # By file: a model, and its executions so far.


def current_session() -> Session:
    return current_simulation().cache(Session)


def nrt_init(framework: int = FrameworkType.NO_FW, fw_version: str = "", fal_version: str = "") -> None:
    """Take this process's cores. The arguments only label a process for the tools, and have no effect."""
    current_simulation().acquire_cores()
    current_session().was_closed = False


def nrt_close() -> None:
    """Give the cores back, with every model and tensor on them."""
    owned_cores()
    current_simulation().cores.release()
    current_session().was_closed = True


def owned_cores() -> tuple[Core, ...]:
    if owned := current_simulation().cores.held:
        return owned
    was_closed = current_session().was_closed
    status = Status.CLOSED if was_closed else Status.UNINITIALIZED
    cause = "nrt_close has been called" if was_closed else "nrt_init has not been called in this process"
    raise NrtError(status, f"NRT_{status.name}", cause=cause, fix="Call nrt_init first.")


def nrt_get_version() -> Version:
    major, minor, patch, maintenance = map(int, releases.selected().runtime.split("."))
    return Version(major, minor, patch, maintenance, f"localneuron {version.LOCALNEURON}", "")


def nrt_get_total_nc_count() -> int:
    return len(current_simulation().instance.visible_cores)


def nrt_get_visible_nc_count() -> int:
    return current_simulation().cores.visible_count
