from localneuron.libraries.nxdi.attention import (
    NeuronAttentionBase,
    NeuronAttentionBaseOutput,
    QKNormPlacement,
)

__all__ = ["NeuronAttentionBase", "NeuronAttentionBaseOutput", "QKNormPlacement"]
