from localneuron.libraries.nxdi.helpers import initialize_moe_module_v2 as initialize_moe_module

__all__ = ["initialize_moe_module"]
