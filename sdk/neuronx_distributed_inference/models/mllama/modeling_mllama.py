from localneuron.libraries.nxdi.unbuilt import MllamaInferenceConfig, NeuronMllamaForCausalLM

__all__ = ["MllamaInferenceConfig", "NeuronMllamaForCausalLM"]
