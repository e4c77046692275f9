from localneuron.libraries.nxdi.mllama.inputs import (
    NUM_IMAGE_PER_PROMPT,
    add_instruct,
    create_vision_mask,
    get_image,
    get_image_tensors,
)

__all__ = ["NUM_IMAGE_PER_PROMPT", "add_instruct", "create_vision_mask", "get_image", "get_image_tensors"]
