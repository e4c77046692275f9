from localneuron.frontends.torch.xla.steps import on_ready_callback, on_ready_event

__all__ = ["on_ready_callback", "on_ready_event"]
