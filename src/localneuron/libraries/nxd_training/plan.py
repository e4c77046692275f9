"""The model, precision and parallelism that a config implies, checked before any worker starts."""

import math
import shlex
from dataclasses import dataclass, replace
from typing import Any

import torch

from localneuron import differences, settings
from localneuron.errors import DeviceError, warn
from localneuron.frontends.torch.xla.refusals import DeviceAssertionError
from localneuron.libraries import extras
from localneuron.libraries.decoder.checkpoints import check_exact
from localneuron.libraries.decoder.config import DecoderConfig, Family, read_config, read_table
from localneuron.libraries.decoder.fields import check_followed
from localneuron.libraries.nxd.attention import FLASH_TILE, RING_TILE
from localneuron.libraries.nxd_training import optimization
from localneuron.libraries.nxd_training.checkpoint_converter import Sharding
from localneuron.libraries.nxd_training.config import Config, invalid
from localneuron.libraries.nxd_training.mixture import Mixture, mixture_of
from localneuron.libraries.options import refuse_set

_DROPOUTS = "hidden_dropout", "attention_dropout", "ffn_dropout"
# Whether each has bf16 weights, fp32 master weights, fp32 sums of gradients, and stochastic rounding.
_PRECISIONS = {
    "fp32": (False, False, False, False),
    "bf16SR": (True, False, False, True),
    "mixed_precision": (True, True, True, False),
    "mixed_precisionSR": (True, True, True, True),
}

_NO_DROPOUT = differences.DeviceFault(
    "NxD Training's Llama ignores the `attention_dropout` of its config.json. We apply it.",
    "real library",
    fix="Set it to 0, or use model_source: megatron.",
)
_SIZES = differences.Refusal(
    "NxD Training needs a vocabulary and an MLP width that divide by the degree, and whole tiles of tokens "
    "for flash or ring attention. A plain run warns, so that a tiny model can prove a configuration.",
    "real library",
)
_OTHER_FAMILY = differences.NotBuilt(
    "In NxD Training, a `model_config` whose model is unlike Llama and Mixtral",
    "NxD Training would build a Llama from its fields. Train such a model with `neuronx_distributed`.",
)
_MEGATRON_OPTIONS = differences.Refusal(
    "NxD Training refuses `reset_attention_mask` on Megatron's data, and `fp16_lm_cross_entropy`.",
    "real library",
    fix="Set it to False.",
    raises=DeviceAssertionError,
)
_AUTOCAST = differences.Refusal(
    "NxD Training supports `precision.type: autocast` only for Hugging Face's Llama.",
    "manual",
    fix="Use mixed_precision.",
)
_MERGED_SHARDS = differences.NotBuilt(
    "`peft.merge_sharded_lora` of NxD Training",
    "An adapter is saved in each rank's file. The checkpoint converter merges it into the whole model.",
)
_SPLIT_ANSWERS = differences.DeviceFault(
    "With context parallelism, NxD Training's DPO and ORPO take each rank's part of an answer for the whole. "
    "We sum the parts.",
    "real library",
    fix="Use a context_parallel_size of 1.",
)
differences.Matched("With `precision.type: fp32`, the compiler casts nothing.", "real library")
differences.Matched(
    "With `bf16SR` or `xla_use_bf16`, the loss is in bf16 too, and in fp32 otherwise.", "real library"
)


@dataclass(frozen=True)
class Plan:
    config: Config
    decoder: DecoderConfig
    replicas: int
    dtype: torch.dtype
    has_master_weights: bool
    sums_in_fp32: bool
    rounds_stochastically: bool
    sft: Any
    peft: Any
    dpo: Any = None
    orpo: Any = None
    mixture: Mixture | None = None

    @property
    def resets_positions(self) -> bool:
        """Only learned positions restart with each document. As on the device, rotary ones do not."""
        data = self.config.data
        return data.reset_position_ids and self.decoder.family.learns_positions and not data.train_dir

    @property
    def microbatches(self) -> int:
        return self.config.data.global_batch_size // (self.config.data.micro_batch_size * self.replicas)

    @property
    def loss_dtype(self) -> torch.dtype:
        precision = self.config.precision
        is_all_narrow = precision.type == "bf16SR" or (precision.type == "manual" and precision.xla_use_bf16)
        return torch.bfloat16 if is_all_narrow else torch.float32

    @property
    def tokens(self) -> int:
        return self.config.data.seq_length or self.config.model.encoder_seq_length

    def environment(self) -> dict[str, str]:
        config = self.config
        flags = config.compiler_flags
        if config.precision.type in ("fp32", "autocast"):
            flags = flags or shlex.join(settings.CC_FLAGS.get())
            flags = flags if "--auto-cast" in flags else f"{flags} --auto-cast=none".strip()
        values = {
            settings.CC_FLAGS.name: flags,
            settings.COMPILE_CACHE_URL.name: config.compiler_cache_url,
            settings.RT_STOCHASTIC_ROUNDING.name: int(self.rounds_stochastically),
            settings.GRADIENT_BUCKET_MB.name: config.bucket_size_collectives,
            settings.RT_EXEC_TIMEOUT.name: config.neuron_rt_exec_timeout,
            settings.LOGICAL_NC_CONFIG.name: config.trainer.lnc,
        }
        return {name: str(value) for name, value in values.items() if value is not None}


def tokenizer_of(config: Config) -> Any:
    if not (name := config.data.tokenizer.type):
        raise invalid("data.tokenizer.type", "it is missing")
    try:
        return extras.transformers().AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise invalid(
            "data.tokenizer.type", f"{name} has no tokenizer: {str(error).splitlines()[0]}"
        ) from None


def _rate(path: str, value: Any) -> float:
    if not isinstance(value, int | float) or not 0 <= value < 1:
        raise invalid(path, f"it is {value!r:.80}, and must be at least 0 and below 1")
    return value


def _from_hugging_face(model: Config) -> DecoderConfig:
    if not model.model_config:
        raise invalid("model.model_config", "it is missing", "Name the model's config.json.")
    decoder = read_config(model.model_config)
    check_exact(decoder)
    check_followed(table := read_table(model.model_config)[0])
    if rate := table.get("attention_dropout"):
        decoder = replace(decoder, attention_dropout=_rate("model.model_config: attention_dropout", rate))
        _NO_DROPOUT.report(
            "On the device, the model trains without its attention_dropout", cause=f"it is {rate}"
        )
    if named := [name for name in _DROPOUTS if getattr(model, name)]:
        warn(f"model.{named[0]} has no effect", cause="only a Megatron model reads it, here as on the device")
    if not decoder.family.is_gated or decoder.family.has_layer_norm:
        raise _OTHER_FAMILY.error(
            f"Training a {decoder.kind} is not built", cause="only Llama's structure is"
        )
    if (model.hidden_size or -1) > 0 and model.hidden_size != decoder.width:
        if model.hidden_size % (2 * decoder.heads):
            raise invalid("model.hidden_size", f"it must be a multiple of twice the {decoder.heads} heads")
        decoder = replace(
            decoder, width=model.hidden_size, head_size=model.hidden_size // decoder.heads, rotary_size=None
        )
    layers = model.num_layers if (model.num_layers or -1) > 0 else decoder.layers
    return replace(decoder, layers=layers, rope_theta=model.rope_theta or decoder.rope_theta)


def _from_megatron(config: Config) -> DecoderConfig:
    model, is_gated = config.model, config.model.activation == "swiglu"
    for name in ("num_layers", "hidden_size", "num_attention_heads"):
        if (getattr(model, name) or 0) < 1:
            raise invalid(f"model.{name}", "a Megatron model needs it, above 0")
    if (
        model.share_embeddings_and_output_weights
        and config.distributed_strategy.pipeline_model_parallel_size > 1
    ):
        raise DeviceError(
            "Found shared weight language_model_embedding_word_embeddings.weight has None grad",
            cause="NxD Training cannot tie a Megatron model's weights across pipeline stages",
            fix="Set model.share_embeddings_and_output_weights to false.",
        )
    if model.fp16_lm_cross_entropy:
        _MEGATRON_OPTIONS.refuse(
            "model.fp16_lm_cross_entropy needs fp16 logits", cause="no precision.type gives those"
        )
    if config.data.reset_attention_mask and not config.data.train_dir:
        _MEGATRON_OPTIONS.refuse(
            "Neuron flow does not support attention mask reset", cause="data.reset_attention_mask is set"
        )
    if model.position_interpolation_factor != 1:
        warn(
            "model.position_interpolation_factor has no effect",
            cause="NxD Training reads it only as positition_interpolation_factor, here as on the device",
        )
    multiple = model.make_vocab_size_divisible_by * config.distributed_strategy.tensor_model_parallel_size
    vocabulary = model.vocab_size or len(tokenizer_of(config))
    table = {
        "model_type": "llama",
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.num_kv_heads,
        "intermediate_size": model.ffn_hidden_size or 4 * model.hidden_size,
        "vocab_size": vocabulary + -vocabulary % multiple,
        "max_position_embeddings": model.max_position_embeddings or model.encoder_seq_length,
        "tie_word_embeddings": model.share_embeddings_and_output_weights,
        "rms_norm_eps": model.layernorm_epsilon,
        "rope_theta": (model.rope_theta or model.position_freq_base or 1e4) * model.position_abf_factor,
        "rope_scaling": {"rope_type": "linear", "factor": model.positition_interpolation_factor or 1},
        "head_dim": model.kv_channels,
        "hidden_act": "silu" if is_gated else "gelu",
        **dict.fromkeys(("attention_bias", "mlp_bias"), model.has_bias),
    }
    learns_positions = model.position_embedding_type == "learned_absolute"
    family = Family(
        is_gated, has_layer_norm=model.normalization == "layernorm", learns_positions=learns_positions
    )
    decoder = read_config(table)
    hidden, attention, mlp = (_rate(f"model.{name}", getattr(model, name)) for name in _DROPOUTS)
    return replace(
        decoder,
        family=family,
        rotary_size=int(min(model.rotary_percentage, 1) * decoder.head_size),
        window=model.sliding_window_size,
        hidden_dropout=hidden,
        attention_dropout=attention,
        mlp_dropout=mlp,
    )


def _precision(config: Config) -> tuple[bool, ...]:
    precision, is_sharded = config.precision, config.distributed_strategy.zero1
    if precision.type == "autocast":  # The weights are in bf16 already, so only ZeRO-1 holds more.
        if config.model_source != "hf" or config.model.moe:
            raise _AUTOCAST.error(
                "Autocast is not supported in this release", cause="the model is no hf Llama"
            )
        return True, is_sharded, is_sharded, False
    is_narrow = precision.xla_use_bf16 or precision.xla_downcast_bf16
    manual = (
        is_narrow,
        precision.master_weights,
        precision.fp32_grad_acc,
        precision.neuron_rt_stochastic_rounding_en,
    )
    return _PRECISIONS.get(precision.type, manual)


def _replicas(config: Config, workers: int) -> int:
    strategy, data = config.distributed_strategy, config.data
    if (context := strategy.context_parallel_size) > 1 and not config.model.fusions.ring_attention:
        raise invalid("model.fusions.ring_attention", "context parallelism needs it", "Set it to True.")
    degrees = strategy.tensor_model_parallel_size, strategy.pipeline_model_parallel_size
    degrees += (context,) * (context > 1)
    replicas, rest = divmod(workers, math.prod(degrees))
    if rest:
        legal = ", ".join(str(n) for n in range(1, workers + 1) if workers % n == 0)
        cause = f"{workers} workers do not divide into replicas of {' x '.join(map(str, degrees))}"
        raise invalid("distributed_strategy", cause, f"Make the product of the degrees one of {legal}.")
    if data.global_batch_size % (step := data.micro_batch_size * replicas):
        raise invalid("data.global_batch_size", f"{replicas} replicas need a multiple of {step}")
    return replicas


def _check_alignment(plan: Plan) -> None:
    if plan.peft:
        refuse_set(_MERGED_SHARDS, "peft", merge_sharded_lora=plan.peft.merge_sharded_lora)
    if not (pairs := plan.dpo or plan.orpo):
        return
    path = f"model_alignment_strategy.{'dpo' if plan.dpo else 'orpo'}"
    if plan.sft or (plan.dpo and plan.orpo):
        raise invalid("model_alignment_strategy", "it takes only one of sft, dpo and orpo")
    if plan.dpo and not plan.dpo.precompute_ref_log_probs:
        raise invalid(f"{path}.precompute_ref_log_probs", "NxD Training supports only True")
    if (pairs.max_prompt_length or 0) >= plan.tokens:
        raise invalid(
            f"{path}.max_prompt_length", f"it leaves none of the {plan.tokens} tokens for an answer"
        )
    if not plan.config.data.train_dir:
        raise invalid(
            "data.train_dir", "it is missing", "Name a file of prompts, with chosen and rejected answers."
        )
    if plan.config.distributed_strategy.context_parallel_size > 1:
        cause = "NxD Training does not sum an answer's log-probability over the context-parallel ranks"
        _SPLIT_ANSWERS.report("On the device, this run minimises another loss", cause=cause)


def _check_sizes(plan: Plan) -> None:
    strategy, fusions = plan.config.distributed_strategy, plan.config.model.fusions
    degree, tokens = strategy.tensor_model_parallel_size, plan.tokens // strategy.context_parallel_size
    for name, size in (("vocabulary", plan.decoder.vocabulary), ("MLP width", plan.decoder.mlp_width)):
        if size % degree:
            cause, fix = f"each rank takes an equal share of the {name}", f"Make it a multiple of {degree}."
            _SIZES.tolerate(f"{size} is not divisible by {degree}", cause=cause, fix=fix)
    tile = RING_TILE if fusions.ring_attention else FLASH_TILE if fusions.flash_attention else 1
    if plan.config.model_source == "hf" and tokens % tile:
        _SIZES.tolerate(
            f"Only support sequence as multiples of {tile // 1024}K",
            cause=f"the attention kernel in model.fusions gets {tokens} tokens on each rank",
            fix="Change model.encoder_seq_length, or turn that kernel off.",
        )


def make(config: Config, workers: int) -> Plan:
    strategies = (config.model_alignment_strategy, config.data.alignment_strategy)
    strategy = config.distributed_strategy
    if config.trainer.max_steps < 0 and config.trainer.max_epochs < 0:
        raise invalid("trainer.max_steps", "neither it nor max_epochs ends the training")
    decoder = _from_hugging_face(config.model) if config.model_source == "hf" else _from_megatron(config)
    is_narrow, has_masters, sums_in_fp32, rounds = _precision(config)
    names = "sft", "peft", "dpo", "orpo"
    chosen = {name: getattr(strategies[0], name) or getattr(strategies[1], name) for name in names}
    dtype = torch.bfloat16 if is_narrow else torch.float32
    replicas = _replicas(config, workers)
    chosen["mixture"] = mixture_of(config, decoder, replicas)
    plan = Plan(
        config, replace(decoder, experts=0), replicas, dtype, has_masters, sums_in_fp32, rounds, **chosen
    )
    _check_alignment(plan)
    degree = strategy.tensor_model_parallel_size
    copies = strategy.kv_replicator if config.model.qkv_linear else 1
    sizes = decoder.heads, decoder.kv_heads, decoder.head_size, decoder.mlp_width, decoder.vocabulary
    Sharding(degree, *sizes, copies)  # It raises if the heads do not divide.
    parts = strategy.context_parallel_size * (degree if strategy.sequence_parallel else 1)
    if plan.tokens % parts:
        raise invalid(
            "model.encoder_seq_length", f"to be split among the ranks, it must be a multiple of {parts}"
        )
    _check_sizes(plan)
    optimization.validate(config.model.optim, max(config.trainer.max_steps, 1))
    return plan
