"""BytePS: a scheduler, servers that add tensors, and workers. Only `torch/` imports PyTorch."""
