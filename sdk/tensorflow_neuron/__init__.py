from localneuron.frontends.tensorflow import saved_model_v1 as saved_model
from localneuron.frontends.tensorflow.tracing import analyze_for_inf1 as analyze_model
from localneuron.frontends.tensorflow.tracing import auto_multicore
from localneuron.frontends.tensorflow.tracing import trace_for_inf1 as trace
from localneuron.targets import releases as _releases

__all__ = ["__version__", "analyze_model", "auto_multicore", "saved_model", "trace"]

__version__ = _releases.selected().tensorflow_neuron
