"""`NeuronConfig`: how a model is compiled and served."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import torch

from localneuron import differences
from localneuron.errors import DeviceError, DeviceValueError
from localneuron.frontends import names
from localneuron.libraries import options
from localneuron.libraries.nxdi import features, medusa_tree
from localneuron.libraries.sharded.nodes import Nodes
from localneuron.settings import serving
from localneuron.simulations import current_simulation

log = logging.getLogger("Neuron")

LONGEST_SEQUENCE, LARGEST_BATCH = 2**24, 2**16
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
QUANTIZED_DTYPES = {"int8": torch.int8, "f8e4m3": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2}
_CHOICES = {
    "padding_side": ("right", "left"),
    "cast_type": ("config", "as-declared"),
    "quantization_dtype": tuple(QUANTIZED_DTYPES),
    "quantization_type": ("per_tensor_symmetric", "per_channel_symmetric"),
    "logical_nc_config": (1, 2),
    "activation_quantization_type": (None, "dynamic"),
}

_SWITCHES = """
    allow_input_truncation enable_bucketing enable_fused_speculation is_block_kv_layout is_continuous_batching
    is_prefix_caching kv_cache_quant on_cpu output_logits quantized save_sharded_checkpoint skip_sharding
    enable_eagle_draft_input_norm enable_eagle_speculation is_eagle_draft apply_seq_ids_mask
    bucket_n_active_tokens skip_warmup is_medusa qk_layernorm quantized_mlp_kernel_enabled
""".split()
_DEFAULTS: dict[str, Any] = {
    **features.TUNING,
    **dict.fromkeys(_SWITCHES, False),
    **dict.fromkeys("batch_size cp_degree ep_degree pp_degree tp_degree".split(), 1),
    **dict.fromkeys("medusa_speculation_length num_medusa_heads speculation_length start_rank_id".split(), 0),
    **{name: choices[0] for name, choices in _CHOICES.items() if name != "logical_nc_config"},
    **dict.fromkeys(
        """
        attention_dtype context_encoding_buckets draft_model_modules_to_not_convert is_prefill_stage
        chunked_prefill_config
        lora_config medusa_tree modules_to_not_convert on_device_sampling_config prefix_buckets
        quantized_checkpoints_path rpl_reduce_dtype target token_generation_buckets
        quantize_clamp_bound token_tree_config
        """.split()
    ),
    "attn_kernel_enabled": None,  # The library then chooses.
    "attn_cls": "NeuronLlamaAttention",
    "seq_len": 128,
    "torch_dtype": torch.bfloat16,
    "trace_tokengen_model": True,
}
# Each of these is by default the value of another.
_FOLLOWERS = {
    **dict.fromkeys("max_context_length max_length n_active_tokens n_positions".split(), "seq_len"),
    **dict.fromkeys("ctx_batch_size max_batch_size spec_batch_size tkg_batch_size".split(), "batch_size"),
    "pa_num_blocks": "batch_size",
    "pa_block_size": "seq_len",
    "world_size": "tp_degree",
    "local_ranks_size": "world_size",
}

_KERNEL_TYPE = differences.PossibleRefusal(
    "The manual gives the QKV and MLP kernels only bfloat16, and does not say what another type does.",
    "manual",
    fix="Set torch_dtype to bfloat16.",
)
differences.Harmless(
    "`n_positions`, `n_active_tokens`, `buckets`, `bucket_n_active_tokens` and `max_new_tokens` of "
    "`NeuronConfig` follow from `seq_len` and the lists of buckets. A draft has its own "
    "`modules_to_not_convert`.",
)
differences.Harmless(
    "`skip_warmup`, `apply_seq_ids_mask` and `debug` of `compile` are not needed: a graph is built at its "
    "first call, writes only the rows that it is given, and always has source lines."
)


class ConfigError(DeviceError, AssertionError, ValueError):
    """An invalid config. It is an `AssertionError` too, as the real library asserts most of its rules."""


RULES = differences.Refusal(
    "`NeuronConfig` refuses the combinations of kernels, types and layouts that the real one does.",
    "real library",
    raises=ConfigError,
)


def invalid(cause: str, fix: str = "") -> ConfigError:
    return ConfigError("Invalid NeuronConfig", cause=cause, fix=fix)


def to_torch_dtype(dtype: Any) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise invalid(f"the type {dtype!r:.80} is none of bfloat16, float16 and float32")
    return _DTYPES[name]


def _check_whole(name: str, value: Any, least: int, most: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise invalid(f"{name} is {value!r:.80}, which is not a whole number from {least} to {most:,}")


def _check_names(name: str, value: Any) -> None:
    is_listed = isinstance(value, list | tuple | set) and all(isinstance(each, str) for each in value)
    if value is not None and not is_listed:
        raise invalid(f"{name} is {value!r:.80}, which is not a list of names")


@dataclass(init=False)
class OnDeviceSamplingConfig:
    do_sample: bool = False
    top_k: int = 1
    top_p: float = 1.0
    temperature: float = 1.0
    dynamic: bool = False
    deterministic: bool = False
    global_topk: int = 256

    def __init__(self, **kwargs: Any) -> None:
        # Scripts pass all their arguments here, and the real class takes only its own.
        vars(self).update({each.name: kwargs.get(each.name, each.default) for each in fields(self)})
        _check_whole("global_topk", self.global_topk, 0, 2**31)


@dataclass(init=False)
class ChunkedPrefillConfig:
    max_num_seqs: int = 0  # In one call.
    tkg_model_enabled: bool = True
    kernel_q_tile_size: int = 128
    kernel_kv_tile_size: int = 1024

    def __init__(self, **kwargs: Any) -> None:
        vars(self).update({each.name: kwargs.get(each.name, each.default) for each in fields(self)})


@dataclass
class LoraServingConfig:
    max_loras: int = 1
    lora_ckpt_paths: dict[str, str] | list[str] | None = None  # Or a list of "name:path".
    max_lora_rank: int | None = None
    target_modules: list[str] | None = None
    lora_memory_transpose: bool = True
    lora_shard_linear_layer: bool = False
    max_loras_on_cpu: int = 2  # This and the next are unused, as in the real library.
    lora_bias: str = "none"

    def __post_init__(self) -> None:
        paths = self.lora_ckpt_paths or {}
        if not isinstance(paths, Mapping):
            if not all(":" in entry for entry in paths):
                raise invalid("each LoRA checkpoint is given as <adapter id>:<path>")
            paths = {name.strip(): path.strip() for name, _, path in (e.partition(":") for e in paths)}
        self.lora_ckpt_paths = {str(name): str(path) for name, path in paths.items()}
        _check_names("target_modules", self.target_modules)
        _check_whole("max_loras", self.max_loras, 1, 4096)
        if len(paths) > self.max_loras:
            raise invalid(f"there are {len(paths)} LoRA checkpoints, and max_loras is {self.max_loras}")


class NeuronConfig:
    """The settings of a compiled model. docs/language-models.md lists those that have an effect."""

    on_device_sampling_config: Any
    lora_config: Any
    chunked_prefill_config: Any

    def __init__(self, **kwargs: Any) -> None:
        self.overrides_torch_dtype = kwargs.pop("overrides_torch_dtype", "torch_dtype" in kwargs)
        for name, default in _DEFAULTS.items():
            value = kwargs.pop(name, None)
            setattr(self, name, default if value is None else value)
        for name, leader in _FOLLOWERS.items():
            value = kwargs.pop(name, None)
            setattr(self, name, getattr(self, leader) if value is None else value)
        if self.enable_eagle_speculation and not self.is_eagle_draft:
            self.enable_fused_speculation = True
        if names.exists("neuronx_distributed_inference.models.config.NeuronConfig(scratchpad_page_size)"):
            self.scratchpad_page_size = kwargs.pop("scratchpad_page_size", None)
            options.note_set(features.TUNED, scratchpad_page_size=self.scratchpad_page_size)
        legacy = kwargs.pop("logical_neuron_cores", None)
        self.logical_nc_config = (
            kwargs.pop("logical_nc_config", None) or legacy or current_simulation().instance.lnc_size
        )
        if self.is_mlp_quantized():
            self.quantization_type, self.quantization_dtype = "per_channel_symmetric", "f8e4m3"
        self._check_sizes()
        self.max_new_tokens = kwargs.pop("max_new_tokens", self.seq_len - self.max_context_length) or None
        self.kv_cache_batch_size = kwargs.pop("kv_cache_batch_size", None) or max(
            self.max_batch_size, self.tkg_batch_size, self.ctx_batch_size
        )
        self.buckets = kwargs.pop("buckets", None) or [self.seq_len]
        for name in ("torch_dtype", "rpl_reduce_dtype", "attention_dtype"):
            setattr(self, name, getattr(self, name) and to_torch_dtype(getattr(self, name)))
        if isinstance(self.on_device_sampling_config, Mapping):
            self.on_device_sampling_config = OnDeviceSamplingConfig(**self.on_device_sampling_config)
        if isinstance(self.lora_config, Mapping):
            self.lora_config = LoraServingConfig(**self.lora_config)
        if isinstance(self.chunked_prefill_config, Mapping):
            self.chunked_prefill_config = ChunkedPrefillConfig(**self.chunked_prefill_config)
        if kwargs.get("is_chunked_prefill") == self.is_chunked_prefill:  # A saved config may have it.
            del kwargs["is_chunked_prefill"]
        if self.attention_dtype not in (None, self.torch_dtype) and self.cast_type != "as-declared":
            cause = "attention_dtype differs from torch_dtype, to which every weight is cast"
            RULES.refuse("Invalid NeuronConfig", cause=cause, fix='Set cast_type="as-declared".')
        if kwargs:
            log.warning("NeuronConfig init: Unexpected keyword arguments: %s", kwargs)
        self.validate()

    if TYPE_CHECKING:  # The attributes come from the tables above.

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    @property
    def is_chunked_prefill(self) -> bool:
        return self.chunked_prefill_config is not None

    def is_mlp_quantized(self) -> bool:
        return bool(self.quantized_mlp_kernel_enabled or self.activation_quantization_type)

    @property
    def has_quantized_weights(self) -> bool:
        """Without `quantized`, quantised activations take the model's own checkpoint, which must be fp8."""
        return self.quantized or self.is_mlp_quantized()

    def prefill_buckets(self) -> Any:
        """Return `context_encoding_buckets`. For chunked prefill, each may come with a count of tiles."""
        buckets = self.context_encoding_buckets
        if not (self.is_chunked_prefill and isinstance(buckets, list | tuple)):
            return buckets
        return [each[0] if isinstance(each, list | tuple) and each else each for each in buckets]

    def _check_sizes(self) -> None:
        for name in ("seq_len", "max_context_length", "max_length", "pa_block_size", "pa_num_blocks"):
            _check_whole(name, getattr(self, name), 1, LONGEST_SEQUENCE)
        for name in ("batch_size", "ctx_batch_size", "tkg_batch_size", "max_batch_size", "spec_batch_size"):
            _check_whole(name, getattr(self, name), 1, LARGEST_BATCH)
        for name in ("tp_degree", "cp_degree", "ep_degree", "pp_degree"):
            _check_whole(name, getattr(self, name), 1, 4096)
        _check_whole("speculation_length", self.speculation_length, 0, self.max_length)

    def validate(self) -> None:
        """Check the settings. This runs again before compiling, since scripts change attributes."""
        self._check_sizes()
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise invalid(f"{name} is {value!r:.80}", f"Use one of {', '.join(map(str, choices))}.")
        for name in _SWITCHES:
            if getattr(self, name) not in (True, False):
                raise invalid(f"{name} is {getattr(self, name)!r:.80}, which is neither true nor false")
        for name, kind in (
            ("on_device_sampling_config", OnDeviceSamplingConfig),
            ("lora_config", LoraServingConfig),
            ("chunked_prefill_config", ChunkedPrefillConfig),
        ):
            if not isinstance(value := getattr(self, name), kind | None):
                raise invalid(f"{name} is {value!r:.80}", f"Pass an instance of {kind.__name__}.")
        _check_names("modules_to_not_convert", self.modules_to_not_convert)
        if (bound := self.quantize_clamp_bound) is not None and not (
            type(bound) in (int, float) and bound > 0
        ):
            raise invalid(f"quantize_clamp_bound is {bound!r:.80}, which is not a number above 0")
        if self.is_chunked_prefill:  # `max_context_length` is then for all of a call's sequences together.
            _check_whole("max_num_seqs", self.chunked_prefill_config.max_num_seqs, 1, LARGEST_BATCH)
        elif self.max_context_length > self.max_length:
            raise invalid(
                f"max_context_length, {self.max_context_length}, is above max_length={self.max_length}"
            )
        limits = (
            ("context_encoding_buckets", "max_context_length"),
            ("token_generation_buckets", "max_length"),
        )
        longest_prefix = "max_length" if self.is_chunked_prefill else "max_context_length"
        for name, limit in (*limits, ("prefix_buckets", longest_prefix)):
            buckets = self.prefill_buckets() if name == "context_encoding_buckets" else getattr(self, name)
            if buckets is not None and not (isinstance(buckets, list | tuple) and buckets):
                raise invalid(f"{name} is {buckets!r:.80}, which is not a list of sizes")
            for size in buckets or ():
                _check_whole(f"a size in {name}", size, int(name != "prefix_buckets"), LONGEST_SEQUENCE)
                if size > getattr(self, limit):
                    raise invalid(f"{name} holds {size}, which is above {limit}={getattr(self, limit)}")
        if self.is_medusa:
            _check_whole("num_medusa_heads", self.num_medusa_heads, 1, 4096)
            _check_whole("medusa_speculation_length", self.medusa_speculation_length, 2, self.max_length)
            sizes = self.num_medusa_heads, self.medusa_speculation_length
            if fault := medusa_tree.fault_of(self.medusa_tree, *sizes):
                raise invalid(fault)
        for is_broken, cause in self._rules():
            if is_broken:
                RULES.refuse("Invalid NeuronConfig", cause=cause)

    def _rules(self) -> list[tuple[Any, str]]:
        is_speculating, is_sampling = self.speculation_length > 0, self.on_device_sampling_config is not None
        whole_block, chunked = self.attn_block_tkg_nki_kernel_enabled, self.chunked_prefill_config
        decoding_kernels = self.attn_tkg_nki_kernel_enabled, self.attn_tkg_builtin_kernel_enabled, whole_block
        return [
            (self.tp_degree % self.cp_degree, "TP Degree must be evenly divisible by CP Degree"),
            (sum(map(bool, decoding_kernels)) > 1, "only one attn_*tkg_*_kernel_enabled may be set"),
            (
                whole_block and not self.qkv_kernel_enabled,
                "attn_block_tkg_nki_kernel_enabled needs qkv_kernel_enabled",
            ),
            (
                self.attn_block_tkg_nki_kernel_cache_update and not whole_block,
                "attn_block_tkg_nki_kernel_cache_update needs attn_block_tkg_nki_kernel_enabled",
            ),
            (
                self.flash_decoding_enabled and (any(decoding_kernels) or self.k_cache_transposed),
                "flash_decoding_enabled takes neither an attn_*tkg_* kernel nor k_cache_transposed",
            ),
            (
                self.k_cache_transposed and self.is_block_kv_layout,
                "is_block_kv_layout takes no k_cache_transposed",
            ),
            (
                self.rmsnorm_quantize_kernel_enabled and not self.quantized_mlp_kernel_enabled,
                "rmsnorm_quantize_kernel_enabled needs quantized_mlp_kernel_enabled",
            ),
            (
                self.activation_quantization_type and self.mlp_kernel_enabled,
                "mlp_kernel_enabled takes no activation_quantization_type",
            ),
            (
                self.has_quantized_weights and self.qkv_kernel_enabled and not self.modules_to_not_convert,
                "a quantized model with qkv_kernel_enabled needs modules_to_not_convert",
            ),
            (
                self.quantized and not self.quantized_checkpoints_path,
                "quantized needs quantized_checkpoints_path",
            ),
            (self.qkv_kernel_enabled and not self.fused_qkv, "qkv_kernel_enabled needs fused_qkv"),
            (
                self.quantized_mlp_kernel_enabled and not self.mlp_kernel_enabled,
                "quantized_mlp_kernel_enabled needs mlp_kernel_enabled",
            ),
            (
                self.is_mlp_quantized() and self.quantization_dtype != "f8e4m3",
                "quantised activations need quantization_dtype=f8e4m3",
            ),
            (
                self.sequence_parallel_enabled
                and self.mlp_kernel_enabled
                and self.mlp_kernel_fuse_residual_add,
                "mlp_kernel_fuse_residual_add should be off when sequence parallelism is enabled",
            ),
            (self.is_medusa and self.async_mode, "is_medusa takes no async_mode"),
            (self.is_medusa and self.kv_cache_batch_size != 1, "is_medusa needs batch_size=1"),
            (self.async_mode and not is_sampling, "async_mode needs on_device_sampling_config"),
            (
                self.async_mode and is_speculating and not self.enable_fused_speculation,
                "async_mode with speculation needs enable_fused_speculation",
            ),
            (
                self.is_prefix_caching and not self.is_block_kv_layout,
                "is_prefix_caching needs is_block_kv_layout",
            ),
            (chunked and not self.is_block_kv_layout, "chunked_prefill_config needs is_block_kv_layout"),
            (
                chunked and not chunked.tkg_model_enabled and self.batch_size != 1,
                "chunked_prefill_config without tkg_model_enabled needs batch_size=1",
            ),
            (chunked and any(decoding_kernels), "chunked_prefill_config takes no attn_*tkg_* kernel"),
        ]

    def check_chunked_attention(self, chunk: Any) -> None:
        """Refuse the settings that a model with an `attention_chunk_size` cannot have."""
        _check_whole("attention_chunk_size", chunk, 1, 2**31)
        names = """
            attn_tkg_builtin_kernel_enabled attn_tkg_nki_kernel_enabled flash_decoding_enabled
            is_chunked_prefill is_prefix_caching
        """.split()
        needed: dict[str, Any] = dict.fromkeys(names, False)
        if current_simulation().release.chunked_attention_has_kernel:
            needed["padding_side"] = "right"
        else:
            needed |= {"attn_kernel_enabled": False, "attn_block_tkg_nki_kernel_enabled": False}
            needed |= {"cp_degree": 1, "speculation_length": 0}
        for name, value in needed.items():
            if getattr(self, name) != value:
                RULES.refuse(
                    f"The Neuron config {name}: {getattr(self, name)} is not yet supported with chunked "
                    "attention.",
                    cause="the model's config has an attention_chunk_size",
                    fix=f"Set {name}={value!r}.",
                )

    def nodes(self) -> Nodes | None:
        """Return this process's place among the nodes, unless it holds all of the ranks."""
        start, local = self.start_rank_id, self.local_ranks_size
        _check_whole("start_rank_id", start, 0, self.tp_degree - 1)
        _check_whole("local_ranks_size", local, 1, 4096)
        if not start and local >= min(self.tp_degree, self.world_size):
            return None
        if self.tp_degree % local or start % local:
            raise invalid(
                f"tp_degree={self.tp_degree} and start_rank_id={start} must be multiples of each node's "
                f"{local} ranks"
            )
        return Nodes(start // local, self.tp_degree // local)

    def check_built(self) -> None:
        """Refuse what the device or localneuron would not compile."""
        self.validate()
        features.check_features(self)
        self.nodes()
        self.check_special_scalars()
        for name in ("qkv_kernel_enabled", "mlp_kernel_enabled"):
            if getattr(self, name) and self.torch_dtype != torch.bfloat16:
                cause = f"the kernel takes no other type, and torch_dtype is {self.torch_dtype}"
                _KERNEL_TYPE.warn(f"{name} needs bfloat16", cause=cause)

    @property
    def needs_e4m3(self) -> bool:
        return bool(
            self.kv_cache_quant or (self.has_quantized_weights and self.quantization_dtype == "f8e4m3")
        )

    def check_special_scalars(self) -> None:
        if self.needs_e4m3 and not serving.HANDLE_SPECIAL_SCALAR.get():
            raise DeviceValueError(
                f"f8e4m3 needs {serving.HANDLE_SPECIAL_SCALAR.name}=1",
                cause="without it, the framework cannot hand the device's fp8 type to the compiler",
                fix=f"export {serving.HANDLE_SPECIAL_SCALAR.name}=1",
            )


@dataclass
class RouterConfig:
    act_fn: str = "softmax"
    dtype: Any = torch.float32

    def __post_init__(self) -> None:
        self.dtype = to_torch_dtype(self.dtype)


class MoENeuronConfig(NeuronConfig):
    """Only the experts of `moe_v2` read the options that follow `glu_mlp`, as in the real library."""

    def __init__(self, capacity_factor: float | None = None, glu_mlp: bool = True, **kwargs: Any) -> None:
        self.capacity_factor = None if capacity_factor is None else float(capacity_factor)
        self.glu_mlp = glu_mlp
        options.note_set(features.TUNED, blockwise_matmul_config=kwargs.pop("blockwise_matmul_config", None))
        for name in ("early_expert_affinity_modulation", "fused_shared_experts"):
            setattr(self, name, bool(kwargs.pop(name, False)))
        normalizes = not kwargs.pop("disable_normalize_top_k_affinities", False)
        self.normalize_top_k_affinities = kwargs.pop("normalize_top_k_affinities", normalizes)  # If saved.
        flat = {name: x for name in ("act_fn", "dtype") if (x := kwargs.pop(f"router_{name}", None))}
        router = kwargs.pop("router_config", None) or flat
        self.router_config = RouterConfig(**router) if isinstance(router, Mapping) else router
        super().__init__(**kwargs)
