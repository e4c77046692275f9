from localneuron.libraries.nxdi.unbuilt import DbrxInferenceConfig, NeuronDbrxConfig, NeuronDbrxForCausalLM

__all__ = ["DbrxInferenceConfig", "NeuronDbrxConfig", "NeuronDbrxForCausalLM"]
