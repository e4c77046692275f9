from localneuron.libraries.nxdi.wrapper import generate_buckets

__all__ = ["generate_buckets"]
