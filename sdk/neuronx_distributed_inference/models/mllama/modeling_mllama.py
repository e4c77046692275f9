from localneuron.libraries.nxdi.mllama.causal_lm import NeuronMllamaForCausalLM
from localneuron.libraries.nxdi.mllama.config import MllamaInferenceConfig
from localneuron.libraries.nxdi.mllama.model import NeuronMllamaModel

__all__ = ["MllamaInferenceConfig", "NeuronMllamaForCausalLM", "NeuronMllamaModel"]
