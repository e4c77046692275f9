from localneuron.libraries.nxdi.attention import CustomRMSNorm

__all__ = ["CustomRMSNorm"]
