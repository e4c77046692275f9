"""Mllama's configs, and the sizes of its decoder and its vision encoder."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from localneuron.libraries.decoder import checkpoints
from localneuron.libraries.decoder.config import DecoderConfig, Family, read_config
from localneuron.libraries.nxdi.inference_config import InferenceConfig
from localneuron.libraries.nxdi.neuron_config import ConfigError, NeuronConfig

_OF_DECODER = """
    hidden_act hidden_size intermediate_size max_position_embeddings num_attention_heads num_hidden_layers
    num_key_value_heads rms_norm_eps vocab_size
""".split()
_OF_ROPE = "rope_parameters", "rope_scaling", "rope_theta"
_REQUIRED = {
    "text_config": [*_OF_DECODER, "cross_attention_layers"],
    "vision_config": """
        attention_heads hidden_act hidden_size image_size intermediate_layers_indices intermediate_size
        max_num_tiles norm_eps num_channels num_global_layers num_hidden_layers patch_size
        supported_aspect_ratios
    """.split(),
}
# `learns_positions` leaves out RoPE.
_ENCODER = Family(is_gated=False, has_layer_norm=True, learns_positions=True)


class MultimodalVisionNeuronConfig(NeuronConfig):
    def __init__(self, skip_vision: bool = False, **kwargs: Any) -> None:
        self.skip_vision = skip_vision
        super().__init__(**kwargs)


class MllamaInferenceConfig(InferenceConfig):
    @classmethod
    def get_neuron_config_cls(cls) -> type[NeuronConfig]:
        return MultimodalVisionNeuronConfig

    def get_required_attributes(self) -> list[str]:
        return list(_REQUIRED)

    def validate_config(self) -> None:
        super().validate_config()
        for part, names in _REQUIRED.items():
            given = getattr(self, part)
            table = given if isinstance(given, Mapping) else vars(given)
            if missing := [f"{part}.{name}" for name in names if name not in table]:
                raise ConfigError(f"Config must define {missing}", cause="Mllama requires them")
            setattr(self, part, SimpleNamespace(**table))
        for name in ("bos_token_id", "eos_token_id", "pad_token_id", "hidden_size", "vocab_size"):
            if getattr(self, name, None) is None:
                setattr(self, name, getattr(self.text_config, name, None))


def cross_layers(config: InferenceConfig) -> list[int]:
    """Return the places of the cross-attention layers among all of the decoder's."""
    text = config.text_config
    return [number for number in range(text.num_hidden_layers) if number in text.cross_attention_layers]


def decoder_sizes(config: InferenceConfig) -> DecoderConfig:
    """Describe the Llama that is left without the cross-attention layers."""
    table = {name: x for name, x in vars(config.text_config).items() if name in (*_OF_DECODER, *_OF_ROPE)}
    table["num_hidden_layers"] -= len(cross_layers(config))
    checkpoints.check_exact(sizes := read_config({**table, "model_type": "llama"}))
    return sizes


def encoder_sizes(vision: Any) -> DecoderConfig:
    sizes = DecoderConfig(
        _ENCODER,
        layers=vision.num_hidden_layers,
        width=vision.hidden_size,
        heads=vision.attention_heads,
        kv_heads=vision.attention_heads,
        head_size=vision.hidden_size // vision.attention_heads,
        mlp_width=vision.intermediate_size,
        vocabulary=0,
        positions=None,
        is_tied=False,
        norm_epsilon=vision.norm_eps,
        activation=vision.hidden_act,
        has_mlp_biases=True,
    )
    checkpoints.check_exact(sizes)
    return sizes


def tile_tokens(vision: Any) -> int:
    """Return the number of a tile's patches, plus its class token."""
    return (vision.image_size // vision.patch_size) ** 2 + 1


def pixel_shape(vision: Any) -> tuple[int, ...]:
    return vision.max_num_tiles, vision.num_channels, vision.image_size, vision.image_size
