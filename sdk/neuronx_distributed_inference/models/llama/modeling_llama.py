from localneuron.libraries.nxdi.helpers import Llama3RotaryEmbedding, convert_state_dict_to_fused_qkv
from localneuron.libraries.nxdi.models import (
    LlamaInferenceConfig,
    NeuronLlamaAttention,
    NeuronLlamaDecoderLayer,
    NeuronLlamaForCausalLM,
    NeuronLlamaMLP,
    NeuronLlamaModel,
    get_rmsnorm_cls,
    register_module,
)

__all__ = [
    "Llama3RotaryEmbedding",
    "LlamaInferenceConfig",
    "NeuronLlamaAttention",
    "NeuronLlamaDecoderLayer",
    "NeuronLlamaForCausalLM",
    "NeuronLlamaMLP",
    "NeuronLlamaModel",
    "convert_state_dict_to_fused_qkv",
    "get_rmsnorm_cls",
    "register_module",
]
