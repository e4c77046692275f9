"""The library's HLO builder. Importing a name works, and using it says that it is not built."""

from localneuron import differences
from localneuron.frontends.torch.xla.unbuilt import unbuilt, unbuilt_class

differences.NotBuilt("The HLO `compiler` of transformers-neuronx")

_CAUSE = "the models here are recorded from PyTorch. For a graph of your own, use torch_neuronx.trace"

compile_py_func = unbuilt("transformers_neuronx.compiler.compile_py_func", _CAUSE)
ParallelKernel = unbuilt_class("transformers_neuronx.compiler.ParallelKernel", _CAUSE)
