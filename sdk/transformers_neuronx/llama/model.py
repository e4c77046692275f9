from localneuron.libraries.tnx.models import LlamaForSampling

__all__ = ["LlamaForSampling"]
