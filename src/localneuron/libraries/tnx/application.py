"""The NxD Inference application behind a transformers-neuronx model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.files.writing import FilePath
from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.decoder.kv_cache import Step
from localneuron.libraries.decoder.model import select_token
from localneuron.libraries.decoder.projection import matches_any
from localneuron.libraries.decoder.rotary import scaling_kind
from localneuron.libraries.nxdi import neuron_config as nxdi
from localneuron.libraries.nxdi.inference_config import InferenceConfig, load_pretrained_config
from localneuron.libraries.nxdi.models import (
    DecoderInferenceConfig,
    NeuronDecoderForCausalLM,
    NeuronDecoderModel,
)
from localneuron.libraries.nxdi.quantization import quantized
from localneuron.libraries.sharded.builder import State
from localneuron.libraries.tnx.config import NOT_BUILT, NeuronConfig

_IGNORED = differences.DeviceFault(
    "transformers-neuronx ignores some fields of a config, such as GPT-2's `scale_attn_weights` and BLOOM's "
    "`apply_residual_connection_post_layernorm`, and so gives wrong logits. We follow them.",
    "real library",
    fix="Onboard the model to NxD Inference, or trace it with torch_neuronx.trace.",
)
_REFUSED = differences.PossibleRefusal(
    "transformers-neuronx may refuse a Llama whose rope scaling is not Llama 3's, and a GPT-NeoX without "
    "`use_parallel_residual`.",
    "real library",
    fix="Use NxD Inference.",
)
differences.Matched(
    "transformers-neuronx's Llama, Mistral and Mixtral follow a config's `rotary_percentage` and "
    "`position_interpolation_factor`, which transformers ignores.",
    "real library",
)


def _ignored(sizes: DecoderConfig) -> dict[str, bool]:
    is_llama, is_gpt2 = sizes.family.is_gated, sizes.kind == "gpt2"
    return {
        "scale_attn_weights": not sizes.scales_by_head_size,
        "scale_attn_by_inverse_layer_idx": sizes.scales_by_layer,
        "apply_residual_connection_post_layernorm": sizes.adds_to_normed,
        "activation_function": is_gpt2 and not sizes.activation.startswith("gelu"),
        "hidden_act": sizes.kind == "gpt_neox" and not sizes.activation.startswith("gelu"),
        "rope_scaling": sizes.kind != "llama" and scaling_kind(sizes.rope_scaling) != "default",
        "head_dim": is_llama and sizes.head_size * sizes.heads != sizes.width,
    }


def check_family(sizes: DecoderConfig) -> None:
    """Report where the real library ignores or refuses a config field, as its source of 2.21 does."""
    if names := [name for name, is_set in _ignored(sizes).items() if is_set]:
        _IGNORED.report(
            f"On the device, this {sizes.kind} is computed without its {' and '.join(names)}",
            cause="transformers-neuronx does not read that from the config, so its logits are not "
            "transformers'",
        )
    if sizes.kind == "llama" and (kind := scaling_kind(sizes.rope_scaling)) not in ("default", "llama3"):
        _REFUSED.warn(
            f"Only default and llama3 ropes scaling types are currently supported. Received {kind}",
            cause="the config's rope_scaling is of another type",
        )
    if sizes.kind == "gpt_neox" and not sizes.family.is_parallel:
        _REFUSED.warn("use_parallel_residual=False is not yet implemented", cause="the config sets it")


Sizes = int | Sequence[int]

_SMALLEST_BUCKET = 128


def _token_buckets(sizes: Sizes) -> list[int]:
    if not isinstance(sizes, int):
        return sorted(set(sizes))
    return [2**power for power in range(sizes.bit_length()) if _SMALLEST_BUCKET <= 2**power < sizes] + [sizes]


def _context_buckets(estimate: Sizes | None, tokens: list[int]) -> list[int]:
    if estimate is None:
        estimate = [size // 2 for size in tokens]
    sizes = [estimate] if isinstance(estimate, int) else estimate
    return sorted({min(max(size, 1), tokens[-1]) for size in sizes})


class _Config(DecoderInferenceConfig):
    def validate_config(self) -> None:
        vars(self).pop("attention_chunk_size", None)  # Only NxD Inference reads it.
        super().validate_config()

    def with_own_fields(self, sizes: DecoderConfig) -> DecoderConfig:
        if not sizes.family.is_gated:
            return sizes
        part = getattr(self, "rotary_percentage", 1)
        factor = getattr(self, "position_interpolation_factor", None) or 1
        if type(part) not in (int, float) or not 0 < part <= 1 or int(sizes.head_size * part) % 2:
            raise nxdi.invalid(f"rotary_percentage is {part!r:.80}, which leaves no even part of a head")
        if type(factor) not in (int, float) or not factor > 0:
            raise nxdi.invalid(f"position_interpolation_factor is {factor!r:.80}, which is not above 0")
        return replace(sizes, rotary_size=int(sizes.head_size * part), position_interpolation=factor)


class _Model(NeuronDecoderModel):
    def step_of(
        self, mask: Tensor, positions: Tensor, rows: Tensor, blocks: Tensor | None
    ) -> tuple[Step, bool, Tensor | None]:
        step, is_prefill, last = super().step_of(mask, positions, rows, blocks)
        return step, is_prefill, None if self.neuron_config.output_all_logits else last


class _Settings(nxdi.NeuronConfig):
    def check_special_scalars(self) -> None:
        """Skip the check: this library builds its graphs without PyTorch, so fp8 needs no variable."""


def inference_config(
    hf_config: Any,
    path: FilePath,
    own: NeuronConfig,
    n_positions: Sizes,
    estimate: Sizes | None,
    **keywords: Any,
) -> InferenceConfig:
    if not getattr(hf_config, "do_layer_norm_before", True):
        raise NOT_BUILT.error(
            "An OPT that normalises after each layer is not built", cause="only OPT-350m does"
        )
    tokens, quant = _token_buckets(n_positions), own.quant
    if quant:
        keywords |= {
            "quantized": True,
            "quantized_checkpoints_path": path,
            "quantization_dtype": "int8" if quant.quant_dtype == "s8" else "f8e4m3",
            "quantization_type": "per_channel_symmetric",
            "modules_to_not_convert": [
                "lm_head",
                *["self_attn"] * (not quant.quantize_attn),
                *(quant.no_quantize_list or ()),
            ],
        }
    settings = _Settings(
        seq_len=tokens[-1],
        enable_bucketing=True,
        token_generation_buckets=tokens,
        # A fused model has no single-token decode graph, so its prompts must fit a prefill bucket.
        context_encoding_buckets=_context_buckets(estimate, tokens)
        + tokens[-1:] * ("speculation_length" in keywords),
        kv_cache_quant=own.kv_cache_quant is not None,
        on_device_sampling_config=own.on_device_generation and own.on_device_generation.sampler(),
        padding_side=own.padding_side,
        **keywords,
    )
    gives_logits = not (own.on_device_generation or settings.enable_fused_speculation)
    settings.output_all_logits = own.output_all_logits and gives_logits
    return _Config(settings, load_config=load_pretrained_config(hf_config=hf_config))


class Application(NeuronDecoderForCausalLM):
    _model_cls = _Model

    @classmethod
    def get_state_dict(cls, model_path: FilePath, config: InferenceConfig) -> State:
        """Load the checkpoint, and quantise it on the way."""
        state, settings = super().get_state_dict(model_path, config), config.neuron_config
        for name in [name for name in state if settings.quantized and name.endswith("_proj.weight")]:
            if not matches_any(layer := name.removesuffix(".weight"), settings.modules_to_not_convert):
                dtype = nxdi.QUANTIZED_DTYPES[settings.quantization_dtype]
                state[name], state[f"{layer}.scale"] = quantized(state[name], dtype, per_channel=True)
        return state

    def forward(self, input_ids: Any = None, seq_ids: Tensor | None = None, **keywords: Any) -> Any:  # type: ignore[override]
        """Prefill up to the largest context bucket, and decode the rest of a prompt token by token.

        With `output_all_logits`, a prompt's output also has `all_logits`, for each of its columns.
        """
        positions, most = keywords.get("position_ids"), max(self.context_encoding_model.neuron_config.buckets)
        is_prefill = positions is None or positions.min() == 0
        keeps_all = self.neuron_config.output_all_logits
        if not is_prefill or (input_ids.shape[1] <= most and not keeps_all):
            return super().forward(input_ids, seq_ids, **keywords)
        ids, lengths = self._prompts(
            input_ids, keywords.pop("attention_mask", None), keywords.pop("position_ids", None)
        )
        mask = torch.arange(most) < lengths[:, None]
        output = super().forward(ids[:, :most], seq_ids, attention_mask=mask, **keywords)
        rows = torch.arange(len(ids)) if seq_ids is None else seq_ids
        sampling = keywords.get("sampling_params")
        if keeps_all:
            every = torch.nn.functional.pad(output.logits, (0, 0, 0, ids.shape[1] - output.logits.shape[1]))
            output.logits = select_token(every, lengths - 1)
        for position in range(most, int(lengths.max())):
            left = lengths > position
            own = sampling if sampling is None or len(sampling) == 1 else sampling[left]
            tokens = ids[left, position : position + 1]
            later = super().forward(
                tokens, rows[left], position_ids=torch.full_like(tokens, position), sampling_params=own
            )
            for name in ("logits", "tokens"):
                if (new := getattr(later, name)) is not None:
                    getattr(output, name)[left] = new
            if keeps_all:
                every[left, position] = later.logits[:, 0]
        if keeps_all:
            output.all_logits = (
                every if positions is None else every[torch.arange(len(ids))[:, None], positions]
            )
        return output


class Continuation:
    """Wraps an application for `sample(cache_ids=...)`, so that `generate` starts at those positions."""

    def __init__(self, application: Any, step: Callable[[Tensor, Tensor], Any], cache_ids: Tensor) -> None:
        self._application, self._step, self._cache_ids = application, step, cache_ids

    def __getattr__(self, name: str) -> Any:
        return getattr(self._application, name)

    def __call__(self, input_ids: Tensor, **unused: Any) -> Any:
        output = self._step(input_ids, self._cache_ids)
        self._cache_ids = self._cache_ids.amax(-1, keepdim=True) + 1
        return output
