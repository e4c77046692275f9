"""`NeuronMllamaForCausalLM`: check a call's images, and pass them to the graphs."""

from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.files.writing import FilePath
from localneuron.libraries import extras, options
from localneuron.libraries.decoder.rotary import scaling_kind
from localneuron.libraries.nxdi.causal_lm import NeuronBaseForCausalLM
from localneuron.libraries.nxdi.features import UnsupportedError
from localneuron.libraries.nxdi.inference_config import InferenceConfig
from localneuron.libraries.nxdi.mllama.config import (
    MllamaInferenceConfig,
    MultimodalVisionNeuronConfig,
    decoder_sizes,
    pixel_shape,
)
from localneuron.libraries.nxdi.mllama.inputs import get_image_tensors
from localneuron.libraries.nxdi.mllama.model import NeuronMllamaModel, from_hugging_face
from localneuron.libraries.nxdi.neuron_config import invalid
from localneuron.libraries.nxdi.wrapper import ModelWrapper, invalid_inputs
from localneuron.libraries.sharded.builder import State

_MOST_UNREPLICATED = 8  # Above this degree, the image's key-value heads are copied once for each 8 cores.

_UNBUILT = differences.NotBuilt(
    "Mllama with `kv_cache_quant` or dynamic rope scaling",
    "Its cache of the image's keys has one type, and rotary frequencies are fixed. Leave them out.",
)
_UNSUPPORTED = differences.Refusal(
    "NxD Inference's Mllama takes no quantised weights, LoRA, paged KV cache or context parallelism, and its "
    "cross-attention pads no heads. The wording is ours.",
    "real library",
    raises=UnsupportedError,
)
differences.Matched(
    "With an image, Mllama's logits are not transformers 5's. Tokens before the image skip cross-attention, "
    "`intermediate_layers_indices` picks the layers' inputs, and decode attends to the blank tiles too.",
    "real library",
)


class ModelWrapperMllama(ModelWrapper):
    def blank_extras(self) -> list[Tensor]:
        settings = self.neuron_config
        batch = settings.batch_size
        spans = torch.zeros(batch, 2, dtype=torch.int32)
        if settings.skip_vision or not settings.is_prefill_stage:
            return [spans]
        pixels = torch.zeros(batch, *pixel_shape(self.config.vision_config), dtype=settings.torch_dtype)
        return [spans, pixels, *(torch.ones(batch, dtype=torch.int32) for _ in range(2))]


class NeuronMllamaForCausalLM(NeuronBaseForCausalLM):
    _model_cls = NeuronMllamaModel
    extra_keywords = "pixel_values", "aspect_ratios", "num_chunks", "has_image", "vision_mask"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # For each row of the KV cache: the first position that sees its image, and how many tiles that has.
        self._spans = torch.zeros(self.neuron_config.kv_cache_batch_size, 2, dtype=torch.long)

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
        for name, is_set in {
            "quantized weights": settings.has_quantized_weights,
            "lora_config": settings.lora_config,
            "is_block_kv_layout": settings.is_block_kv_layout,
            "cp_degree": settings.cp_degree > 1,
        }.items():
            if is_set:
                raise _UNSUPPORTED.error(f"Mllama does not support {name}", cause="NeuronConfig asks for it")
        _check_heads(config)
        options.refuse_set(
            _UNBUILT,
            "Mllama",
            kv_cache_quant=bool(settings.kv_cache_quant),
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
        first = span[:, 0, :1].long()  # The image is seen from there to the end, whatever the span's end.
        if mask is not None:  # The prompts' padding has been moved to the right.
            first = (mask.bool() & (torch.arange(mask.shape[1]) < first)).sum(1, keepdim=True)
        self._spans[rows] = torch.cat([first, tiles.long() * has_image.bool()[:, None]], 1)
        ratio_ids = torch.tensor([known.index(ratio) + 1 for ratio in ratios[:, 0].tolist()])
        return self._spans[rows], pixels[:, 0], ratio_ids, ratios[:, 0].prod(1)


def _check_heads(config: InferenceConfig) -> None:
    text, degree = config.text_config, config.neuron_config.tp_degree
    heads, kv_heads = text.num_attention_heads, text.num_key_value_heads

    def divides(degree: int) -> bool:
        copies = kv_heads * max(degree // _MOST_UNREPLICATED, 1)
        return heads % copies == 0 and copies % degree == 0

    if not (divides(degree) or config.neuron_config.skip_vision):
        _UNSUPPORTED.refuse(
            f"Mllama's cross-attention cannot be sharded for tp_degree={degree}",
            cause=f"it has {heads} heads and {kv_heads} key-value heads, and does not pad them",
            fix=f"Use one of {', '.join(map(str, filter(divides, range(1, heads + 1))))}.",
        )


def _checked(name: str, given: Any, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(given, Tensor) or given.shape != shape:
        found = list(given.shape) if isinstance(given, Tensor) else f"{given!r:.80}"
        raise invalid_inputs(
            f"{name} must be a tensor of {list(shape)}, and it is {found}",
            "Make the inputs with get_image_tensors and create_vision_mask, even for a prompt with no image.",
        )
    return given
