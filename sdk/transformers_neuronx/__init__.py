from localneuron.frontends import support as _support
from localneuron.libraries.tnx.config import (
    GQA,
    ContinuousBatchingConfig,
    GenerationConfig,
    KVCacheQuantizationConfig,
    Layout,
    NeuronConfig,
    QuantizationConfig,
)
from localneuron.libraries.tnx.models import (
    BloomForSampling,
    GPT2ForSampling,
    GPT2ForSamplingWithContextBroadcasting,
    GPTJForSampling,
    GPTNeoXForSampling,
    HuggingFaceGenerationModelAdapter,
    LlamaForSampling,
    MistralForSampling,
    MixtralForSampling,
    NeuronAutoModelForCausalLM,
    OPTForSampling,
)
from localneuron.targets import releases as _releases

__all__ = [
    "GQA",
    "BloomForSampling",
    "ContinuousBatchingConfig",
    "GPT2ForSampling",
    "GPT2ForSamplingWithContextBroadcasting",
    "GPTJForSampling",
    "GPTNeoXForSampling",
    "GenerationConfig",
    "HuggingFaceGenerationModelAdapter",
    "KVCacheQuantizationConfig",
    "Layout",
    "LlamaForSampling",
    "MistralForSampling",
    "MixtralForSampling",
    "NeuronAutoModelForCausalLM",
    "NeuronConfig",
    "OPTForSampling",
    "QuantizationConfig",
    "__version__",
]

__version__ = _releases.selected().transformers_neuronx

_support.note_use("transformers-neuronx")
