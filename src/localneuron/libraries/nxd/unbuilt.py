"""Names that NxD's example models import at the top, and use only when an option asks for them."""

from localneuron import differences
from localneuron.frontends.torch.xla.unbuilt import unbuilt, unbuilt_class

differences.NotBuilt("NxD's `NeuronHooksCallback`, and a `tracer_cls` of your own")

NeuronHooksCallback = unbuilt_class("NeuronHooksCallback", "turn the script's dump of activations off")

_TRACER = 'NxDPPModel has a tracer of its own, and its tracer_cls takes only "hf" or "torch"'

HFTracerWrapper = unbuilt_class("HFTracerWrapper", _TRACER)
NxDTracer = unbuilt_class("NxDTracer", _TRACER)
analyze_shared_weights_across_stages = unbuilt("analyze_shared_weights_across_stages", _TRACER)
