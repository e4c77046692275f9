"""The names of NxD Inference and transformers-neuronx that are not built. Using one raises an error."""

from localneuron import differences
from localneuron.frontends.torch.xla.unbuilt import unbuilt, unbuilt_class

differences.NotBuilt("NxD Inference's Mllama")

_MODELS = "DBRX, Llama, Mistral, Mixtral, Qwen2 and Qwen3 are the built-in models"

MllamaInferenceConfig = unbuilt_class("MllamaInferenceConfig", _MODELS)
NeuronMllamaForCausalLM = unbuilt_class("NeuronMllamaForCausalLM", _MODELS)
MultimodalVisionNeuronConfig = unbuilt_class("MultimodalVisionNeuronConfig", _MODELS)
add_instruct = unbuilt("add_instruct", _MODELS)
convert_mllama_weights = unbuilt("convert_mllama_weights_to_neuron", _MODELS)


differences.NotBuilt("The HLO `compiler` of transformers-neuronx")

_CAUSE = "the models here are recorded from PyTorch. For a graph of your own, use torch_neuronx.trace"

compile_py_func = unbuilt("transformers_neuronx.compiler.compile_py_func", _CAUSE)
ParallelKernel = unbuilt_class("transformers_neuronx.compiler.ParallelKernel", _CAUSE)
