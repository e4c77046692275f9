from localneuron.frontends.torch.xla import legacy as _legacy

__getattr__ = _legacy.on_first_use(__name__, "test_utils")
