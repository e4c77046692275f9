from localneuron.libraries.nxdi.helpers import initialize_moe_module

__all__ = ["initialize_moe_module"]
