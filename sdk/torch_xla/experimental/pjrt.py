from localneuron.frontends.torch.training import legacy as _legacy

_legacy.check_import(__name__)
__getattr__ = _legacy.getattr_of(__name__)
