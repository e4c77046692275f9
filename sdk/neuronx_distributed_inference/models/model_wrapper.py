from localneuron.libraries.nxdi.wrapper import (
    CONTEXT_ENCODING_MODEL_TAG,
    FUSED_SPECULATION_MODEL_TAG,
    SPECULATION_MODEL_TAG,
    TOKEN_GENERATION_MODEL_TAG,
    DecoderModelInstance,
    ModelWrapper,
)

__all__ = [
    "CONTEXT_ENCODING_MODEL_TAG",
    "FUSED_SPECULATION_MODEL_TAG",
    "SPECULATION_MODEL_TAG",
    "TOKEN_GENERATION_MODEL_TAG",
    "DecoderModelInstance",
    "ModelWrapper",
]
