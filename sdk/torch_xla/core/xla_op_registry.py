from localneuron.frontends.torch.xla.builder.registry import Op, register

__all__ = ["Op", "register"]
