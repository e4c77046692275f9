from localneuron.frontends.torch.unbuilt import nki_jit, set_unload_prior_neuron_models_mode

__all__ = ["nki_jit", "set_unload_prior_neuron_models_mode"]
