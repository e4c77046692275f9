from localneuron.frontends.torch.xla.unbuilt import extract_compiled_graph

__all__ = ["extract_compiled_graph"]
