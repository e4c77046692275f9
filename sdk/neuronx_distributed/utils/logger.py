from localneuron.libraries.nxd.utilities import get_logger

__all__ = ["get_logger"]
