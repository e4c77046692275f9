"""The device's random numbers. Their state is one integer, which `torch.manual_seed` leaves alone."""

from collections.abc import Iterator
from contextlib import contextmanager

from localneuron import differences
from localneuron.frontends.torch.lazy import seeds
from localneuron.frontends.torch.xla import devices
from localneuron.frontends.torch.xla.devices import Device
from localneuron.frontends.torch.xla.refusals import DeviceTypeError

_NEGATIVE = differences.Refusal(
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
    """Signed, so that it fits a tensor: libraries broadcast it as one."""
    devices.check(device)
    return (seeds.get_rng_state() + 2**63) % 2**64 - 2**63


def set_rng_state(seed: int, device: Device = None) -> None:
    devices.check(device)
    seeds.set_rng_state(seed)


def manual_seed(seed: int, device: Device = None) -> None:
    if seed < 0:
        _NEGATIVE.refuse("_xla_set_rng_seed(): incompatible function arguments", cause=f"the seed is {seed}")
    set_rng_state(seed, device)


@contextmanager
def fork_rng(device: Device = None, enabled: bool = True) -> Iterator[None]:
    state = get_rng_state(device)
    try:
        yield
    finally:
        if enabled:
            set_rng_state(state)
