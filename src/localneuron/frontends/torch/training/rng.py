"""The device's random numbers. Their state is one integer, which `torch.manual_seed` leaves alone."""

from collections.abc import Iterator
from contextlib import contextmanager

from localneuron.frontends.torch.lazy import seeds
from localneuron.frontends.torch.training import devices
from localneuron.frontends.torch.training.devices import Device


def get_rng_state(device: Device = None) -> int:
    """Signed, so that it fits a tensor: libraries broadcast it as one."""
    devices.check(device)
    return (seeds.get_rng_state() + 2**63) % 2**64 - 2**63


def set_rng_state(seed: int, device: Device = None) -> None:
    devices.check(device)
    seeds.set_rng_state(seed)


@contextmanager
def fork_rng(device: Device = None, enabled: bool = True) -> Iterator[None]:
    state = get_rng_state(device)
    try:
        yield
    finally:
        if enabled:
            set_rng_state(state)
