"""The random generator of each device: a seed, and an offset that each random operator advances."""

import struct
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.native import backend, devices
from localneuron.frontends.torch.native.devices import Device
from localneuron.locks import fork_safe

differences.Harmless(
    "The `neuron` device's random numbers follow from its seed and offset, and are not those of AWS's Philox."
)

_ALL_STATES = differences.PossibleRefusal(
    "`torch.neuron.get_rng_state_all` and `set_rng_state_all`, which accelerate's `save_state` calls. The "
    "source of the beta lacks them.",
    "real library",
    fix="Save and restore each device's state with get_rng_state and set_rng_state.",
)

_OFFSET_STEP = 4  # PyTorch's own code expects an offset to be a multiple of this.
_BITS = 2**64
_FIRST_SEED = 67280421310721  # As of PyTorch's other devices.


class Generator(torch._C.Generator):
    """A seed and an offset, as a Philox generator has. To PyTorch's C++ it is a CPU generator."""

    _cdata: int
    _index: int
    _seed: int
    _offset: int

    def __new__(cls, device: Device = None) -> "Generator":
        generator = super().__new__(cls)
        generator._index, generator._seed, generator._offset = devices.index_of(device), _FIRST_SEED, 0
        _alive[generator._cdata] = generator
        return generator

    def __init__(self, device: Device = None) -> None:
        """`__new__` does it all, as in the base class."""

    def __reduce__(self) -> Any:
        return Generator, (self.device,), self.get_state()

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(backend.NAME, self._index)

    def manual_seed(self, seed: int) -> "Generator":
        super().manual_seed(seed)  # It checks the range.
        self._seed, self._offset = super().initial_seed(), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(super().seed())._seed

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "Generator":
        self._offset = offset % _BITS
        return self

    def get_state(self) -> Tensor:
        return torch.frombuffer(
            bytearray(struct.pack("<2Q", self._seed, self._offset)), dtype=torch.uint8
        ).clone()

    def set_state(self, state: Tensor) -> "Generator":
        if not (isinstance(state, Tensor) and state.dtype == torch.uint8 and state.is_cpu):
            raise TypeError("RNG state must be a torch.ByteTensor")
        if state.shape not in ((8,), (16,)):
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = struct.unpack("<2Q", bytes(state.tolist()).ljust(16, b"\0"))
        return self

    def clone_state(self) -> "Generator":
        return Generator(self.device).set_state(self.get_state())

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)


_alive = weakref.WeakValueDictionary[int, Generator]()


def resolved(generator: Any) -> Any:
    """Return the program's own generator. A kernel gets another object, which looks like the CPU's."""
    return generator and _alive.get(generator._cdata, generator)


class _Generators:
    """Each device's generator, made on first use, since seeding must not start the runtime."""

    def __init__(self) -> None:
        self.made: dict[int, Generator] = {}
        self.seed: int | None = None  # For those that are made later.
        self.lock = fork_safe(threading.RLock())

    def __getitem__(self, index: int) -> Generator:
        with self.lock:
            if index not in self.made:
                self.made[index] = made = Generator(index)
                if self.seed is not None:
                    made.manual_seed(self.seed)
            return self.made[index]

    def __len__(self) -> int:
        return devices.device_count()


default_generators = _Generators()


def is_default(generator: torch.Generator) -> bool:
    return any(generator is each for each in default_generators.made.values())


def draw_seed(device: int, generator: Generator | None = None) -> int:
    """Advance the generator, and return 32 bits that seed one operator or one graph."""
    with default_generators.lock:
        generator = generator or default_generators[device]
        offset = generator.get_offset()
        generator.set_offset(offset + _OFFSET_STEP)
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


def _warn_of_absence(name: str) -> None:
    _ALL_STATES.warn(f"torch.neuron may have no {name}", cause="AWS's source of the beta lacks it")


def get_rng_state_all() -> list[Tensor]:
    _warn_of_absence("get_rng_state_all")
    return [get_rng_state(index) for index in range(devices.device_count())]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    _warn_of_absence("set_rng_state_all")
    for index, state in enumerate(new_states):
        default_generators[index].set_state(state.cpu())
