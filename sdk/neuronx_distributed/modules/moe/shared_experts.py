from localneuron.libraries.nxd.unbuilt import SharedExperts

__all__ = ["SharedExperts"]
