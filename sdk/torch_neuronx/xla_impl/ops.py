from localneuron.frontends.torch.training.residency import set_unload_prior_neuron_models_mode
from localneuron.frontends.torch.unbuilt import nki_jit

__all__ = ["nki_jit", "set_unload_prior_neuron_models_mode"]
