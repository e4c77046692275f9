"""The compatibility rows of the libraries that serve language models."""

from localneuron.tools.compatibility.behaviours import DEPARTURE, INFERRED, MANUAL

NOT_BUILT = [
    ("vLLM and Optimum Neuron", "They are not shipped. The `forward` that vLLM calls is built."),
    (
        "NxD Inference: Medusa, Mllama, chunked prefill, `inputs_embeds`, dynamic rope scaling, "
        "quantised or adapted experts, and context, pipeline, expert or multi-instance parallelism",
        "`NotImplementedError`.",
    ),
    (
        "Hand-written HLO under `xla_hlo_call`",
        "`NotImplementedError`, when the function is called.",
    ),
    (
        "`torch.jit.save` of a `ModelBuilder`'s model",
        "`NotImplementedError`. An application's `compile` saves one.",
    ),
    (
        "transformers-neuronx: EAGLE, several instances, beams, sparse attention, OPT-350m, its HLO "
        "`compiler`, and a proposer or an acceptor of your own",
        "`NotImplementedError`.",
    ),
]

BEHAVIOURS = {
    "Serving language models": [
        (
            "An illegal tensor-parallel degree is refused when compiling; the device refuses it at load.",
            DEPARTURE,
        ),
        (
            "Heads that do not divide are repeated up to the degree, or made one for each query and padded.",
            MANUAL,
        ),
        ("Without `torch_dtype`, `load_pretrained_config` sets the checkpoint's type.", INFERRED),
        ("A sum between cores is of their rounded terms, added in fp32 and rounded once.", INFERRED),
        ("The Llama and Qwen2 classes apply no sliding window, and warn where one would matter.", INFERRED),
        (
            "A guess is kept only if the target picks it, so sampling keeps fewer than on the device.",
            DEPARTURE,
        ),
        (
            "Without `capacity_factor`, every expert computes every token of a prompt, in predictions too.",
            DEPARTURE,
        ),
        (
            "Their NEFFs skip the compile cache, and leave work files only under `BASE_COMPILE_WORK_DIR`.",
            DEPARTURE,
        ),
        ("`benchmark_sampling` generates once, and reports predicted times.", DEPARTURE),
        (
            "In transformers-neuronx, `sample` picks the end token only for Llama, Mistral and Mixtral.",
            INFERRED,
        ),
        ("After `cpu_compile` with `on_device_embedding`, its `save` also writes the weights.", MANUAL),
        ("A checkpoint's weights that the model lacks are dropped, with a warning.", INFERRED),
    ],
}

NO_EFFECT = [
    (
        "NxD Inference's `*_kernel_*` switches, `fused_qkv`, `sequence_parallel_enabled`, "
        "`flash_decoding_enabled`, `vocab_parallel`, `async_mode`, `k_cache_transposed`, "
        "`cc_pipeline_tiling_factor`, `weights_to_skip_layout_optimization`, "
        "`lora_memory_transpose`, `lora_shard_linear_layer`; `glu_mlp` of a built-in model",
        "They tune the device's kernels and layouts. Results and predictions are those of the plain graph.",
    ),
    (
        "Its `n_positions`, `n_active_tokens`, `buckets`, `bucket_n_active_tokens`, `max_new_tokens`, "
        "`draft_model_modules_to_not_convert`",
        "Sizes follow from `seq_len` and the lists of buckets, and a draft has its own config.",
    ),
    (
        "`is_continuous_batching`, `apply_seq_ids_mask`",
        "Every model takes `seq_ids`, and writes only those rows.",
    ),
    (
        "`skip_warmup`; `debug` of `compile`; `num_runs` and `target` of `benchmark_sampling`",
        "A graph is built at its first call, always has source lines, and has one predicted time.",
    ),
    (
        "`slot_mapping`, `full_context_lens`, and the other extra arguments of `forward`",
        "They follow from the positions and `block_table`.",
    ),
    (
        "`ModelBuilder`'s `router`, `bucket_config`, `priority_model_idx` and its further keywords",
        "A call's shapes choose its graph.",
    ),
    ("`stages` and `rank_id` of NxD's `topk`", "It takes one stage, and needs no rank."),
    ("`synced_gpus` of `generate`", "There is one process."),
    ("`max_parallel_compilations` of `parallel_model_trace`", "Ranks are traced one after the other."),
    (
        "transformers-neuronx's `unroll`, `context_unroll`, `init_n_active_tokens`, `trust_remote_code`, "
        "`top_p_min_tokens`, `quantize_method`, and the "
        "layout, fusion, sharding and `group_query_attention` fields of its `NeuronConfig`",
        "They tune that library's own graphs, and this one runs NxD Inference's.",
    ),
    (
        "`colorize` of `logit_validation`; `generation_config` of `check_accuracy_logits`",
        "The report is plain, and the check is greedy.",
    ),
]
