from localneuron.libraries.byteps.tensorflow.ops import Compression, FP16Compressor, NoneCompressor

__all__ = ["Compression", "FP16Compressor", "NoneCompressor"]
