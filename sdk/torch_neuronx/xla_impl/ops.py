from localneuron.frontends.torch.kernels import nki_jit
from localneuron.frontends.torch.xla.extra_ops import (
    Argmax,
    Argmin,
    ConcatenateOp,
    Gelu,
    RmsNorm,
    SiLU,
    Softmax,
    TopK,
    set_unload_prior_neuron_models_mode,
)
from localneuron.frontends.torch.xla.scribe.handles import xla_hlo_call

__all__ = [
    "Argmax",
    "Argmin",
    "ConcatenateOp",
    "Gelu",
    "RmsNorm",
    "SiLU",
    "Softmax",
    "TopK",
    "nki_jit",
    "set_unload_prior_neuron_models_mode",
    "xla_hlo_call",
]
