from localneuron.frontends.mxnet.compiling import compile
from localneuron.frontends.mxnet.executor import Context as neuron
from localneuron.frontends.mxnet.executor import Symbol, load_checkpoint, save_checkpoint
from localneuron.targets import releases as _releases

__all__ = ["Symbol", "__version__", "compile", "load_checkpoint", "neuron", "save_checkpoint"]

__version__ = _releases.selected().mx_neuron
