from localneuron.frontends.torch.training.builder.registry import Op, register

__all__ = ["Op", "register"]
