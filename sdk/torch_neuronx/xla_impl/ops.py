from localneuron.frontends.torch.kernels import nki_jit
from localneuron.frontends.torch.xla.functions import Argmax, RmsNorm, TopK, xla_hlo_call
from localneuron.frontends.torch.xla.residency import set_unload_prior_neuron_models_mode

__all__ = ["Argmax", "RmsNorm", "TopK", "nki_jit", "set_unload_prior_neuron_models_mode", "xla_hlo_call"]
