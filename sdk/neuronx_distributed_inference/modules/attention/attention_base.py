from localneuron.libraries.nxdi.attention import NeuronAttentionBase, NeuronAttentionBaseOutput

__all__ = ["NeuronAttentionBase", "NeuronAttentionBaseOutput"]
