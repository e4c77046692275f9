from localneuron.libraries.nxd.experts import SharedExperts

__all__ = ["SharedExperts"]
