from localneuron.frontends.torch.xla.debug.reports import save_metrics

__all__ = ["save_metrics"]
