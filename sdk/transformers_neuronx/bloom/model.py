from localneuron.libraries.tnx.models import BloomForSampling

__all__ = ["BloomForSampling"]
