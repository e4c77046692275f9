"""Names that NxD's example models import at the top, and use only when an option asks for them."""

from localneuron.frontends.torch.unbuilt import unbuilt_class

NeuronHooksCallback = unbuilt_class("NeuronHooksCallback", "turn the script's dump of activations off")
