from localneuron.libraries.nxd.unbuilt import HFLLamaModule

__all__ = ["HFLLamaModule"]
