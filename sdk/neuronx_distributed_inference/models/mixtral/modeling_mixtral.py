from localneuron.libraries.nxdi.models import (
    MixtralInferenceConfig,
    NeuronMixtralForCausalLM,
)
from localneuron.libraries.nxdi.models import NeuronDecoderModel as NeuronMixtralModel

__all__ = ["MixtralInferenceConfig", "NeuronMixtralForCausalLM", "NeuronMixtralModel"]
