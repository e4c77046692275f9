from localneuron.frontends.jax.plugin import nki_call
from localneuron.versions import JAX_NEURONX as __version__

__all__ = ["__version__", "nki_call"]
