from localneuron.libraries.nxd_training.unbuilt import HFLLamaModule

__all__ = ["HFLLamaModule"]
