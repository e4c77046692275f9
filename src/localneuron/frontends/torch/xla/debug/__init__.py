"""`torch_xla.debug`: compare the tensors and the metrics of two runs, and look at pending graphs."""
