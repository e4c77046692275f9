"""The keys of a YAML file, with their kinds and defaults."""

from typing import Any, NamedTuple

from localneuron import differences


class Key(NamedTuple):
    kind: Any  # A type, a tuple of the legal values, or None for anything.
    default: Any = None
    least: float | None = None


REQUIRED = object()
_TEXT, _OFF, _ON, _ANY = Key(str), Key(bool, False), Key(bool, True), Key(None)
_ONE, _SIZE, _NEEDED = Key(int, 1, 1), Key(int, None, 1), Key(int, REQUIRED, 1)


def _without_effect(names: str) -> dict[str, Key]:
    return dict.fromkeys(names.split(), _ANY)


NO_EFFECT = {
    "": "async_exec_max_inflight_requests aync_exec_max_inflight_requests neuron_experimental_compress_rg",
    "trainer": "limit_test_batches sequential_move_factor",
    "exp_manager": "log_local_rank_0_only enable_recovery_time_instrumentation load_xser async_checkpointing "
    "ckpt_ptl_version",
    "exp_manager.checkpoint_callback_params": "model_parallel_size",
    "data": "num_workers data_impl skip_warmup dataloader_type index_mapping_dir",
    "model": "use_cpu_initialization transpose_nki_inputs persist_layer_norm apply_query_key_layer_scaling "
    "activations_checkpoint_recompute fp32_residual_connection",
    "model.moe": "dropout",
    "model.fusions": "softmax flash_attention",
    "precision": "fp32_grads_cc",
}
differences.Harmless(
    "NxD Training's keys for the host's own work have no effect, such as `data.num_workers`, "
    "`trainer.sequential_move_factor`, `model.use_cpu_initialization` and `model.optim.capturable`. Nor has "
    "`apply_query_key_layer_scaling`, which divides scores by a number and multiplies them again. Nor, as on "
    "the device, have `fp32_residual_connection` and `moe.dropout`.",
    "real library",
)
# The keys without effect here that change the device's speed.
TUNING = """
    async_exec_max_inflight_requests aync_exec_max_inflight_requests neuron_experimental_compress_rg
    exp_manager.async_checkpointing
    model.activations_checkpoint_recompute model.fusions.flash_attention model.fusions.softmax
""".split()
_TRUNCATION = {"max_prompt_length": _SIZE, "truncation_mode": Key(("keep_start", "keep_end"), "keep_start")}
_ALIGNMENT = {
    "sft": {"packing": _OFF},
    "dpo": {
        "kl_beta": Key(float, 0.01, 0),
        "loss_type": Key(("sigmoid",), "sigmoid"),
        "precompute_ref_log_probs": _ON,
        **_TRUNCATION,
    },
    "orpo": {"beta": Key(float, 0.01, 0), **_TRUNCATION},
    "peft": {
        "lora_rank": Key(int, 16, 1),
        "lora_alpha": Key(float, 32, 0),
        "lora_dropout": Key(float, 0.05, 0),
        "lora_bias": Key(("none", "all", "lora_only"), "none"),
        **dict.fromkeys("lora_verbose load_lora_from_ckpt merge_lora merge_sharded_lora".split(), _OFF),
        **dict.fromkeys(("save_lora_base", "save_lora_config_adapter"), _ON),
        "target_modules": Key(list, ["qkv_proj"]),
    },
}
OPTIONAL_SECTIONS = ("sft", "peft")  # These are on if they are present.
NULLABLE_SECTIONS = ("dpo", "orpo", "moe")  # These are on only if they have a key.
OPEN_SECTIONS = ("trainer", "exp_manager", "data", "data.tokenizer", "model")  # Users add keys of their own.

SCHEMA: dict[str, Any] = {
    "name": Key(str, "default"),
    "model_source": Key(("hf", "megatron"), "hf"),
    "seed": Key(int, 1234, 0),
    "trainer": {
        "devices": _ONE,
        "num_nodes": _ONE,
        "lnc": Key((1, 2)),
        "max_epochs": Key(int, -1, -1),
        "max_steps": Key(int, -1, -1),
        "log_every_n_steps": _ONE,
        "val_check_interval": Key(float, None, -1),  # Below 0, never.
        "check_val_every_n_epoch": _SIZE,
        "num_sanity_val_steps": Key(int, 0, 0),
        "limit_val_batches": Key(float, 1, 0),
        "gradient_clip_val": Key(float, 0, 0),
        **_without_effect(NO_EFFECT["trainer"]),
    },
    "exp_manager": {
        **dict.fromkeys("name exp_dir explicit_log_dir exp_log_dir resume_from_checkpoint".split(), _TEXT),
        **dict.fromkeys(
            "create_tensorboard_logger resume_if_exists resume_ignore_no_checkpoint".split(), _OFF
        ),
        **dict.fromkeys("log_parameter_norm log_gradient_norm save_xser save_bf16".split(), _OFF),
        "create_checkpoint_callback": _ON,
        "checkpoint_callback_params": {
            "save_top_k": Key(int, 3, -1),
            "monitor": _TEXT,
            "mode": Key(("min", "max")),
            "every_n_train_steps": Key(int, 0, 0),
            "save_last": _OFF,
            "filename": _TEXT,
            "use_master_weights_in_ckpt": _OFF,
            **_without_effect(NO_EFFECT["exp_manager.checkpoint_callback_params"]),
        },
        **_without_effect(NO_EFFECT["exp_manager"]),
    },
    "distributed_strategy": {
        **{
            f"{kind}_model_parallel_size": _ONE
            for kind in ("tensor", "pipeline", "virtual_pipeline", "expert")
        },
        "context_parallel_size": _ONE,
        "kv_replicator": _ONE,
        "token_shuffle_group_size": _ONE,
        "zero1": _OFF,
        "sequence_parallel": _OFF,
    },
    "data": {
        "micro_batch_size": _NEEDED,
        "global_batch_size": _NEEDED,
        "train_dir": _TEXT,
        "val_dir": _TEXT,
        "data_prefix": _ANY,
        "splits_string": _ANY,
        "seq_length": _SIZE,
        **dict.fromkeys(
            "eod_mask_loss reset_attention_mask reset_position_ids no_seqlen_plus_one_input_tokens".split(),
            _OFF,
        ),
        "dev_choose_samples": _SIZE,
        "tokenizer": {"type": _TEXT},
        "alignment_strategy": _ALIGNMENT,
        **_without_effect(NO_EFFECT["data"]),
    },
    "model_alignment_strategy": _ALIGNMENT,
    "model": {
        "model_config": _TEXT,
        "encoder_seq_length": _NEEDED,
        "num_layers": Key(int, None, -1),
        "hidden_size": Key(int, None, -1),
        **dict.fromkeys(
            "max_position_embeddings ffn_hidden_size num_attention_heads num_kv_heads".split(), _SIZE
        ),
        **dict.fromkeys("kv_channels sliding_window_size vocab_size".split(), _SIZE),
        "make_vocab_size_divisible_by": _ONE,
        **dict.fromkeys(("position_freq_base", "rope_theta"), Key(float, None, 1)),
        # NxD Training reads only the misspelt key.
        **dict.fromkeys(
            ("positition_interpolation_factor", "position_interpolation_factor"), Key(float, 1, 0)
        ),
        "position_abf_factor": Key(float, 1, 1e-9),
        "fp16_lm_cross_entropy": _OFF,
        "moe": {
            **dict.fromkeys(("num_experts", "top_k", "frequency"), _ONE),
            "capacity_factor": Key(float, REQUIRED),
            "dropless": _OFF,
            "glu_mlp": _ON,
            "routing_algorithm": Key(("top_k", "sinkhorn"), "top_k"),
            "router_activation": Key(("sigmoid", "softmax"), "sigmoid"),
            "sinkhorn_iterations": Key(int, 30, 0),
            "sinkhorn_tol": _ANY,
            # The defaults of these three depend on `model_source`.
            **dict.fromkeys(("output_router_logits", "normalize_top_k_affinities"), Key(bool)),
            "router_aux_loss_coef": Key(float, None, 0),
            **_without_effect(NO_EFFECT["model.moe"]),
        },
        "use_scaled_init_method": _ON,
        "init_method_std": Key(float, 0.02, 0),
        "layernorm_epsilon": Key(float, 1e-5, 0),
        "rotary_percentage": Key(float, 1, 0),
        **dict.fromkeys("hidden_dropout attention_dropout ffn_dropout".split(), Key(float, 0, 0)),
        "normalization": Key(("rmsnorm", "layernorm"), "layernorm"),
        "position_embedding_type": Key(("learned_absolute", "rope"), "learned_absolute"),
        "activation": Key(("swiglu", "gelu"), "gelu"),
        "transformer_block_type": Key(("pre_ln",), "pre_ln"),
        "has_bias": _ON,
        "share_embeddings_and_output_weights": _ON,
        "qkv_linear": _OFF,
        "fuse_qkv": _ON,
        "weight_init_only": _OFF,
        "do_layer_norm_weight_decay": _OFF,
        "pipeline_cuts": Key(list),
        "activations_checkpoint_granularity": Key(("selective", "full")),
        # The manual lists this switch in both places.
        "fusions": {
            "do_layer_norm_weight_decay": _OFF,
            "ring_attention": _OFF,
            **_without_effect(NO_EFFECT["model.fusions"]),
        },
        "optim": Key(dict, REQUIRED),
        **_without_effect(NO_EFFECT["model"]),
    },
    "precision": {
        "type": Key(
            ("fp32", "bf16SR", "mixed_precision", "mixed_precisionSR", "manual", "autocast"), REQUIRED
        ),
        **dict.fromkeys("master_weights fp32_grad_acc xla_use_bf16 xla_downcast_bf16".split(), _OFF),
        "neuron_rt_stochastic_rounding_en": _OFF,
        **_without_effect(NO_EFFECT["precision"]),
        "parallel_layers_reduce_dtype": Key(("bf16", "fp32"), "bf16"),
    },
    "compiler_flags": _TEXT,
    "compiler_cache_url": _TEXT,
    "bucket_size_collectives": _SIZE,
    "neuron_rt_exec_timeout": _SIZE,
    **_without_effect(NO_EFFECT[""]),
}
