from localneuron.libraries.tnx.models import GPTJForSampling

__all__ = ["GPTJForSampling"]
