"""The `xla` device of a training process: its identity, its memory and its random seed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypedDict

import torch

from localneuron import differences, settings
from localneuron.device import ledger
from localneuron.errors import warn
from localneuron.frontends import jit
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import live, seeds
from localneuron.frontends.torch.lazy.tensor import is_lazy
from localneuron.frontends.torch.xla import world
from localneuron.frontends.torch.xla.refusals import DeviceTypeError
from localneuron.simulations import current_simulation

DEVICE_TYPE = "NEURON"

Device = torch.device | str | int | None

_OTHER_DEVICES = differences.NotBuilt(
    "`xr.set_device_type` with another type than `NEURON`",
    "The `xla` device is always a NeuronCore. To stay on the CPU, set `NEURON_NUM_DEVICES=0`.",
)
_NO_INDEX = differences.Refusal(
    '`xm.xla_device_hw`, `xm.xla_real_devices` and `amp.autocast` refuse `"xla"` without an index.',
    "real library",
    fix="Pass torch_xla.device().",
)
_NO_DISCOVERY = differences.Refusal(
    "`xr.get_master_ip` fails, since it serves only TPUs.", "real library", fix="Read MASTER_ADDR."
)
_OWN_CACHE = differences.IgnoredOption(
    "`xr.initialize_cache`", "Graphs are kept in Neuron's compile cache alone."
)
differences.Harmless(
    "`devkind` of `xm.xla_device`, and `xm.set_replication`, have no effect: a process has one device.",
    "real library",
)


class MemoryInfo(TypedDict):
    bytes_used: int
    bytes_limit: int
    peak_bytes_used: int


def check(device: Device) -> None:
    """Raise unless `device` is `xla:0` or unspecified."""
    if device is None or device == "":
        return
    named = torch.device("xla", device) if isinstance(device, int) else torch.device(device)
    if named.type != "xla" and device_count():
        raise ValueError(f"Not an XLA device: {named}")
    if named.index:
        raise IndexError(f"Device index {named.index} out of range: each process has one device, xla:0")


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    """Return `xla:0`. Outside a trace this starts the runtime, which takes a NeuronCore."""
    check(n)
    if live.state.is_tracking and not device_count():
        # This is the manual's way to run Trainer on the CPU, and Trainer still asks for the XLA device.
        warn(
            "There is no XLA device, so xla_device() gives the CPU",
            cause=f"{settings.NUM_DEVICES.name} is 0",
            fix="Unset it to run on the device.",
        )
        return torch.device("cpu")
    if live.state.is_tracking:
        current_simulation().worker_core()
    return private.DEVICE


def device(index: int | None = None) -> torch.device:
    return xla_device(index)


def device_count() -> int:
    return 0 if settings.NUM_DEVICES.get() == 0 else 1


def devices() -> list[torch.device]:
    return [private.DEVICE] * device_count()


def get_xla_supported_devices(devkind: str | None = None, max_devices: int | None = None) -> list[str]:
    return [str(each) for each in devices() if devkind in (None, DEVICE_TYPE)][: max_devices or None]


def xla_real_devices(devices: Sequence[Device] | None = None) -> list[str]:
    given = devices or get_xla_supported_devices()
    return [f"{xla_device_hw(each)}:{world.global_ordinal()}" for each in given]


def real_devices() -> list[str]:
    return xla_real_devices()


def device_type() -> str:
    return DEVICE_TYPE


def set_device_type(pjrt_device: str) -> None:
    if pjrt_device != DEVICE_TYPE:
        raise _OTHER_DEVICES.error(
            f"The device type {pjrt_device} is not built",
            cause=f"the xla device is always a {DEVICE_TYPE} core",
            fix=f"To stay on the CPU, set {settings.NUM_DEVICES.name}=0.",
        )


def initialize_cache(path: str, readonly: bool = False) -> None:
    _OWN_CACHE.note("xr.initialize_cache")


def get_num_cached_compilation_graph() -> int:
    return current_simulation().cache(jit.GraphCache).graph_count()


def get_master_ip() -> NoReturn:
    text = f"IP discovery not supported for device: {DEVICE_TYPE}"
    raise _NO_DISCOVERY.error(text, cause="torch-xla can find the master only on a TPU")


def runtime_device_attributes(device: Device) -> dict[str, object]:
    check(device)
    return {}


def global_runtime_device_attributes() -> list[dict[str, object]]:
    return [{"name": name} for name in xla_replication_devices(devices())]


def xla_replication_devices(local_devices: Sequence[Device] | None = None) -> list[str]:
    """Return the device names of all ranks."""
    xla_real_devices(local_devices)
    return [f"{DEVICE_TYPE}:{rank}" for rank in range(world.world_size())]


def xla_device_hw(device: Device) -> str:
    if not str(device).startswith("xla:") and device_count():
        _NO_INDEX.refuse(f"Invalid device format: {device}", cause="torch-xla wants the form xla:0 here")
    check(device)
    return DEVICE_TYPE


def xla_device_kind(device: Device = None) -> str:
    """Return `NC_v2`, `NC_v3`, or `NC_v3d` for a logical core made of two physical ones."""
    check(device)
    suffix = "d" if current_simulation().instance.lnc_size == 2 else ""
    return f"NC_v{current_simulation().instance.chip.core_version}{suffix}"


def set_replication(device: Device, devices: Sequence[Device] | None) -> None:
    """Only check the arguments: collectives always span all ranks."""
    for each in (device, *(devices or ())):
        check(each)


def is_xla_tensor(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and is_lazy(tensor)


def is_initialized() -> bool:
    return bool(current_simulation().cores.held)


def is_bf16_supported() -> bool:
    return True


def is_spmd() -> bool:
    return False


def get_memory_info(device: Device = None) -> MemoryInfo:
    """Return the core's predicted memory use. The limit excludes what other cores hold in the same bank."""
    check(device)
    core = current_simulation().worker_core()
    used = sum(ledger.usage(core).values())
    return {
        "bytes_used": used,
        "bytes_limit": used + ledger.free_bytes(core),
        "peak_bytes_used": ledger.peak_bytes(core),
    }


def num_available_chips() -> int:
    """Return the number of TPU chips, of which a Neuron instance has none."""
    return 0


_NEGATIVE_SEED = differences.Refusal(
    "`torch_xla.manual_seed` refuses a negative seed.",
    "real library",
    fix="Use a seed from 0 up.",
    raises=DeviceTypeError,
)
differences.Matched("`torch.manual_seed` does not seed the device's generator.", "real library")
differences.Harmless(
    "A seed gives other random numbers than on the device, from the same distributions.", "real library"
)


def get_rng_state(device: Device = None) -> int:
    """Return the device's RNG state as a signed integer, because libraries broadcast it in a tensor."""
    check(device)
    return (seeds.get_rng_state() + 2**63) % 2**64 - 2**63


def set_rng_state(seed: int, device: Device = None) -> None:
    check(device)
    seeds.set_rng_state(seed)


def manual_seed(seed: int, device: Device = None) -> None:
    if seed < 0:
        _NEGATIVE_SEED.refuse(
            "_xla_set_rng_seed(): incompatible function arguments", cause=f"the seed is {seed}"
        )
    set_rng_state(seed, device)


@contextmanager
def fork_rng(device: Device = None, enabled: bool = True) -> Iterator[None]:
    state = get_rng_state(device)
    try:
        yield
    finally:
        if enabled:
            set_rng_state(state)
