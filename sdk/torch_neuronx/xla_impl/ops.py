from localneuron.frontends.torch.kernels import nki_jit
from localneuron.frontends.torch.training.functions import Argmax, RmsNorm, TopK, xla_hlo_call
from localneuron.frontends.torch.training.residency import set_unload_prior_neuron_models_mode

__all__ = ["Argmax", "RmsNorm", "TopK", "nki_jit", "set_unload_prior_neuron_models_mode", "xla_hlo_call"]
