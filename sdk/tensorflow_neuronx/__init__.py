from localneuron.frontends.tensorflow.tracing import analyze_model, auto_multicore, trace
from localneuron.targets import releases as _releases

__all__ = ["__version__", "analyze_model", "auto_multicore", "trace"]

__version__ = _releases.selected().tensorflow_neuronx
