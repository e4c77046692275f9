"""Per-rank random number streams, and dropout under tensor parallelism."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from localneuron import differences
from localneuron.frontends.torch.xla import devices
from localneuron.libraries.nxd.grid import Refusal, current
from localneuron.settings.large_training import CPU_MODE

_SHARDED, _OFFSET = "model-parallel-rng", 2718

differences.Harmless(
    "`get_xla_rng_tracker().fork()` gives each tensor-parallel rank its own numbers on the device. NxD's "
    "switches only the CPU's generator.",
    "real library",
)


def _generator() -> tuple[Callable[[], Any], Callable[[Any], Any], Callable[[int], Any]]:
    """Return functions that read, restore and seed the generator in use."""
    if CPU_MODE.get():
        return torch.get_rng_state, torch.set_rng_state, torch.manual_seed
    return devices.get_rng_state, devices.set_rng_state, devices.set_rng_state


class XLARNGStatesTracker:
    def __init__(self) -> None:
        self.states_: dict[str, Any] = {}

    def reset(self) -> None:
        self.states_ = {}

    def get_states(self) -> dict[str, Any]:
        return dict(self.states_)

    def set_states(self, states: dict[str, Any]) -> None:
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        if name in self.states_:
            raise Refusal(f"xla rng state {name} already exists", cause="each stream is seeded once")
        read, restore, start = _generator()
        outer = read()
        start(seed)
        self.states_[name] = read()
        restore(outer)

    @contextmanager
    def fork(self, name: str = _SHARDED) -> Iterator[None]:
        """Draw from the named stream inside the block."""
        if name not in self.states_:
            raise Refusal(
                f"xla rng state {name} is not added",
                cause="that stream has no seed",
                fix="Call model_parallel_xla_manual_seed(seed) first.",
            )
        read, restore, _ = _generator()
        outer = read()
        restore(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = read()
            restore(outer)


_tracker = XLARNGStatesTracker()


def get_xla_rng_tracker() -> XLARNGStatesTracker:
    return _tracker


def seed_generators(seed: int) -> None:
    torch.manual_seed(seed)
    _generator()[2](seed)


def model_parallel_xla_manual_seed(seed: int) -> None:
    _tracker.reset()
    seed_generators(seed)
    _tracker.add(_SHARDED, seed + _OFFSET + current().tensor.rank())


class ParallelDropout(nn.Module):
    """Dropout with a mask for each rank if the tensor is sharded, and else one mask for all ranks."""

    def __init__(self, rate: float, is_split: bool) -> None:
        super().__init__()
        self.rate, self.is_split = rate, is_split

    def forward(self, x: Tensor) -> Tensor:
        if not (self.rate and self.training):
            return x
        with get_xla_rng_tracker().fork() if self.is_split else nullcontext():
            return functional.dropout(x, self.rate)
