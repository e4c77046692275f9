from localneuron.frontends.torch.xla.graph_dumps import save_tensors_graph

__all__ = ["save_tensors_graph"]
