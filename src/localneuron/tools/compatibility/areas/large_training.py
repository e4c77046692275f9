"""NxD Core's training half, and NxD Training."""

from localneuron.libraries.nxd_training import schema
from localneuron.tools.compatibility.behaviours import DEPARTURE, INFERRED, MANUAL

_RAISES = "`NotImplementedError`."

NOT_BUILT = [
    ("NxD's expert parallelism and S3 checkpoints; your own `tracer_cls`", _RAISES),
    (
        "Token shuffling in `MoE`; groups and padding modes in parallel convolutions; `NeuronHooksCallback`",
        _RAISES,
    ),
    ("`max_norm`, `scale_grad_by_freq` and `sparse` of `ParallelEmbedding`; LoRA on convolutions", _RAISES),
    (
        "In NxD Training: Mixtral, DPO or ORPO with context parallelism, `novograd`, blended data sets, "
        "and the converter's `--model_style megatron`",
        _RAISES,
    ),
    ("NxD Training's Lightning modules, such as `BaseModelModule` and `BaseDataModule`", _RAISES),
    ("NeMo Megatron", "The import raises, and names the YAML launcher."),
]

BEHAVIOURS = {
    "Training large models": [
        ("Tensor-parallel ranks are neighbours, and pipeline stages lie furthest apart.", INFERRED),
        ("A layer's size must divide by the degree, unless it is padded.", MANUAL),
        (
            "`model.to(device)` drops the marks of split parameters; `move_model_to_device` keeps them.",
            MANUAL,
        ),
        ("Copied key-value heads lie as 0, 1, 0, 1 on Trn1, and as 0, 0, 1, 1 on Trn2.", INFERRED),
        ("Outside its layers, a pipelined model must be traceable by `torch.fx`.", MANUAL),
        ("Each pass of a microbatch is a graph, and so is each transfer between stages.", INFERRED),
        ("Shapes may change from one `run_train` to the next, and `pad=True` works in training.", DEPARTURE),
        ("A gradient norm counts copied heads once, and label smoothing is PyTorch's.", DEPARTURE),
        ("Layers made on the device also draw their weights on the CPU, and then cut them.", DEPARTURE),
        ("`pad_model` leaves alone a layer whose size is no multiple of the heads.", DEPARTURE),
        ("A trial run or a dry run writes no NxD checkpoint, and deletes none.", DEPARTURE),
        (
            "NxD Training's bf16 modes use bf16 tensors, not `XLA_USE_BF16`, so the loss is in fp32.",
            DEPARTURE,
        ),
        ("Without `transpose_nki_inputs`, flash attention takes its inputs in either layout.", DEPARTURE),
        ("The arguments and weights of `modules.moe` and of the parallel convolutions.", INFERRED),
        ("An expert at its capacity keeps the first tokens. The load balancing loss is 1 at best.", INFERRED),
        ("Ring attention gathers all keys and values, and predictions follow that.", DEPARTURE),
        (
            "DPO's reference is `resume_from_checkpoint`, also in a run that resumes from a later one.",
            INFERRED,
        ),
        ("ORPO's likelihood term is the mean over each chosen answer's tokens.", INFERRED),
        ("NxD Training packs whole records, and shuffles in an order of its own.", DEPARTURE),
    ],
}

_IDLE_KEYS = [
    f"`{f'{path}.{name}'.lstrip('.')}`" for path, names in schema.NO_EFFECT.items() for name in names.split()
]

NO_EFFECT = [
    (
        "NxD's `async_save`, `num_workers`, `save_serially`, `sequential_move_factor` and "
        "`num_workers_per_step`",
        "All ranks work at once, and a save has ended when its call returns.",
    ),
    ("`--load_xser` of the checkpoint converter", "Either serialization is recognised."),
    ("`sequence_parallel` and `lnc_size` of NxD's config", "The layers and the instance decide."),
    ("`grad_norm_groups` of `NeuronZero1Optimizer`", "The norm is always the whole model's."),
    ("`use_spmd_rank` of `ParallelEmbedding`, in training", "Each rank records its own graph."),
    ("`lnc` and `hardware_type` of `nki_flash_attn_func`", "Its grid is always the batch by the heads."),
    (
        "`deallocate_pipeline_outputs`, `fuse_microbatches` and `use_model_wrapper` of `NxDPPModel`",
        "A stage keeps its outputs until their backward pass.",
    ),
    (
        "`opt_args` of `NeuronLTModule`; `mixed_precision_enabled` of its plugin",
        "Use `opt_kwargs` and the config.",
    ),
    (
        "`rank_id`, `seed`, `mixed_precision`, `lnc` and `hardware_type` of `nki_ring_attn_func`",
        "It is made of PyTorch's operators, and knows its rank.",
    ),
    (
        "`block_size`, `use_torch_block_wise` and `logical_nc_config` of `ExpertMLPs`; `sinkhorn_tol`",
        "Without a capacity, every expert computes every token. Sinkhorn takes all its iterations.",
    ),
    ("NxD Training's dropout settings, with a warning", "The decoder has no dropout."),
    (
        f"NxD Training's {', '.join(_IDLE_KEYS)} and `model.optim.capturable`",
        "The launcher has no such choice.",
    ),
]
