"""The names of NxD Core, NxD Training and NeMo that are not built. Using one raises an error."""

from typing import NoReturn

from localneuron import differences
from localneuron.frontends.torch.xla.unbuilt import unbuilt, unbuilt_class
from localneuron.libraries.extras import UnbuiltImportError

differences.NotBuilt("NxD's `NeuronHooksCallback`, and a `tracer_cls` of your own")

NeuronHooksCallback = unbuilt_class("NeuronHooksCallback", "turn the script's dump of activations off")

_TRACER = 'NxDPPModel has a tracer of its own, and its tracer_cls takes only "hf" or "torch"'

HFTracerWrapper = unbuilt_class("HFTracerWrapper", _TRACER)
NxDTracer = unbuilt_class("NxDTracer", _TRACER)
analyze_shared_weights_across_stages = unbuilt("analyze_shared_weights_across_stages", _TRACER)
trace_model = unbuilt("trace_model", _TRACER)

differences.NotBuilt("NxD's groups for shared KV heads and for a draft model")

get_kv_shared_group = unbuilt("get_kv_shared_group", "flash decoding is not built")
initialize_speculative_draft_group = unbuilt(
    "initialize_speculative_draft_group", "a draft model uses the target's tensor-parallel group"
)


differences.NotBuilt("NeMo Megatron", "The import raises, and names the YAML launcher.")
differences.NotBuilt("NxD Training's Lightning modules, such as `BaseModelModule` and `BaseDataModule`")


def refuse_nemo() -> NoReturn:
    raise UnbuiltImportError(
        "NeMo Megatron for Neuron is not built",
        cause="NxD Training is its successor, and takes nearly the same settings",
        fix="Move them to its YAML file, and run: python -m neuronx_distributed_training FILE.",
    )


_USE_YAML = (
    "only YAML files run, with python -m neuronx_distributed_training FILE. "
    "For a model or data of your own, use neuronx_distributed.lightning"
)

BaseDataModule = unbuilt_class("BaseDataModule", _USE_YAML)
BaseModelModule = unbuilt_class("BaseModelModule", _USE_YAML)
HFDataModule = unbuilt_class("HFDataModule", _USE_YAML)
HFLLamaModule = unbuilt_class("HFLLamaModule", _USE_YAML)
