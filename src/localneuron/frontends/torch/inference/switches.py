"""The options that are switched on a traced module in place, and saved with it."""

from typing import TypeVar

from torch import nn

from localneuron.frontends.torch.inference.placement import residences_in
from localneuron.frontends.torch.tracing.operators import bindings_in

Module = TypeVar("Module", bound=nn.Module)


def dynamic_batch(neuron_script: Module) -> Module:
    """Let every traced model in `neuron_script` take any size in dimension 0, and return the same module.

    A batch is cut into chunks of the traced size, and the last one is padded.
    """
    residences = residences_in(neuron_script)
    for binding in bindings_in(neuron_script):
        if obstacle := binding.batching.obstacle():
            raise obstacle
    for residence in residences:
        residence.settings.dynamic_batching = True
    return neuron_script


def lazy_load(trace: nn.Module, enable_lazy_load: bool = True) -> None:
    """Once `trace` is saved, `torch.jit.load` takes no core for it. Its first call, or a move, does."""
    for residence in residences_in(trace):
        residence.settings.lazy_load = bool(enable_lazy_load)


def async_load(trace: nn.Module, enable_async_load: bool = True) -> None:
    """Once `trace` is saved, it loads in the background. A call waits for that, and raises if it failed."""
    for residence in residences_in(trace):
        residence.settings.async_load = bool(enable_async_load)
