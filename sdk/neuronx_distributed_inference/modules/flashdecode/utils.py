from localneuron.libraries.nxdi.helpers import calculate_num_cores_per_group

__all__ = ["calculate_num_cores_per_group"]
