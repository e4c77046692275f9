"""Starting and closing the runtime."""

from enum import IntEnum
from typing import NamedTuple

from localneuron import differences, version
from localneuron.device import ledger, memory_report
from localneuron.device.cores import Core
from localneuron.device.model import Model
from localneuron.device.simulation import Simulation
from localneuron.errors import DeviceError
from localneuron.frontends.nrt.ranks import Ranks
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


class MemoryStats(NamedTuple):
    bytes_used: int
    bytes_limit: int


class Session:
    """What the C API remembers between calls. It ends with its simulation."""

    def __init__(self, simulation: Simulation) -> None:
        self.was_closed = False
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
    current_simulation().cache(Ranks).leave()
    current_simulation().cores.release()
    current_session().was_closed = True


def owned_cores() -> tuple[Core, ...]:
    if owned := current_simulation().cores.held:
        return owned
    was_closed = current_session().was_closed
    status = Status.CLOSED if was_closed else Status.UNINITIALIZED
    cause = "nrt_close has been called" if was_closed else "nrt_init has not been called in this process"
    raise NrtError(status, f"NRT_{status.name}", cause=cause, fix="Call nrt_init first.")


def owned_core(index: int) -> Core:
    if not 0 <= index < len(owned := owned_cores()):
        cause = f"this process has no NeuronCore {index}: it has {len(owned)}, numbered from 0"
        raise NrtError(Status.INVALID, "NRT_INVALID", cause=cause)
    return owned[index]


def _require(is_there: bool, function: str) -> None:
    if not is_there:
        raise DeviceError(
            f"undefined symbol: {function}",
            cause=f"the runtime of Neuron {releases.selected().name} does not have it yet",
            fix="Name a later release with --release.",
        )


def nrt_get_vnc_memory_stats(vnc: int) -> MemoryStats:
    """The predicted bytes in use on one of this process's cores, and the size of its memory."""
    _require(releases.selected().has_memory_stats, "nrt_get_vnc_memory_stats")
    core = owned_core(vnc)
    return MemoryStats(sum(ledger.usage(core).values()), core.instance.chip.bank_bytes)


def nrt_debug_log_oom_report(lnc_idx: int) -> None:
    """Log the table of one core's memory use, as a failed allocation does."""
    _require(releases.selected().has_oom_log_switch, "nrt_debug_log_oom_report")
    core = owned_core(lnc_idx)
    row = memory_report.Row(f"NC {core.nc}", ledger.usage(core))
    memory_report.log_usage(f"ND {core.device}:NC {core.nc}", [row])


def nrt_get_version() -> Version:
    major, minor, patch, maintenance = map(int, releases.selected().runtime.split("."))
    return Version(major, minor, patch, maintenance, f"localneuron {version.LOCALNEURON}", "")


def nrt_get_total_nc_count() -> int:
    return len(current_simulation().instance.visible_cores)


def nrt_get_visible_nc_count() -> int:
    return current_simulation().cores.visible_count
