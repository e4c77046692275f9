"""`torch_neuronx.xla_impl.ops.set_unload_prior_neuron_models_mode`."""

from localneuron.frontends import jit
from localneuron.simulations import current_simulation


def set_unload_prior_neuron_models_mode(mode: bool) -> None:
    """While it is on, loading a graph unloads the others. They are loaded again when needed."""
    current_simulation().cache(jit.GraphCache).keeps_one_loaded = bool(mode)
