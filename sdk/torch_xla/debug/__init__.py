from torch_xla.debug import metrics, metrics_saver, profiler

__all__ = ["metrics", "metrics_saver", "profiler"]
