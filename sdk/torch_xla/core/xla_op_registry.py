from localneuron.frontends.torch.xla.builder.op import RegisteredOp as Op
from localneuron.frontends.torch.xla.builder.op import register

__all__ = ["Op", "register"]
