"""Placement and `DataParallel` for Inf1 models, which select an Inf1 instance if none is named."""

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager

from torch import nn

from localneuron import differences, settings
from localneuron.device.model import AUTOMATIC
from localneuron.errors import DeviceValueError, warn
from localneuron.frontends.common import choose_instance
from localneuron.frontends.torch.inference import data_parallel, placement
from localneuron.frontends.torch.tracing.operators import bindings_in
from localneuron.settings.inf1 import USE_TORCH_XLA
from localneuron.simulations import current_simulation

PIPELINE_IN_PARALLEL = differences.Refusal(
    "`DataParallel` refuses a model that was compiled with NeuronCore Pipeline.",
    "manual",
    raises=DeviceValueError,
)
differences.Harmless(
    "`torch.neuron.is_available()` is false, since libraries read it as a newer device's. "
    "`torch_neuron.is_available()` tells whether the instance is an Inf1.",
    "manual",
)


def is_available() -> bool:
    """Whether this process is on Inf1, or will be once it needs a core."""
    is_settled = os.environ.get(settings.INSTANCE.name) or current_simulation().cores.held
    return not is_settled or current_simulation().instance.chip.uses_neuron_cc


def keep_libraries_on_cpu() -> None:
    """Stop transformers and accelerate from using torch_xla, which a real Inf1 machine does not have."""
    if is_available() and not {"torch_neuronx", "torch_xla"} & sys.modules.keys():
        os.environ.setdefault(USE_TORCH_XLA.name, "0")


def neuron_cores_context(
    start_nc: int = AUTOMATIC, nc_count: int = AUTOMATIC
) -> AbstractContextManager[None]:
    """Place the models that are loaded within the block, as `set_neuron_cores` would."""
    choose_instance()
    return placement.neuron_cores_context(start_nc, nc_count)


def multicore_context() -> AbstractContextManager[None]:
    """Replicate the models that are loaded within the block on all of this process's cores."""
    choose_instance()
    return placement.multicore_context()


class DataParallel(data_parallel.DataParallel):
    """Replicate a traced model on several cores, and split each batch among them on `dim`."""

    def __init__(
        self,
        model: nn.Module,
        device_ids: Sequence[int | str] | None = None,
        dim: int = 0,
        set_dynamic_batching: bool = True,
    ) -> None:
        bindings = bindings_in(model) if isinstance(model, nn.Module) else []
        if any(binding.model.artifact.compiled.pipeline_cores > 1 for binding in bindings):
            raise PIPELINE_IN_PARALLEL.error(
                "DataParallel does not support models that were compiled with NeuronCore Pipeline",
                cause="it puts each replica on one core",
                fix="Replicate the pipeline with torch_neuron.experimental.set_multicore.",
            )
        super().__init__(model, device_ids, dim, set_dynamic_batching)
        if any(binding.batching.obstacle() for binding in bindings):
            self.disable_dynamic_batching()
        if set_dynamic_batching and not self._takes_any_size():
            warn(
                "Dynamic batching is disabled",
                cause=f"dim is {dim}"
                if dim
                else "dimension 0 is not the batch in every sub-graph's inputs and outputs",
                fix=f"Pass {len(self.device_ids)} times the traced size in dimension {dim}.",
            )
