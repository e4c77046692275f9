from localneuron.frontends.torch.unbuilt import logit_validation

__all__ = ["logit_validation"]
