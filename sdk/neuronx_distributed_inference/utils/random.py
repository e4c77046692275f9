from localneuron.libraries.nxdi.helpers import set_random_seed

__all__ = ["set_random_seed"]
