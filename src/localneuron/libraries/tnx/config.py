"""transformers-neuronx's configs and stopping criteria, which differ from Hugging Face's."""

import enum
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.libraries import options
from localneuron.libraries.nxdi.features import UnsupportedError
from localneuron.libraries.nxdi.neuron_config import OnDeviceSamplingConfig, invalid, to_torch_dtype
from localneuron.libraries.nxdi.sampling import prepare_sampling_params

_MOST_CANDIDATES = 256
# They tune the device's layouts and kernels, and change no result. Each has its default.
_TUNING: dict[str, Any] = {
    **dict.fromkeys(
        """
        attn_output_transposed duplicate_q_weight_sos fuse_mlp fuse_qkv fused_rmsnorm_mlp fused_rmsnorm_qkv
        mlp_out_weight_transpose on_device_embedding qkv_tiling sequence_parallel_norm shard_over_sequence
        weight_tiling
        """.split(),
        False,
    ),
    **dict.fromkeys(("attention_layout", "collectives_layout"), "HSB"),
    **{f"mlp_{side}_weight_tiling_permute_order": [1, 2, 0, 3] for side in ("in", "out")},
    **dict.fromkeys(("compilation_worker_count", "group_query_attention")),
    "cache_layout": "SBH",
    "sequence_parallel_norm_threshold": 2048,
}

TUNED = differences.IgnoredOption(
    "transformers-neuronx's `unroll`, `context_unroll` and `init_n_active_tokens`, and the layout, fusion, "
    "sharding and `group_query_attention` fields of its `NeuronConfig`",
    "They tune that library's own graphs, and this one runs NxD Inference's.",
)
NOT_BUILT = differences.NotBuilt(
    "transformers-neuronx: pipeline stages, beams, sparse attention, a fixed prefix, OPT-350m, "
    "`bf16_rms_norm`, `top_p_min_tokens` above 1, a KV cache of another type than fp8, and keywords that "
    "override the model's config",
    "Its models run on NxD Inference's graphs, which have none of these. AWS ended the library in 2.26. For "
    "several instances use `NEURON_LOCAL_TP`, and override a field in `config.json`.",
)
UNSUPPORTED = differences.Refusal(
    "transformers-neuronx quantises weights only by `vector_dynamic` and the KV cache only by `direct_cast`, "
    "and has `log_softmax_scores` only in `GPT2ForSamplingWithContextBroadcasting`.",
    "real library",
    raises=UnsupportedError,
)
UNKNOWN_KEYWORD = differences.PossibleRefusal(
    "transformers-neuronx may refuse a keyword that it does not know. Its last public source does.",
    "real library",
    fix="Correct its spelling, or leave it out.",
)


class Layout(enum.StrEnum):
    BSH, HSB, SBH = "BSH", "HSB", "SBH"


LAYOUT_BSH, LAYOUT_HSB, LAYOUT_SBH = Layout.BSH, Layout.HSB, Layout.SBH


class GQA(enum.StrEnum):
    SHARD_OVER_HEADS = "shard-over-heads"
    SHARD_OVER_BATCH = "shard-over-batch"
    ALL_GATHER_HEADS = "all-gather-heads"
    REPLICATED_HEADS = "replicated-heads"


def _check_method(method: str, only: str) -> None:
    if method != only:
        raise UNSUPPORTED.error(f"{method} is not implemented", cause=f"quantize_method must be {only}")


@dataclass
class QuantizationConfig:
    quant_dtype: str = "s8"
    dequant_dtype: str = "f16"
    quantize_method: str = "vector_dynamic"
    quantize_attn: bool = True
    no_quantize_list: list[str] | None = None

    def __post_init__(self) -> None:
        if self.quant_dtype not in ("s8", "f8e4m3fn"):
            raise invalid(f"quant_dtype is {self.quant_dtype!r:.80}", "Use s8 or f8e4m3fn.")
        _check_method(self.quantize_method, "vector_dynamic")


@dataclass
class KVCacheQuantizationConfig:
    quant_dtype: str = "f8e4m3fn"
    dequant_dtype: str = "bf16"
    quantize_method: str = "direct_cast"

    def __post_init__(self) -> None:
        if self.quant_dtype != "f8e4m3fn":
            raise NOT_BUILT.error(f"A KV cache of {self.quant_dtype} is not built", cause="only f8e4m3fn is")
        _check_method(self.quantize_method, "direct_cast")


@dataclass
class ContinuousBatchingConfig:
    batch_size_for_shared_caches: int | None = None
    max_num_seqs: int | None = None
    max_model_len: int | None = None


@dataclass
class GenerationConfig:
    """The settings of on-device sampling. With `per_batch_line`, the sampling parameters are lists."""

    max_length: int | None = None
    do_sample: bool = False
    top_k: Any = 50
    top_p: Any = 1.0
    top_p_min_tokens: Any = 1
    temperature: Any = 1.0
    global_top_k: int | None = None
    eos_token_id: int | None = None
    early_stopping: bool | None = None
    dynamic: bool = False
    deterministic: bool = False
    per_batch_line: bool = False

    def sampler(self) -> OnDeviceSamplingConfig:
        most = self.global_top_k or max(_MOST_CANDIDATES, int(torch.tensor(self.top_k or 1).max()))
        return OnDeviceSamplingConfig(
            dynamic=self.dynamic or self.do_sample, deterministic=self.deterministic, global_topk=most
        )

    def parameters(self, batch: int) -> torch.Tensor:
        keeps_more = self.do_sample and bool((torch.tensor(self.top_p_min_tokens or 1) != 1).any())
        options.refuse_set(NOT_BUILT, "GenerationConfig", top_p_min_tokens=keeps_more)
        wanted = (self.top_k or -1, self.top_p or 1, self.temperature or 1) if self.do_sample else ()
        return prepare_sampling_params(batch, *wanted)


class NeuronConfig:
    def __init__(
        self,
        *,
        quant: QuantizationConfig | None = None,
        kv_cache_quant: KVCacheQuantizationConfig | None = None,
        continuous_batching: ContinuousBatchingConfig | None = None,
        on_device_generation: GenerationConfig | None = None,
        padding_side: str = "left",
        is_eagle_draft: bool = False,
        is_eagle_target: bool = False,
        has_pre_attention_norm: bool = True,
        log_softmax_scores: bool = False,
        output_all_logits: bool = False,
        all_reduce_dtype: str | None = None,
        cast_logits_dtype: str | None = "float32",
        **others: Any,
    ) -> None:
        self.quant, self.kv_cache_quant, self.continuous_batching = quant, kv_cache_quant, continuous_batching
        self.on_device_generation, self.padding_side = on_device_generation, padding_side
        self.all_reduce_dtype, self.cast_logits_dtype = all_reduce_dtype, cast_logits_dtype
        self.logits_dtype = to_torch_dtype(cast_logits_dtype or "float32")
        self.is_eagle_draft, self.is_eagle_target = is_eagle_draft, is_eagle_target
        self.has_pre_attention_norm = has_pre_attention_norm
        self.log_softmax_scores, self.output_all_logits = log_softmax_scores, output_all_logits
        unbuilt = {name: others.pop(name, None) or None for name in ("bf16_rms_norm", "sparse_attn")}
        lacks_norm = not (has_pre_attention_norm or is_eagle_draft)
        options.refuse_set(NOT_BUILT, "NeuronConfig", **unbuilt, has_pre_attention_norm=lacks_norm)
        vars(self).update({name: others.pop(name, default) for name, default in _TUNING.items()})
        options.note_set(TUNED, **dict.fromkeys(options.changed(vars(self), _TUNING), True))
        if others:
            UNKNOWN_KEYWORD.warn(
                f"Unexpected NeuronConfig keyword arguments: {others}", cause="they have no effect here"
            )


class StoppingCriteria:
    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> bool:
        raise NotImplementedError("A stopping criterion must define __call__")


class StoppingCriteriaList(list[StoppingCriteria]):
    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> bool:
        return any(criterion(input_ids, scores) for criterion in self)
