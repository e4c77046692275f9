"""The lazy `xla` device: tensors that record a graph in place of computing."""
