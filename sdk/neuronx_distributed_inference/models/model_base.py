from localneuron.libraries.nxdi.base_model import NeuronBaseModel
from localneuron.libraries.nxdi.causal_lm import NeuronBaseForCausalLM
from localneuron.libraries.nxdi.fused_speculation import NeuronFusedSpecModel

__all__ = ["NeuronBaseForCausalLM", "NeuronBaseModel", "NeuronFusedSpecModel"]
