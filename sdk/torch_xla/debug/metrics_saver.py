from localneuron.frontends.torch.training.debug.reports import save_metrics

__all__ = ["save_metrics"]
