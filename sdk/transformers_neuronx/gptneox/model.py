from localneuron.libraries.tnx.models import GPTNeoXForSampling

__all__ = ["GPTNeoXForSampling"]
