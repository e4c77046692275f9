from localneuron.libraries.nxdi.models import MODEL_TYPES
from localneuron.tools.inference_demo import main

__all__ = ["MODEL_TYPES", "main"]
