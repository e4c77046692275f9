from localneuron.frontends.torch.xla.unsupported import extract_compiled_graph

__all__ = ["extract_compiled_graph"]
