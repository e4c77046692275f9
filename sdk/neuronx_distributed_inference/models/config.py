from localneuron.libraries.nxdi.inference_config import FusedSpecNeuronConfig, InferenceConfig
from localneuron.libraries.nxdi.neuron_config import (
    MoENeuronConfig,
    NeuronConfig,
    OnDeviceSamplingConfig,
    to_torch_dtype,
)

__all__ = [
    "FusedSpecNeuronConfig",
    "InferenceConfig",
    "MoENeuronConfig",
    "NeuronConfig",
    "OnDeviceSamplingConfig",
    "to_torch_dtype",
]
