from localneuron.ps.torch.compression import Compression, FP16Compressor, NoneCompressor
from localneuron.ps.torch.compression import NoneCompressor as Compressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]
