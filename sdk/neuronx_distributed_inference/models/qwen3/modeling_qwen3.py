from localneuron.libraries.nxdi.models import NeuronDecoderModel as NeuronQwen3Model
from localneuron.libraries.nxdi.models import (
    NeuronQwen3ForCausalLM,
    Qwen3InferenceConfig,
)
from localneuron.libraries.nxdi.neuron_config import NeuronConfig as Qwen3NeuronConfig

__all__ = ["NeuronQwen3ForCausalLM", "NeuronQwen3Model", "Qwen3InferenceConfig", "Qwen3NeuronConfig"]
