from localneuron.libraries.nxdi.models import NeuronDecoderModel as NeuronQwen2Model
from localneuron.libraries.nxdi.models import (
    NeuronQwen2ForCausalLM,
    Qwen2InferenceConfig,
)
from localneuron.libraries.nxdi.neuron_config import NeuronConfig as Qwen2NeuronConfig

__all__ = ["NeuronQwen2ForCausalLM", "NeuronQwen2Model", "Qwen2InferenceConfig", "Qwen2NeuronConfig"]
