from localneuron.libraries.tnx.models import OPTForSampling

__all__ = ["OPTForSampling"]
