from localneuron.libraries.nxdi.models import (
    LlamaInferenceConfig,
    NeuronLlamaAttention,
    NeuronLlamaDecoderLayer,
    NeuronLlamaForCausalLM,
    NeuronLlamaMLP,
    NeuronLlamaModel,
    get_rmsnorm_cls,
)

__all__ = [
    "LlamaInferenceConfig",
    "NeuronLlamaAttention",
    "NeuronLlamaDecoderLayer",
    "NeuronLlamaForCausalLM",
    "NeuronLlamaMLP",
    "NeuronLlamaModel",
    "get_rmsnorm_cls",
]
