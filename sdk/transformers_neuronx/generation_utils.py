from localneuron.libraries.tnx.models import HuggingFaceGenerationModelAdapter

__all__ = ["HuggingFaceGenerationModelAdapter"]
