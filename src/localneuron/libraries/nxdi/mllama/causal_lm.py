"""`NeuronMllamaForCausalLM`: check a call's images, and pass them to the graphs."""

from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.files.writing import FilePath
from localneuron.libraries import extras, options
from localneuron.libraries.decoder.rotary import scaling_kind
from localneuron.libraries.nxdi.causal_lm import NeuronBaseForCausalLM
from localneuron.libraries.nxdi.inference_config import InferenceConfig
from localneuron.libraries.nxdi.mllama.config import (
    MllamaInferenceConfig,
    MultimodalVisionNeuronConfig,
    decoder_sizes,
    pixel_shape,
)
from localneuron.libraries.nxdi.mllama.inputs import get_image_tensors
from localneuron.libraries.nxdi.mllama.model import NeuronMllamaModel, from_hugging_face
from localneuron.libraries.nxdi.neuron_config import LONGEST_SEQUENCE, invalid
from localneuron.libraries.nxdi.wrapper import ModelWrapper, invalid_inputs
from localneuron.libraries.sharded.builder import State

_UNBUILT_SETTINGS = "attention_dtype is_block_kv_layout kv_cache_quant lora_config quantized".split()

_UNBUILT = differences.NotBuilt(
    "Mllama with quantisation, LoRA, a paged KV cache, `attention_dtype` or dynamic rope scaling",
    "Mllama has layers and a cache of its own, which lack these.",
)
_OTHER_LOGITS = differences.DeviceFault(
    "With an image, NxD Inference's Mllama does not give transformers 5's logits. It follows Meta's code, in "
    "which tokens before the image do not attend to it, and `intermediate_layers_indices` picks the layers' "
    "inputs. We give transformers' logits.",
    "real library",
    fix="Compare the device's logits with those of Meta's implementation.",
)


class ModelWrapperMllama(ModelWrapper):
    def blank_extras(self) -> list[Tensor]:
        settings = self.neuron_config
        batch = settings.batch_size
        spans = torch.zeros(batch, 3, dtype=torch.int32)
        if settings.skip_vision or not settings.is_prefill_stage:
            return [spans]
        pixels = torch.zeros(batch, *pixel_shape(self.config.vision_config), dtype=settings.torch_dtype)
        return [spans, pixels, *(torch.ones(batch, dtype=torch.int32) for _ in range(2))]


class NeuronMllamaForCausalLM(NeuronBaseForCausalLM):
    _model_cls = NeuronMllamaModel
    extra_keywords = "pixel_values", "aspect_ratios", "num_chunks", "has_image", "vision_mask"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # For each row of the KV cache: which positions see its image, and how many tiles that has.
        self._spans = torch.zeros(self.neuron_config.kv_cache_batch_size, 3, dtype=torch.long)

    @classmethod
    def get_config_cls(cls) -> type[InferenceConfig]:
        return MllamaInferenceConfig

    def get_model_wrapper_cls(self) -> type[ModelWrapper]:
        return ModelWrapperMllama

    @classmethod
    def validate_config(cls, config: InferenceConfig) -> None:
        super().validate_config(config)
        settings = config.neuron_config
        if not isinstance(settings, MultimodalVisionNeuronConfig):
            raise invalid("Mllama needs a MultimodalVisionNeuronConfig")
        if settings.is_medusa or settings.speculation_length:
            raise invalid("Mllama takes no speculative decoding")
        if settings.logical_nc_config != 1:
            raise invalid("Mllama takes only logical_nc_config=1", "Use Trn1 or Inf2, or set it to 1.")
        options.refuse_set(
            _UNBUILT,
            "Mllama",
            **{name: bool(getattr(settings, name)) for name in _UNBUILT_SETTINGS},
            checkpoint=getattr(config, "checkpoint", "HF") != "HF",
            rope_scaling=scaling_kind(decoder_sizes(config).rope_scaling) == "dynamic",
        )

    @staticmethod
    def convert_hf_to_neuron_state_dict(state_dict: State, config: InferenceConfig) -> State:
        return from_hugging_face(state_dict, config)

    @staticmethod
    def load_hf_model(model_path: FilePath, **kwargs: Any) -> Any:
        return extras.transformers().MllamaForConditionalGeneration.from_pretrained(model_path, **kwargs)

    def example_extras(self) -> dict[str, Any]:
        count = self.neuron_config.batch_size
        blank = *get_image_tensors(self.config, [[]] * count), torch.tensor([[[0, -1]]] * count)
        return dict(zip(self.extra_keywords, blank, strict=True))

    def _extras(
        self, model: ModelWrapper, rows: Tensor, mask: Tensor | None, given: dict[str, Any]
    ) -> tuple[Tensor, ...]:
        if self.neuron_config.skip_vision or not model.neuron_config.is_prefill_stage:
            return (self._spans[rows],)
        vision = self.config.vision_config
        shapes = (1, *pixel_shape(vision)), (1, 2), (1,), (), (1, 2)
        pixels, ratios, tiles, has_image, span = (
            _checked(name, given[name], (len(rows), *shape))
            for name, shape in zip(self.extra_keywords, shapes, strict=True)
        )
        known = [list(ratio) for ratio in vision.supported_aspect_ratios]
        if unknown := [ratio for ratio in ratios[:, 0].tolist() if ratio not in known]:
            raise invalid_inputs(f"aspect_ratios holds {unknown[0]}, which is not among {known}")
        if (has_image.bool() & ((tiles[:, 0] < 1) | (tiles[:, 0] > vision.max_num_tiles))).any():
            raise invalid_inputs(f"num_chunks is {tiles.tolist()}, and must be 1 to {vision.max_num_tiles}")
        if has_image.any():
            _OTHER_LOGITS.report(
                "On the device, a prompt with an image gets other logits than these",
                cause="the real class follows Meta's implementation, and these are transformers'",
            )
        span = span[:, 0].long().masked_fill(span[:, 0] < 0, LONGEST_SEQUENCE)
        if mask is not None:  # The prompts' padding has been moved to the right.
            is_moved = (mask == 0) & (mask.flip(1).cumsum(1).flip(1) > 0)
            span = span - (is_moved[:, None] & (torch.arange(mask.shape[1]) < span[..., None])).sum(2)
        self._spans[rows] = torch.cat([span, tiles.long() * has_image.bool()[:, None]], 1)
        ratio_ids = torch.tensor([known.index(ratio) + 1 for ratio in ratios[:, 0].tolist()])
        return self._spans[rows], pixels[:, 0], ratio_ids, ratios[:, 0].prod(1)


def _checked(name: str, given: Any, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(given, Tensor) or given.shape != shape:
        found = list(given.shape) if isinstance(given, Tensor) else f"{given!r:.80}"
        raise invalid_inputs(
            f"{name} must be a tensor of {list(shape)}, and it is {found}",
            "Make the inputs with get_image_tensors and create_vision_mask, even for a prompt with no image.",
        )
    return given
