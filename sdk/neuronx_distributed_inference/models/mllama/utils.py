from localneuron.libraries.nxdi.unbuilt import add_instruct

__all__ = ["add_instruct"]
