"""NxD Core: tensor, pipeline and data parallelism for PyTorch modules."""
