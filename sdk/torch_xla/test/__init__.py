from localneuron.frontends.torch.xla import deprecation as _deprecation

__getattr__ = _deprecation.on_first_use(__name__, "test_utils")
