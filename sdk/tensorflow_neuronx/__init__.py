from localneuron.frontends.tensorflow.tracing import analyze_model, auto_multicore, trace
from localneuron.versions import TENSORFLOW_NEURONX as __version__

__all__ = ["__version__", "analyze_model", "auto_multicore", "trace"]
