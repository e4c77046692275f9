from localneuron.libraries.nxdi.models import LlamaInferenceConfig
from localneuron.libraries.nxdi.neuron_config import NeuronConfig as LlamaNeuronConfig

__all__ = ["LlamaInferenceConfig", "LlamaNeuronConfig"]
