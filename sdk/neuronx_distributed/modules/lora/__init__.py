from localneuron.libraries.nxd.lora import LoraConfig, LoraModel, get_lora_model
from localneuron.libraries.nxd.lora import LoraModel as LoRAModel

__all__ = ["LoRAModel", "LoraConfig", "LoraModel", "get_lora_model"]
