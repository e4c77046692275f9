"""The library's own configs, which are neither NxD Inference's nor Hugging Face's."""

import enum
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from localneuron.errors import NotBuiltError
from localneuron.libraries.nxdi.neuron_config import OnDeviceSamplingConfig, invalid
from localneuron.libraries.nxdi.sampling import prepare_sampling_params

_MOST_CANDIDATES = 256
# They tune the device's layouts and kernels, and change no result.
TUNING = """
    all_reduce_dtype attention_layout bf16_rms_norm cache_layout cast_logits_dtype collectives_layout
    compilation_worker_count duplicate_q_weight_sos fuse_mlp fuse_qkv fused_rmsnorm_mlp fused_rmsnorm_qkv
    group_query_attention mlp_out_weight_transpose on_device_embedding qkv_tiling sequence_parallel_norm
    sequence_parallel_norm_threshold shard_over_sequence weight_tiling
""".split()
_UNBUILT = "is_eagle_draft is_eagle_target log_softmax_scores output_all_logits sparse_attn".split()


class Layout(enum.StrEnum):
    BSH, HSB, SBH = "BSH", "HSB", "SBH"


LAYOUT_BSH, LAYOUT_HSB, LAYOUT_SBH = Layout.BSH, Layout.HSB, Layout.SBH


class GQA(enum.StrEnum):
    SHARD_OVER_HEADS = "shard-over-heads"
    SHARD_OVER_BATCH = "shard-over-batch"
    ALL_GATHER_HEADS = "all-gather-heads"
    REPLICATED_HEADS = "replicated-heads"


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


@dataclass
class KVCacheQuantizationConfig:
    quant_dtype: str = "f8e4m3fn"
    dequant_dtype: str = "bf16"
    quantize_method: str = "direct_cast"

    def __post_init__(self) -> None:
        if self.quant_dtype != "f8e4m3fn":
            raise NotBuiltError(f"A KV cache of {self.quant_dtype} is not built", cause="only f8e4m3fn is")


@dataclass
class ContinuousBatchingConfig:
    batch_size_for_shared_caches: int | None = None
    max_num_seqs: int | None = None
    max_model_len: int | None = None


@dataclass
class GenerationConfig:
    """With `per_batch_line`, the sampling parameters are lists."""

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
        has_pre_attention_norm: bool = True,
        **others: Any,
    ) -> None:
        self.quant, self.kv_cache_quant, self.continuous_batching = quant, kv_cache_quant, continuous_batching
        self.on_device_generation, self.padding_side = on_device_generation, padding_side
        if unbuilt := [name for name in _UNBUILT if others.pop(name, None)] + ["has_pre_attention_norm"] * (
            not has_pre_attention_norm
        ):
            raise NotBuiltError(f"NeuronConfig's {unbuilt[0]} is not built", cause="the config sets it")
        vars(self).update({name: others.pop(name, None) for name in TUNING})
        if others:
            warnings.warn(f"NeuronConfig init: Unexpected keyword arguments: {others}", stacklevel=2)
