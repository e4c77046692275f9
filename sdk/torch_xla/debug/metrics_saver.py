from localneuron.frontends.torch.xla.metrics import save_metrics

__all__ = ["save_metrics"]
