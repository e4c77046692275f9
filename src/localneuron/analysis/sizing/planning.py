"""`localneuron.size`: which instances hold a model, how fast, at what cost, and which to choose."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from localneuron.analysis.prices import PriceSource, instance_named, read_prices
from localneuron.analysis.sizing import models, sources
from localneuron.analysis.sizing.decoders import Decoders
from localneuron.analysis.sizing.job import Job
from localneuron.analysis.sizing.quantization import precision_named, stored_precision
from localneuron.analysis.sizing.rows import Sizing, priced
from localneuron.analysis.sizing.structure import Structure
from localneuron.analysis.sizing.traced import Traces
from localneuron.compiler.cost import Machine
from localneuron.errors import InputError
from localneuron.targets import releases
from localneuron.targets.chips import INF1
from localneuron.targets.instances import INSTANCE_TYPES, InstanceType


@dataclass(frozen=True)
class Plan:
    """The rows of a job, the best first, with what a report says about the model."""

    job: Job
    rows: list[Sizing]
    release: str
    dtype: str
    model_type: str
    parameters: int
    active_parameters: int
    work: str  # What one request or step is, in words.
    notes: list[str]  # On the model, and so on every row.

    @property
    def recommended(self) -> Sizing | None:
        return next((row for row in self.rows if row.recommended), None)


def _instances(named: Sequence[InstanceType], job: Job, is_decoder: bool) -> list[InstanceType]:
    def obstacle(instance: InstanceType) -> str:
        chip = instance.chip
        if is_decoder and not (chip.training_degrees if job.training else chip.serving_degrees):
            return f"Neuron's libraries do not {'train' if job.training else 'serve'} language models on it"
        if (job.nodes or 1) > 1 and not instance.joins_other_instances:
            return f"instances of this type cannot train together, and nodes is {job.nodes}"
        return ""

    for instance in filter(obstacle, named):
        raise InputError(f"Cannot size for {instance.name}", cause=obstacle(instance))
    targets = releases.selected().targets  # Inf1, whose rates are only assumed, has rows when it is named.
    return list(named) or [x for x in INSTANCE_TYPES.values() if x.target in targets and not obstacle(x)]


def _ranked(rows: Iterable[Sizing], job: Job) -> list[Sizing]:
    """Sort the rows, and mark the cheapest that meets the targets. One that needs no port is preferred."""

    def rank(row: Sizing) -> tuple:
        bill = (row.total_usd_per_hour or math.inf, row.instances_needed) if job.requests_per_second else ()
        # Once a load is served at the least cost, latency is worth more than spare throughput.
        latency = (row.loaded_tpot_ms or row.latency_ms,) if bill else ()
        return (
            not row.fits,
            bool(row.missed_targets),
            *bill,
            *latency,
            row.cost_per_million or math.inf,
            row.total_usd_per_hour or 0,
            -row.throughput / row.nodes,
        )

    ranked = sorted(rows, key=rank)
    good = [row for row in ranked if row.fits and not row.missed_targets]
    best = min(good, key=lambda row: (row.usd_per_hour is None, row.needs_a_port), default=None)
    return [replace(row, recommended=True) if row is best else row for row in ranked]


def _decoder_work(job: Job) -> str:
    if not job.training:
        return f"{job.prompt_len:,} tokens in and {job.output_len:,} out, of at most {job.seq_len:,}"
    parts = [
        f"LoRA of rank {job.lora_rank}" if job.lora_rank else "training all weights",
        f"{job.seq_len:,} tokens a sequence",
    ]
    parts += [
        f"recompute {job.recompute or 'selective'}",
        *([f"global batch {job.global_batch:,}"] if job.global_batch else []),
    ]
    return ", ".join(parts)


def plan(
    config: Any,
    job: Job,
    dtype: str | torch.dtype | None,
    instances: str | Iterable[str] | None,
    prices: PriceSource,
) -> Plan:
    asked, rates, release = (
        None if dtype is None else precision_named(dtype),
        read_prices(prices),
        releases.selected(),
    )
    named = [
        instance_named(name)
        for name in dict.fromkeys([instances] if isinstance(instances, str) else instances or ())
    ]
    for instance in named:
        releases.require_target(release, instance.target or INF1, instance.name)
    if job.training and asked and asked.is_quantized:
        raise InputError("Invalid dtype", cause=f"weights of {dtype} cannot be trained", fix="Use bf16.")
    model = models.model_for(config, *sources.read(config), job, asked.dtype if asked else torch.bfloat16)
    maker: Decoders | Traces
    notes = list(model.notes)
    if isinstance(model, Structure):
        precision = asked or stored_precision("" if job.training else model.quantization)
        maker, active = Decoders(model, job, precision, release), model.active_parameters
        work = _decoder_work(job)
        if model.positions and (job.seq_len or 0) > model.positions:
            notes.append(f"The model's config allows only {model.positions:,} positions.")
        if model.vision and not (maker.images or job.training):
            notes.append(
                "TTFT is for a prompt without images. Give --images to add the vision encoder's time."
            )
        if model.quantization and model.quantization != precision.name:
            notes.append(f"The checkpoint's {model.quantization} weights are counted as {precision.name}.")
    else:
        precision = asked or stored_precision("")
        if precision.is_quantized:
            raise InputError(
                "Invalid dtype", cause=f"only a language model's weights can be {dtype}", fix="Use bf16."
            )
        maker, active, work = Traces(model, job, release), model.parameters, model.work
    machines = map(Machine.of, _instances(named, job, isinstance(model, Structure)))
    rows = (
        priced(row, rates, job.requests_per_second, job.tokens)
        for machine in machines
        for row in maker.rows(machine)
    )
    ranked = [replace(row, warnings=[*row.warnings, *notes]) for row in _ranked(rows, job)]
    return Plan(
        job,
        ranked,
        release.full_name,
        precision.name,
        model.model_type,
        model.parameters,
        active,
        work,
        notes,
    )


def size(
    config: Any,
    batch_size: int | Sequence[int] | str | None = None,
    seq_len: int | None = None,
    dtype: str | torch.dtype | None = None,
    *,
    prompt_len: int | None = None,
    output_len: int | None = None,
    prefill_batch: int | None = None,
    stack: str | None = None,
    buckets: Sequence[int] | None = None,
    max_ttft: float | None = None,
    max_tpot: float | None = None,
    requests_per_second: float | None = None,
    training: bool = False,
    lora_rank: int | None = None,
    recompute: str | None = None,
    global_batch: int | None = None,
    nodes: int | None = None,
    tokens: float | None = None,
    image_size: int | None = None,
    steps: int | None = None,
    images: int | None = None,
    instances: str | Iterable[str] | None = None,
    prices: PriceSource = None,
) -> list[Sizing]:
    """Size a model on each instance type and tensor-parallel degree.

    The rows that fit and meet the targets come first, from the cheapest. One of them is `recommended`.

    Args:
        config: A Hugging Face config: a folder, a file, a name on the hub, a dict or a config object.
        batch_size: Sequences at once on one copy of the model, or in training the micro-batch. Several
            sizes, or "sweep", give a row for each. The default is 1, or a sweep if there is a target.
        seq_len: The longest sequence. The default is the prompt and the output together, or 2,048.
        dtype: bf16, fp16 or fp32; or int8, fp8 or mxfp4 for the weights alone. The default is the
            format of a quantised checkpoint, or else bf16.
        prompt_len: A request's input tokens. The default is what the output leaves of `seq_len`.
        output_len: Its output tokens. The default is what the prompt leaves, or an eighth of `seq_len`.
        prefill_batch: The prompts that are encoded at once. The default is 1.
        stack: The server, which decides how prompts are padded: "nxd-inference", "vllm-neuron",
            "optimum-neuron" or "transformers-neuronx". The default is one that has the model.
        buckets: The lengths that the server compiles. The default is the stack's.
        max_ttft: The longest TTFT, in ms. For a model that generates no text, the longest latency.
        max_tpot: The longest TPOT with a full batch, in ms.
        requests_per_second: The load to serve. Rows are then ranked by the hourly cost of serving it.
        training: Size for training with Adam and ZeRO-1. Each of the next five implies it.
        lora_rank: Train only LoRA adapters of this rank, on every projection of the layers.
        recompute: "none", "selective" (attention's scores, and the default) or "full" (every layer).
        global_batch: The sequences of one optimizer step.
        nodes: The instances that train together. The default is the fewest that hold the model.
        tokens: The tokens to train on, for which rows give hours and dollars.
        image_size: The side of an image, in pixels. The default is the config's.
        steps: The denoising steps of a diffusion pipeline. The default is 50.
        images: The images in each prompt of a vision-language model. Count their tokens in `prompt_len`.
        instances: The instance types to consider. The default is all of the release that can run the job.
        prices: "on-demand" or "reserved"; or US dollars an hour by instance type, or a file of them.
    """
    serving = prompt_len, output_len, prefill_batch, buckets, max_ttft, max_tpot, requests_per_second
    job = Job(
        batch_size,
        seq_len,
        *serving,
        training,
        lora_rank,
        recompute,
        global_batch,
        nodes,
        tokens,
        image_size,
        steps,
        images,
        stack,
    ).checked()
    return plan(config, job, dtype, instances, prices).rows
