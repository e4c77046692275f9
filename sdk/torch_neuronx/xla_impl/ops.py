from localneuron.frontends.torch.kernels import nki_jit
from localneuron.frontends.torch.training.residency import set_unload_prior_neuron_models_mode

__all__ = ["nki_jit", "set_unload_prior_neuron_models_mode"]
