"""The names of NxD Inference and transformers-neuronx that are not built. Using one raises an error."""

from localneuron import differences
from localneuron.frontends.torch.xla.unbuilt import unbuilt, unbuilt_class

differences.NotBuilt(
    "`convert_mllama_weights_to_neuron`, and the checkpoints that it makes from Meta's",
    "Only Hugging Face's checkpoints are read. Download that one, which has the same weights.",
)

convert_mllama_weights = unbuilt(
    "convert_mllama_weights_to_neuron",
    "Mllama reads only Hugging Face's checkpoints, which need no conversion",
)


differences.NotBuilt(
    "The HLO `compiler` of transformers-neuronx",
    "It is internal, and the models here are recorded from PyTorch. Write HLO with `xla_hlo_call`.",
)

_CAUSE = "the models here are recorded from PyTorch. For a graph of your own, use torch_neuronx.trace"

compile_py_func = unbuilt("transformers_neuronx.compiler.compile_py_func", _CAUSE)
ParallelKernel = unbuilt_class("transformers_neuronx.compiler.ParallelKernel", _CAUSE)
