from localneuron.libraries.nxd.optimizers import AdamW_FP32OptimParams

__all__ = ["AdamW_FP32OptimParams"]
