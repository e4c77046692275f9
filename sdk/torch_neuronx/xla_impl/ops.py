from localneuron.frontends.torch.kernels import nki_jit
from localneuron.frontends.torch.xla.extra_ops import (
    Argmax,
    RmsNorm,
    TopK,
    set_unload_prior_neuron_models_mode,
    xla_hlo_call,
)

__all__ = ["Argmax", "RmsNorm", "TopK", "nki_jit", "set_unload_prior_neuron_models_mode", "xla_hlo_call"]
