"""The fields of `NeuronConfig` that we do not emulate, or that the real library cannot combine."""

from typing import Any

from localneuron import differences
from localneuron.device.simulation import Simulation
from localneuron.errors import DeviceError
from localneuron.libraries import options
from localneuron.simulations import current_simulation

# They tune the device's kernels and schedule, and change no result.
TUNING: dict[str, Any] = {
    **dict.fromkeys(
        """
        async_mode attn_block_tkg_nki_kernel_cache_update attn_block_tkg_nki_kernel_enabled
        attn_kernel_enabled attn_tkg_builtin_kernel_enabled attn_tkg_nki_kernel_enabled
        disable_kv_cache_tiling enable_spill_reload_dge flash_decoding_enabled fused_qkv
        fused_rmsnorm_skip_gamma k_cache_transposed layer_boundary_markers mlp_kernel_enabled
        mlp_kernel_fuse_residual_add qkv_kernel_enabled qkv_kernel_fuse_residual_add qkv_kernel_nbsd_layout
        rmsnorm_quantize_kernel_enabled sequence_parallel_enabled vocab_parallel
        """.split(),
        False,
    ),
    "cc_pipeline_tiling_factor": 2,
    "kv_cache_padding_size": 0,
    "seq_len_threshold_for_cc_tiling": 16384,
    "weight_gather_seq_len_threshold": 32768,
    "weights_to_skip_layout_optimization": None,
}

TUNED = differences.IgnoredOption(
    "NxD Inference's `*_kernel_*` switches but the quantised MLP's, "
    "`fused_qkv`, `sequence_parallel_enabled`, "
    "`flash_decoding_enabled`, `vocab_parallel`, `async_mode`, `k_cache_transposed`, its options for tiling "
    "and layouts, `scratchpad_page_size`, `blockwise_matmul_config`, and `lora_memory_transpose` and "
    "`lora_shard_linear_layer`",
    "They tune the device's kernels and layouts. Results and predictions are those of the plain graph.",
)
_TREE = differences.IgnoredOption(
    "EAGLE's `token_tree_config`",
    "The draft is a flat one of `speculation_length` tokens. The output is the same, and the speed is not.",
)
_PREFIX = differences.IgnoredOption(
    "`cp_degree`, for a prompt that follows a cached prefix", "It is predicted with tensor parallelism alone."
)


class UnsupportedError(DeviceError, NotImplementedError):
    """The real library has no such feature."""


_PIPELINE = differences.Refusal(
    "NxD Inference has no pipeline parallelism: `pp_degree` splits no layer. The wording is ours.",
    "manual",
    raises=UnsupportedError,
    fix="Set pp_degree=1, and raise tp_degree.",
)
_COMBINATIONS = differences.Refusal(
    "NxD Inference's graphs for fused speculation take no LoRA adapters, chunked prefill has no graph for "
    "speculation, and Medusa takes neither a draft model nor a paged KV cache. The wording is ours.",
    "real library",
    raises=UnsupportedError,
    fix="Leave one of the two out.",
)
_EXPERTS = differences.Refusal(
    "Up to 2.25, NxD's experts cannot decode with an `ep_degree` above 1.",
    "real library",
    raises=UnsupportedError,
    fix="Set ep_degree=1. Every core then holds a shard of each expert.",
)
_EXPERTS_UNBUILT = differences.NotBuilt(
    "NxD Inference's `ep_degree`, for a model without experts or from 2.26",
    "It multiplies the cores, and a model here spans `tp_degree` of them. Raise `tp_degree` instead, which "
    "gives the same values.",
)


class _Noted(set[str]):
    """The options that have had their note. A config is checked each time that it is built or compiled."""

    def __init__(self, _: Simulation) -> None:
        super().__init__()


def check_features(config: Any) -> None:
    """Refuse what the real library or localneuron cannot run, and note what would change only the speed."""
    values = vars(config)
    if config.pp_degree != 1:
        _PIPELINE.refuse("Pipeline parallelism is not supported", cause=f"pp_degree is {config.pp_degree}")
    if config.ep_degree != 1:
        cause = f"ep_degree is {config.ep_degree}"
        if "glu_mlp" not in values or current_simulation().release.decodes_with_expert_parallelism:
            raise _EXPERTS_UNBUILT.error("Expert parallelism for inference is not built", cause=cause)
        _EXPERTS.refuse("Expert parallelism is not supported in token generation.", cause=cause)
    for first, second in (
        ("lora_config", "enable_fused_speculation"),
        ("chunked_prefill_config", "speculation_length"),
        ("is_medusa", "speculation_length"),
        ("is_medusa", "is_block_kv_layout"),
    ):
        if values[first] and values[second]:
            raise _COMBINATIONS.error(f"{first} is not supported with {second}", cause="both are set")
    options.note_set(_TREE, token_tree_config=config.token_tree_config)
    has_prefix = config.is_prefix_caching or config.is_chunked_prefill
    options.note_set(_PREFIX, cp_degree=config.cp_degree > 1 and has_prefix)
    of_lora = {"lora_memory_transpose": True, "lora_shard_linear_layer": False}
    adapted = options.changed(vars(config.lora_config), of_lora) if config.lora_config else []
    noted = current_simulation().cache(_Noted)
    for name in (*options.changed(values, TUNING), *adapted):
        if name not in noted:
            noted.add(name)
            TUNED.note(name)
