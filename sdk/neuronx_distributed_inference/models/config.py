from localneuron.libraries.nxdi.inference_config import FusedSpecNeuronConfig, InferenceConfig
from localneuron.libraries.nxdi.neuron_config import (
    ChunkedPrefillConfig,
    MoENeuronConfig,
    NeuronConfig,
    OnDeviceSamplingConfig,
    to_torch_dtype,
)
from localneuron.libraries.nxdi.unbuilt import MultimodalVisionNeuronConfig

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
