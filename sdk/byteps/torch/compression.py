from localneuron.libraries.byteps.torch.compression import Compression, FP16Compressor, NoneCompressor
from localneuron.libraries.byteps.torch.compression import NoneCompressor as Compressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]
