from torch_xla.debug import metrics, profiler

__all__ = ["metrics", "profiler"]
