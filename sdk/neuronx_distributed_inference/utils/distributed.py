from localneuron.libraries.nxdi.helpers import get_tp_group

__all__ = ["get_tp_group"]
