from localneuron.libraries.nxdi.sampling import Sampler, prepare_sampling_params, validate_sampling_params

__all__ = ["Sampler", "prepare_sampling_params", "validate_sampling_params"]
