from localneuron.libraries.nxdi.adapter import HuggingFaceGenerationAdapter
from localneuron.libraries.nxdi.inference_config import load_pretrained_config

__all__ = ["HuggingFaceGenerationAdapter", "load_pretrained_config"]
