from localneuron.libraries.nxdi.unbuilt import initialize_moe_module

__all__ = ["initialize_moe_module"]
