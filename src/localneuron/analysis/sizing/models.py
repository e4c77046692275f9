"""Build whatever model a config describes: a language model, an encoder or a diffusion pipeline."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from localneuron.analysis.sizing import configs, diffusion, encoders, probe, sources
from localneuron.analysis.sizing.job import Job
from localneuron.analysis.sizing.quantization import checkpoint_of
from localneuron.analysis.sizing.structure import Structure
from localneuron.analysis.sizing.traced import Traced
from localneuron.errors import InputError, NotBuiltError


def model_for(
    source: Any, table: Mapping[str, Any], subject: str, job: Job, dtype: torch.dtype
) -> Structure | Traced:
    is_diffusion = "_class_name" in table and "model_type" not in table
    if not is_diffusion:
        config, notes = configs.config_of(table, subject)
        if kind := configs.generator_class(config):
            job.refuse(["steps"], "it is for diffusion models")
            model = probe.structure_of(kind, config, checkpoint_of(table, subject), subject, notes)
            if not model.vision:
                job.refuse(["images", "image_size"], "the config describes no vision transformer")
            return model
    if job.training:
        fix = "Run the training script under `localneuron check --dry`."
        raise NotBuiltError(
            "Cannot size this model's training", cause="`size` trains only language models", fix=fix
        )
    job.refuse(
        ["images", "max_tpot", "prefill_batch", "buckets", "stack"],
        "this model does not generate text token by token",
    )
    if is_diffusion:
        return diffusion.pipeline(table, subject, partial(sources.read_part, source), job, dtype)
    job.refuse(["steps"], "it is for diffusion models")
    return encoders.encoder(table, config, subject, job, dtype, notes)


def read_model(source: Any) -> Structure:
    """Read a language model from a folder, a file, a name on the hub, a dict or a config object."""
    table, subject = sources.read(source)
    model = model_for(source, table, subject, Job().checked(), torch.bfloat16)
    if not isinstance(model, Structure):
        raise InputError(subject, cause="it is no language model")
    return model
