"""The random generator of each device: a seed, and an offset that each random operator advances."""

import threading

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.native import backend, devices
from localneuron.frontends.torch.native.devices import Device
from localneuron.locks import fork_safe

differences.Harmless(
    "The `neuron` device's random numbers follow from its seed and offset, and are not those of AWS's Philox."
)

_OFFSET_STEP = 4  # PyTorch's own code expects an offset to be a multiple of this.
_BITS = 2**64


class _Generators:
    """Each device's generator, made on first use, since seeding must not start the runtime."""

    def __init__(self) -> None:
        self.made: dict[int, torch.Generator] = {}
        self.seed: int | None = None  # For those that are made later.
        self.lock = fork_safe(threading.RLock())

    def __getitem__(self, index: int) -> torch.Generator:
        with self.lock:
            if index not in self.made:
                self.made[index] = made = torch.Generator(torch.device(backend.NAME, index))
                if self.seed is not None:
                    made.manual_seed(self.seed)
            return self.made[index]

    def __len__(self) -> int:
        return devices.device_count()


default_generators = _Generators()


def is_default(generator: torch.Generator) -> bool:
    return any(generator._cdata == each._cdata for each in default_generators.made.values())


def draw_seed(device: int, generator: torch.Generator | None = None) -> int:
    """Advance the generator, and return 32 bits that seed one operator or one graph."""
    with default_generators.lock:
        generator = generator or default_generators[device]
        offset = generator.get_offset()
        generator.set_offset((offset + _OFFSET_STEP) % _BITS)
    # SplitMix64's finalizer, once for each half of the state.
    mixed = 0
    for part in (generator.initial_seed(), offset):
        mixed = (mixed + part + 0x9E3779B97F4A7C15) % _BITS
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % _BITS
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % _BITS
    return mixed >> 32


def manual_seed(seed: int) -> None:
    default_generators[devices.current_device()].manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    with default_generators.lock:
        default_generators.seed = int(seed)
        for generator in default_generators.made.values():
            generator.manual_seed(int(seed))


def seed() -> None:
    default_generators[devices.current_device()].seed()


def seed_all() -> None:
    manual_seed_all(torch.Generator().seed())


def initial_seed() -> int:
    return default_generators[devices.current_device()].initial_seed()


def get_rng_state(device: Device = None) -> Tensor:
    return default_generators[devices.index_of(device)].get_state()


def set_rng_state(new_state: Tensor, device: Device = None) -> None:
    """Set a device's state. A changed one also reseeds the CPU's generator, which the fallbacks draw from."""
    generator = default_generators[devices.index_of(device)]
    before = generator.initial_seed(), generator.get_offset()
    generator.set_state(new_state.cpu())
    if (generator.initial_seed(), generator.get_offset()) != before:
        torch.default_generator.manual_seed(generator.initial_seed() ^ generator.get_offset())
