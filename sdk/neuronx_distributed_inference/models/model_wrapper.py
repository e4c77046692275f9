from localneuron.libraries.nxdi.wrapper import (
    CONTEXT_ENCODING_MODEL_TAG,
    FUSED_SPECULATION_MODEL_TAG,
    MEDUSA_MODEL_TAG,
    SPECULATION_MODEL_TAG,
    TOKEN_GENERATION_MODEL_TAG,
    DecoderModelInstance,
    ModelWrapper,
)
from localneuron.libraries.nxdi.wrapper import DecoderModelInstance as EncoderModelInstance

__all__ = [
    "CONTEXT_ENCODING_MODEL_TAG",
    "FUSED_SPECULATION_MODEL_TAG",
    "MEDUSA_MODEL_TAG",
    "SPECULATION_MODEL_TAG",
    "TOKEN_GENERATION_MODEL_TAG",
    "DecoderModelInstance",
    "EncoderModelInstance",
    "ModelWrapper",
]
