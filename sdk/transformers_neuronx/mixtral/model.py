from localneuron.libraries.tnx.models import MixtralForSampling

__all__ = ["MixtralForSampling"]
