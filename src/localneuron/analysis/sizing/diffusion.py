"""The parts of a diffusers pipeline on meta tensors, with inputs from their signatures and configs."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from localneuron.analysis.sizing import configs
from localneuron.analysis.sizing.job import Job
from localneuron.analysis.sizing.traced import Part, Traced
from localneuron.errors import InputError
from localneuron.libraries import extras

_DEFAULT_STEPS, _LATENT_SCALE, _DEFAULT_LATENTS = 50, 8, 128
_PROMPT_TOKENS, _LONG_PROMPT_TOKENS = 77, 512  # The second is for a text encoder without a limit of its own.
_DENOISERS = "unet", "transformer"

Reader = Callable[[str], tuple[Mapping[str, Any], str]]


def _built(table: Mapping[str, Any], name: Any, subject: str, dtype: torch.dtype) -> Any:
    try:
        diffusers = extras.require("diffusers", "diffusers")
    except ImportError as error:
        raise InputError("Cannot size a diffusers model", cause=str(error)) from None
    with configs.asking_transformers(subject, "diffusers cannot build it"), torch.device("meta"):
        kind: Any = getattr(diffusers, str(name), None)
        if diffusers.ModelMixin not in getattr(kind, "__mro__", ()):
            raise InputError(
                subject, cause=f"diffusers has no model {name!r:.80}, and a model's own code is never run"
            )
        return torch.nn.Module.to(kind.from_config(configs.checked(table, subject)), dtype).eval()


def _denoiser_inputs(model: Any, side: int, tokens: int, dtype: torch.dtype, images: int) -> dict[str, Any]:
    config, takes = model.config, inspect.signature(model.forward).parameters
    text_keys = "joint_attention_dim", "caption_channels", "cross_attention_dim"
    text = next(filter(None, map(config.get, text_keys)), None)
    # Guidance runs each image with and without its prompt, unless it was distilled into the model.
    batch = images * (2 if text and "guidance" not in takes else 1)

    def floats(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    is_packed = "img_ids" in takes  # Each token is then a patch of 2 x 2 latents.
    latents = (
        floats(batch, side**2 // 4, config.in_channels)
        if is_packed
        else floats(batch, config.in_channels, side, side)
    )
    inputs: dict[str, Any] = {next(iter(takes)): latents, "timestep": floats(batch)}
    if text:
        inputs["encoder_hidden_states"] = floats(batch, tokens, text if isinstance(text, int) else text[0])
    if pooled := config.get("pooled_projection_dim"):
        inputs["pooled_projections"] = floats(batch, pooled)
    if is_packed:
        inputs |= {"img_ids": floats(side**2 // 4, 3), "txt_ids": floats(tokens, 3)}
    if config.get("guidance_embeds"):
        inputs["guidance"] = floats(batch)
    if config.get("addition_embed_type") == "text_time":
        width = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        inputs["added_cond_kwargs"] = {"text_embeds": floats(batch, width), "time_ids": floats(batch, 6)}
    elif getattr(model, "use_additional_conditions", False):
        inputs["added_cond_kwargs"] = {"resolution": floats(batch, 2), "aspect_ratio": floats(batch, 1)}
    elif not text and (config.get("num_embeds_ada_norm") or config.get("num_class_embeds")):
        inputs["class_labels"] = floats(batch).long()
    return {name: value for name, value in inputs.items() if name in takes}


def _one_input(name: str, shape: tuple[int, ...], dtype: torch.dtype, batch: int) -> dict[str, Any]:
    return {name: torch.empty(batch, *shape, dtype=dtype, device="meta")}


def pipeline(index: Mapping[str, Any], subject: str, read: Reader, job: Job, dtype: torch.dtype) -> Traced:
    """Build a pipeline from its `model_index.json`, or a denoiser alone from its config."""
    listed = {
        name: x
        for name, x in index.items()
        if isinstance(x, list) and len(x) == 2 and x[0] in ("diffusers", "transformers")
    }
    parts, models, tokens = [], {}, job.prompt_len or job.seq_len or 0
    for name, (library, kind) in listed.items():
        if library == "diffusers" and name in (*_DENOISERS, "vae"):
            table, where = read(name)
            models[name] = _built(table, kind, where, dtype)
        elif name.startswith("text_encoder"):
            table, where = read(name)
            config = configs.config_of({**table, "architectures": [kind]}, where)[0]
            model = configs.build(configs.named_class({"architectures": [kind]}), config, where, dtype)
            limit = getattr(config, "max_position_embeddings", _LONG_PROMPT_TOKENS)
            length = min(job.prompt_len or job.seq_len or _LONG_PROMPT_TOKENS, limit)
            parts.append(Part(name, model, partial(_one_input, "input_ids", (length,), torch.int64)))
            tokens = max(tokens, length)
    if not listed:
        models["unet"] = _built(index, index["_class_name"], subject, dtype)
    name = next((name for name in _DENOISERS if name in models), "")
    if not name or "timestep" not in inspect.signature(models[name].forward).parameters:
        raise InputError(
            subject, cause="it has no UNet or transformer that denoises", fix="Name the whole pipeline."
        )
    denoiser, vae = models[name], models.get("vae")
    is_latent = vae or denoiser.config.get("in_channels") != 3
    scale = (
        2 ** (len(vae.config.get("block_out_channels", [0] * 4)) - 1)
        if vae
        else _LATENT_SCALE
        if is_latent
        else 1
    )
    own = denoiser.config.get("sample_size")
    side = (
        max(job.image_size // scale, 1)
        if job.image_size
        else own
        if isinstance(own, int)
        else _DEFAULT_LATENTS
    )
    steps = job.steps or _DEFAULT_STEPS
    parts.append(
        Part(
            type(denoiser).__name__,
            denoiser,
            partial(_denoiser_inputs, denoiser, side, tokens or _PROMPT_TOKENS, dtype),
            steps,
        )
    )
    if vae:
        latents = partial(
            _one_input,
            next(iter(inspect.signature(vae.decode).parameters)),
            (vae.config.get("latent_channels", 4), side, side),
            dtype,
        )
        parts.append(Part("vae", vae, latents, method="decode"))
    notes = () if listed else ("This is the denoiser alone, without a text encoder or a VAE.",)
    return Traced(
        str(index["_class_name"]),
        parts,
        f"{side * scale} x {side * scale} pixels in {steps} steps",
        "images",
        notes=notes,
    )
