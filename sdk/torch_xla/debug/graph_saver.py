from localneuron.frontends.torch.xla.debug.graphs import save_tensors_graph

__all__ = ["save_tensors_graph"]
