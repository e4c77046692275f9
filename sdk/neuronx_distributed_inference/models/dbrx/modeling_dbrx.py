from localneuron.libraries.nxdi.models import DbrxInferenceConfig, NeuronDbrxConfig, NeuronDbrxForCausalLM
from localneuron.libraries.nxdi.models import NeuronDbrxConfig as DbrxNeuronConfig

__all__ = ["DbrxInferenceConfig", "DbrxNeuronConfig", "NeuronDbrxConfig", "NeuronDbrxForCausalLM"]
