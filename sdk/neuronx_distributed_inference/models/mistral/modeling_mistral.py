from localneuron.libraries.nxdi.models import (
    MistralInferenceConfig,
    NeuronMistralForCausalLM,
)
from localneuron.libraries.nxdi.models import NeuronDecoderModel as NeuronMistralModel
from localneuron.libraries.nxdi.neuron_config import NeuronConfig as MistralNeuronConfig

__all__ = ["MistralInferenceConfig", "MistralNeuronConfig", "NeuronMistralForCausalLM", "NeuronMistralModel"]
