"""Example inputs for a transformers model that is no decoder, from its signature and its config."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from localneuron.analysis.sizing import configs
from localneuron.analysis.sizing.job import MAX_LENGTH, Job
from localneuron.analysis.sizing.traced import Part, Traced
from localneuron.errors import InputError, NotBuiltError
from localneuron.libraries import extras

_DEFAULT_TOKENS, _DEFAULT_PIXELS, _AUDIO_SAMPLES = 128, 224, 160_000
_SWEEP = 1, 4, 16


def encoder(
    table: Mapping[str, Any], config: Any, subject: str, job: Job, dtype: torch.dtype, notes: list[str]
) -> Traced:
    kind = configs.named_class(table)
    # A checkpoint with a pre-training head is served for its embeddings, without that head.
    if kind is None or kind in (configs.class_for(config, task) for task in ("MASKED_LM", "PRETRAINING")):
        kind = extras.transformers().MODEL_MAPPING.get(type(config), kind)
    if kind is None:
        raise NotBuiltError(
            f"Cannot size a {config.model_type}", cause="transformers has no model for this config alone"
        )
    model = configs.build(kind[0] if isinstance(kind, tuple) else kind, config, subject, dtype)
    takes, text = inspect.signature(model.forward).parameters, config.get_text_config()
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    positions = getattr(text, "max_position_embeddings", None) or MAX_LENGTH
    tokens = job.seq_len or job.prompt_len or min(_DEFAULT_TOKENS, positions)
    if tokens > positions and "input_ids" in takes:
        raise InputError(
            "Invalid seq_len", cause=f"the model has only {positions:,} positions, not {tokens:,}"
        )
    side = job.image_size or getattr(vision, "image_size", None) or _DEFAULT_PIXELS
    pixels = tuple(side) if isinstance(side, list | tuple) else (side, side)
    shapes: dict[str, tuple[int, ...]] = {
        "input_ids": (tokens,),
        "attention_mask": (tokens,) if "input_ids" in takes else (),
        "decoder_input_ids": (job.output_len or tokens,),
        "pixel_values": (getattr(vision, "num_channels", 3), *pixels),
        "input_values": (job.seq_len or _AUDIO_SAMPLES,),
        "input_features": (
            getattr(config, "num_mel_bins", 80),
            2 * getattr(config, "max_source_positions", 1500),
        ),
    }
    shapes = {name: shape for name, shape in shapes.items() if name in takes and shape}
    if not shapes:
        fix = "Give the model and example inputs to localneuron.predict."
        raise NotBuiltError(
            f"Cannot size a {config.model_type}",
            cause=f"its input, {model.main_input_name}, has no shape in the config",
            fix=fix,
        )
    if config.is_encoder_decoder:
        notes = [
            *notes,
            "This is one pass of the encoder and the decoder. Generating token by token takes longer.",
        ]

    def inputs(batch: int) -> dict[str, Any]:
        types = {name: torch.int64 if name.endswith(("ids", "mask")) else dtype for name in shapes}
        return {
            name: torch.ones(batch, *shape, dtype=types[name], device="meta")
            for name, shape in shapes.items()
        }

    work = ", ".join(
        f"{name} of {' x '.join(map(str, shape))}"
        for name, shape in shapes.items()
        if name != "attention_mask"
    )
    part = Part(type(model).__name__, model, inputs)
    return Traced(
        config.model_type, [part], work, "samples", tokens * ("input_ids" in shapes), _SWEEP, tuple(notes)
    )
