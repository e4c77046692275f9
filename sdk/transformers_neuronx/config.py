from localneuron.libraries.tnx.config import (
    GQA,
    ContinuousBatchingConfig,
    GenerationConfig,
    KVCacheQuantizationConfig,
    Layout,
    NeuronConfig,
    QuantizationConfig,
)

__all__ = [
    "GQA",
    "ContinuousBatchingConfig",
    "GenerationConfig",
    "KVCacheQuantizationConfig",
    "Layout",
    "NeuronConfig",
    "QuantizationConfig",
]
