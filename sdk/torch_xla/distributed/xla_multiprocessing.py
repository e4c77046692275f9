from localneuron.frontends.torch.xla.distributed.launching import MpModelWrapper, MpSerialExecutor, spawn

__all__ = ["MpModelWrapper", "MpSerialExecutor", "spawn"]
