from localneuron.libraries.neuronperf.tensorflow import benchmark, compile

__all__ = ["benchmark", "compile"]
