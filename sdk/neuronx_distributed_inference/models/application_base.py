from localneuron.libraries.nxdi.application import COMPILED_MODEL_FILE_NAME, NeuronApplicationBase

__all__ = ["COMPILED_MODEL_FILE_NAME", "NeuronApplicationBase"]
