from localneuron.libraries.tnx.models import GPT2ForSampling, GPT2ForSamplingWithContextBroadcasting

__all__ = ["GPT2ForSampling", "GPT2ForSamplingWithContextBroadcasting"]
