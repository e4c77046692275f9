"""The names of NxD Core, NxD Training and NeMo that are not built. Using one raises an error."""

from typing import NoReturn

from localneuron import differences
from localneuron.frontends.torch.xla.unbuilt import unbuilt, unbuilt_class
from localneuron.libraries.extras import UnbuiltImportError

differences.NotBuilt(
    "NxD's `NeuronHooksCallback`, and a direct call of `pipeline.trace.trace_model`",
    "The callback only dumps activations for debugging, and `NxDPPModel` traces the model by itself.",
)

NeuronHooksCallback = unbuilt_class("NeuronHooksCallback", "turn the script's dump of activations off")

trace_model = unbuilt("trace_model", "NxDPPModel traces the model by itself")

differences.NotBuilt(
    "NxD's groups for shared KV heads and for a draft model",
    "Flash decoding is not emulated, and a draft model uses the target's tensor-parallel group.",
)

get_kv_shared_group = unbuilt("get_kv_shared_group", "flash decoding is not built")
initialize_speculative_draft_group = unbuilt(
    "initialize_speculative_draft_group", "a draft model uses the target's tensor-parallel group"
)


differences.NotBuilt(
    "NeMo Megatron",
    "NxD Training is its successor. The import raises, and names the YAML launcher.",
)
differences.NotBuilt(
    "NxD Training's Lightning modules, such as `BaseModelModule` and `BaseDataModule`",
    "The YAML launcher has a training loop of its own. For your own model or data, use "
    "`neuronx_distributed.lightning`.",
)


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
