from localneuron.libraries.neuronperf.mxnet import benchmark, compile

__all__ = ["benchmark", "compile"]
