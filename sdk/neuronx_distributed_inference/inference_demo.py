from localneuron.cli.inference_demo import main
from localneuron.libraries.nxdi.models import MODEL_TYPES

__all__ = ["MODEL_TYPES", "main"]
