from localneuron.libraries.nxdi.experts import initialize_moe_module

__all__ = ["initialize_moe_module"]
