from localneuron.libraries.tnx.models import MistralForSampling

__all__ = ["MistralForSampling"]
