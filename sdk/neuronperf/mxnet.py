from localneuron.libraries.neuronperf.pytorch import unbuilt as benchmark
from localneuron.libraries.neuronperf.pytorch import unbuilt as compile

__all__ = ["benchmark", "compile"]
