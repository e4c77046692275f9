"""Names that NxD's example models import at the top, and use only when an option asks for them."""

from localneuron.frontends.torch.unbuilt import unbuilt, unbuilt_class

_EXPERTS = "of the mixtures of experts, only NxD Inference's Mixtral is"
_CONVOLUTIONS = "of the parallel layers, only linear ones and embeddings are"

nki_ring_attn_func = unbuilt("nki_ring_attn_func", "turn the model's option for this kernel off")

ExpertMLPs = unbuilt_class("ExpertMLPs", _EXPERTS)
MoE = unbuilt_class("MoE", _EXPERTS)
RouterSinkhorn = unbuilt_class("RouterSinkhorn", _EXPERTS)
RouterTopK = unbuilt_class("RouterTopK", _EXPERTS)
load_balancing_loss_func = unbuilt("load_balancing_loss_func", _EXPERTS)

InputChannelParallelConv2d = unbuilt_class("InputChannelParallelConv2d", _CONVOLUTIONS)
OutputChannelParallelConv2d = unbuilt_class("OutputChannelParallelConv2d", _CONVOLUTIONS)

NeuronHooksCallback = unbuilt_class("NeuronHooksCallback", "turn the script's dump of activations off")
