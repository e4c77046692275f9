from localneuron.frontends.torch.training.debug.graphs import save_tensors_graph

__all__ = ["save_tensors_graph"]
