"""The fields of `NeuronConfig` that we do not emulate, with their defaults."""

from typing import Any

from localneuron import differences
from localneuron.libraries import dry_run, options

# They tune the device's kernels and schedule, and change no result.
TUNING: dict[str, Any] = {
    **dict.fromkeys(
        """
        async_mode attn_block_tkg_nki_kernel_cache_update attn_block_tkg_nki_kernel_enabled
        attn_kernel_enabled attn_tkg_builtin_kernel_enabled attn_tkg_nki_kernel_enabled
        disable_kv_cache_tiling enable_spill_reload_dge flash_decoding_enabled fused_qkv
        fused_rmsnorm_skip_gamma k_cache_transposed layer_boundary_markers mlp_kernel_enabled
        mlp_kernel_fuse_residual_add qkv_kernel_enabled qkv_kernel_fuse_residual_add qkv_kernel_nbsd_layout
        sequence_parallel_enabled vocab_parallel
        """.split(),
        False,
    ),
    "cc_pipeline_tiling_factor": 2,
    "kv_cache_padding_size": 0,
    "seq_len_threshold_for_cc_tiling": 16384,
    "weight_gather_seq_len_threshold": 32768,
    "weights_to_skip_layout_optimization": None,
}
# They round activations to 8 bits. The graphs keep their shapes, so a run without values can go on.
ACTIVATION_QUANTIZATION: dict[str, Any] = {
    "quantized_mlp_kernel_enabled": False,
    "rmsnorm_quantize_kernel_enabled": False,
    "activation_quantization_type": None,
}
UNBUILT: dict[str, tuple[Any, str]] = {
    "token_tree_config": (None, "Speculation with a tree of tokens"),
    "qk_layernorm": (False, "Layer normalisation of queries and keys"),
    "attn_cls": ("NeuronLlamaAttention", "Another attention class"),
    "cp_degree": (1, "Context parallelism for inference"),
    "pp_degree": (1, "Pipeline parallelism for inference"),
    "ep_degree": (1, "Expert parallelism for inference"),
}
DEFAULTS = TUNING | ACTIVATION_QUANTIZATION | {name: default for name, (default, _) in UNBUILT.items()}

TUNED = differences.IgnoredOption(
    "NxD Inference's `*_kernel_*` switches, `fused_qkv`, `sequence_parallel_enabled`, "
    "`flash_decoding_enabled`, `vocab_parallel`, `async_mode`, `k_cache_transposed`, its options for tiling "
    "and layouts, `scratchpad_page_size`, `blockwise_matmul_config`, and `lora_memory_transpose` and "
    "`lora_shard_linear_layer`",
    "They tune the device's kernels and layouts. Results and predictions are those of the plain graph.",
)
NOT_BUILT = differences.NotBuilt(
    "NxD Inference: EAGLE's token trees, `qk_layernorm`, `attn_cls`, LoRA with fused speculation, chunked "
    "prefill with speculation, Medusa with a draft model or a paged KV cache, a router's or an expert's "
    "options, and context, pipeline or expert parallelism",
    "Each needs graphs that the shared decoder does not build. It has only tensor parallelism.",
)
_ACTIVATIONS = differences.NotBuilt(
    "Quantised activations: `quantized_mlp_kernel_enabled`, `rmsnorm_quantize_kernel_enabled` and "
    "`activation_quantization_type`",
    "The kernels round the MLP's activations to 8 bits, which is not emulated. They run under `check "
    "--dry`, which computes no values.",
)


def check_features(config: Any) -> None:
    """Refuse what would change values, and note what would change only the speed."""
    values = vars(config)
    for name in options.changed(values, {name: default for name, (default, _) in UNBUILT.items()}):
        raise NOT_BUILT.error(f"{UNBUILT[name][1]} is not built", cause=f"NeuronConfig sets {name}")
    if config.lora_config and config.enable_fused_speculation:
        raise NOT_BUILT.error("LoRA with fused speculation is not built", cause="NeuronConfig sets both")
    if config.is_chunked_prefill and config.speculation_length:
        cause = "NeuronConfig sets chunked_prefill_config and speculation_length"
        raise NOT_BUILT.error("Chunked prefill with speculation is not built", cause=cause)
    for name in ("speculation_length", "is_block_kv_layout"):
        if config.is_medusa and values[name]:
            raise NOT_BUILT.error(f"Medusa with {name} is not built", cause="NeuronConfig sets both")
    quantizing = options.changed(values, ACTIVATION_QUANTIZATION)
    if quantizing and not dry_run.is_active():
        raise _ACTIVATIONS.error(
            f"{quantizing[0]} is not built",
            cause="it rounds the MLP's activations to 8 bits, which changes the logits",
            fix="Leave it out to get values with quantised weights alone, or predict with "
            "localneuron check --dry.",
        )
    of_lora = {"lora_memory_transpose": True, "lora_shard_linear_layer": False}
    adapted = options.changed(vars(config.lora_config), of_lora) if config.lora_config else []
    for name in (*options.changed(values, TUNING), *quantizing, *adapted):
        TUNED.note(name)
