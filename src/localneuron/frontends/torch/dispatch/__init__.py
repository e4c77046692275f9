"""The kernels of the `xla` device: what happens when PyTorch dispatches an operator to it."""
