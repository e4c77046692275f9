"""Make Mllama's inputs from images and prompts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from localneuron.files.writing import FilePath
from localneuron.libraries import extras
from localneuron.libraries.nxdi.inference_config import InferenceConfig
from localneuron.libraries.nxdi.mllama.config import pixel_shape
from localneuron.libraries.nxdi.wrapper import invalid_inputs

NUM_IMAGE_PER_PROMPT = 1


def add_instruct(prompt: str, has_image: Tensor) -> str:
    """Put a prompt in Llama 3.2's chat template."""
    question = f"{'<|image|>' if has_image[0] else ''}{prompt}<|eot_id|>"
    user, assistant = (f"<|start_header_id|>{role}<|end_header_id|>\n\n" for role in ("user", "assistant"))
    return f"<|begin_of_text|>{user}{question}{assistant}"


def create_vision_mask(input_ids: Tensor, vision_token: int) -> Tensor:
    """Return [batch, 1, 2]: where each prompt's image token is, and -1 for "to the end"."""
    is_image = input_ids == vision_token
    if is_image.sum(1).max() > NUM_IMAGE_PER_PROMPT:
        raise invalid_inputs(
            f"the prompts have {is_image.sum(1).tolist()} images, and each takes at most one"
        )
    first = is_image.int().argmax(1)
    return torch.stack([first, torch.full_like(first, -1)], 1)[:, None]


def get_image(image_path: FilePath) -> Any:
    with extras.require("PIL.Image").open(image_path) as image:
        return image.convert("RGB")


def get_image_tensors(
    config: InferenceConfig, batch_images: Sequence[Sequence[Any]], is_for_context_encoding: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `pixel_values`, `aspect_ratios`, `num_chunks` and `has_image`, given each prompt's images."""
    vision, settings, count = config.vision_config, config.neuron_config, len(batch_images)
    if (most := max(map(len, batch_images))) > NUM_IMAGE_PER_PROMPT:
        raise invalid_inputs(f"a prompt has {most} images, and each takes at most one")
    pixels = torch.zeros(count, 1, *pixel_shape(vision), dtype=settings.torch_dtype)
    ratios = torch.ones(count, 1, 2, dtype=torch.int32)
    has_image = torch.tensor([0 if settings.skip_vision else len(own) for own in batch_images]).int()
    for row in has_image.nonzero()[:, 0].tolist():
        tiled = _processor(vision)([list(batch_images[row])], return_tensors="pt")
        pixels[row] = tiled["pixel_values"][0]
        ratios[row] = torch.tensor(vision.supported_aspect_ratios[int(tiled["aspect_ratio_ids"]) - 1])
    if not (most or is_for_context_encoding):
        pixels = torch.zeros(count, dtype=torch.int32)
    return pixels, ratios, ratios.prod(2).int() * has_image[:, None], has_image


def _processor(vision: Any) -> Any:
    hf, constants = extras.transformers(), extras.require("transformers.image_utils")
    # From transformers 5 on, the class of the plain name needs torchvision.
    processor = getattr(hf, "MllamaImageProcessorPil", None) or hf.MllamaImageProcessor
    return processor(
        size={"height": vision.image_size, "width": vision.image_size},
        max_image_tiles=vision.max_num_tiles,
        image_mean=constants.OPENAI_CLIP_MEAN,
        image_std=constants.OPENAI_CLIP_STD,
    )
