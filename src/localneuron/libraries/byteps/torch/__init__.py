"""`byteps.torch`: the PyTorch binding, for tensors on the CPU and on `xla`."""
