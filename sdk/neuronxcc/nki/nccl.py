from localneuron.frontends.nki.collectives import all_reduce

__all__ = ["all_reduce"]
