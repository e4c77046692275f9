from localneuron.libraries.tnx.models import NeuronAutoModelForCausalLM

__all__ = ["NeuronAutoModelForCausalLM"]
