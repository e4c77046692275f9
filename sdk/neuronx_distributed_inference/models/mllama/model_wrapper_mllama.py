from localneuron.libraries.nxdi.mllama.causal_lm import ModelWrapperMllama
from localneuron.libraries.nxdi.mllama.inputs import NUM_IMAGE_PER_PROMPT

__all__ = ["NUM_IMAGE_PER_PROMPT", "ModelWrapperMllama"]
