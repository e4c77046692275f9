from localneuron.libraries.neuronperf.pytorch import benchmark, compile, evaluate

__all__ = ["benchmark", "compile", "evaluate"]
