from localneuron.libraries.nxdi.inference_config import FusedSpecNeuronConfig, InferenceConfig
from localneuron.libraries.nxdi.mllama.config import MultimodalVisionNeuronConfig
from localneuron.libraries.nxdi.neuron_config import (
    ChunkedPrefillConfig,
    MoENeuronConfig,
    NeuronConfig,
    OnDeviceSamplingConfig,
    to_torch_dtype,
)

__all__ = [
    "ChunkedPrefillConfig",
    "FusedSpecNeuronConfig",
    "InferenceConfig",
    "MoENeuronConfig",
    "MultimodalVisionNeuronConfig",
    "NeuronConfig",
    "OnDeviceSamplingConfig",
    "to_torch_dtype",
]
