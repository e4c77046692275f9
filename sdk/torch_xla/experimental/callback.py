from localneuron.frontends.torch.xla.callbacks import on_ready_callback, on_ready_event

__all__ = ["on_ready_callback", "on_ready_event"]
