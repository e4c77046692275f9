from localneuron.libraries.nxdi.neuron_config import LoraServingConfig

__all__ = ["LoraServingConfig"]
