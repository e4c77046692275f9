"""Control where and how traced modules are loaded. Core indices count this process's cores from 0."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from localneuron import settings
from localneuron.device import ledger
from localneuron.device.model import AUTOMATIC
from localneuron.errors import DeviceValueError
from localneuron.frontends.common import default_options
from localneuron.frontends.torch.tracing import loader
from localneuron.frontends.torch.tracing.loader import Loader, Place, runtime_state
from localneuron.frontends.torch.tracing.operators import bindings_in
from localneuron.host import xla
from localneuron.simulations import current_simulation


def core_count() -> int:
    """Return how many cores this process has. It acquires them if it has none yet."""
    xla.check_process()
    loader.check_open()
    return len(current_simulation().acquire_cores())


def no_such_cores(text: str) -> DeviceValueError:
    return DeviceValueError(
        text,
        cause=f"this process has {core_count()} NeuronCores, numbered from 0",
        fix=f"Stay within them, or change {settings.RT_NUM_CORES.name} or {settings.INSTANCE.name}.",
    )


def checked_place(start_nc: int, nc_count: int) -> Place:
    start, count = operator.index(start_nc), operator.index(nc_count)
    size = 1 if count == AUTOMATIC else count
    if size < 1 or start < AUTOMATIC or max(start, 0) + size > core_count():
        raise no_such_cores(f"Invalid NeuronCore placement: start_nc={start}, nc_count={count}")
    return Place(start, count)


def loaders_in(module: nn.Module) -> list[Loader]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a module from torch_neuronx.trace, but got a {type(module).__name__}")
    return list(dict.fromkeys(binding.loader for binding in bindings_in(module)))


def move(module: nn.Module, place: Place) -> None:
    for each in loaders_in(module):
        each.load(place)


def set_neuron_cores(trace: nn.Module, start_nc: int = AUTOMATIC, nc_count: int = AUTOMATIC) -> None:
    """Move every traced model in `trace` to `nc_count` cores from `start_nc` on. Calls take them in turn.

    -1 means the least used core for `start_nc`, and one core for `nc_count`.
    """
    if loaders_in(trace):
        move(trace, checked_place(start_nc, nc_count))


def set_multicore(trace: nn.Module) -> None:
    """Replicate every traced model in `trace` on all of this process's cores."""
    if loaders_in(trace):
        move(trace, Place(0, core_count()))


def move_trace_to_device(trace: nn.Module, device_id: int) -> None:
    """Move `trace` to one core, with its state and its separated weights."""
    if loaders_in(trace) and not 0 <= operator.index(device_id) < core_count():
        raise no_such_cores(f"Invalid NeuronCore placement: device_id={device_id}")
    set_neuron_cores(trace, device_id, 1)


@contextmanager
def neuron_cores_context(start_nc: int = AUTOMATIC, nc_count: int = AUTOMATIC) -> Iterator[None]:
    """Place the models that are loaded within the block, by any thread, as `set_neuron_cores` would."""
    process, place = loader.runtime_state(), checked_place(start_nc, nc_count)
    outer, process.default_place = process.default_place, place
    try:
        yield
    finally:
        process.default_place = outer


@contextmanager
def multicore_context() -> Iterator[None]:
    """Replicate the models that are loaded within the block on all of this process's cores."""
    with neuron_cores_context(0, core_count()):
        yield


Module = TypeVar("Module", bound=nn.Module)


def dynamic_batch(neuron_script: Module) -> Module:
    """Let every traced model in `neuron_script` take any size in dimension 0, and return the same module.

    A batch is split into chunks of the traced size, and the last one is padded.
    """
    loaders = loaders_in(neuron_script)
    for binding in bindings_in(neuron_script):
        if obstacle := binding.batching.obstacle():
            raise obstacle
    for each in loaders:
        each.settings.dynamic_batching = True
    return neuron_script


def lazy_load(trace: nn.Module, enable_lazy_load: bool = True) -> None:
    """Make `torch.jit.load` of this model take no core. Its first call, or a move, then loads it."""
    for each in loaders_in(trace):
        each.settings.lazy_load = bool(enable_lazy_load)


def async_load(trace: nn.Module, enable_async_load: bool = True) -> None:
    """Make `torch.jit.load` of this model load in the background. A call waits, and raises any error."""
    for each in loaders_in(trace):
        each.settings.async_load = bool(enable_async_load)


class Runtime:
    """`torch.classes.neuron.Runtime`. Every instance controls the process's one runtime."""

    def initialize(self) -> None:
        """Take this process's cores now, and not at the first load."""
        runtime_state().closed = False
        core_count()

    def set_default_neuron_cores(self, start_nc: int, nc_count: int) -> None:
        """Place the models that are loaded from now on. (-1, -1) goes back to round-robin."""
        runtime_state().default_place = checked_place(start_nc, nc_count)

    def get_vnc_memory_stats(self) -> tuple[int, int]:
        """Return the predicted bytes that are in use and free on this process's first core."""
        core_count()
        core = current_simulation().acquire_cores()[0]
        return sum(ledger.usage(core).values()), ledger.free_bytes(core)

    def unsafe_close(self) -> None:
        """Give the cores back. No model loads or runs until `initialize` is called."""
        runtime_state().closed = True
        current_simulation().cores.release()


def install() -> None:
    vars(torch.classes.neuron).update(Runtime=Runtime)


def get_platform_target() -> str:
    """Return the default `--target` of `trace`, such as "trn1"."""
    return default_options().target
