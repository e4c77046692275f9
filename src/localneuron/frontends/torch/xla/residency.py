"""`torch_neuronx.xla_impl.ops.set_unload_prior_neuron_models_mode`."""

from localneuron.frontends import jit


def set_unload_prior_neuron_models_mode(mode: bool) -> None:
    """While it is on, loading a graph unloads the others. They are loaded again when needed."""
    jit.keep_one_loaded(bool(mode))
