"""`inference_demo`: compile a language model with NxD Inference, generate, check and benchmark."""

import argparse
import ast
import copy
import json
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from localneuron import files, settings
from localneuron.cli.command import run_command
from localneuron.errors import InputError, LocalNeuronError, NotBuiltError
from localneuron.files import atomic_update
from localneuron.settings.declare import temporarily
from localneuron.settings.serving import HANDLE_SPECIAL_SCALAR

_MODEL_TYPES = "llama", "mistral", "mixtral", "qwen2", "qwen3", "dbrx"
# Each of these is a field of NeuronConfig, with dashes.
_WHOLE = """
    batch_size cc_pipeline_tiling_factor cp_degree ctx_batch_size ep_degree kv_cache_batch_size
    local_ranks_size logical_nc_config logical_neuron_cores max_batch_size max_context_length max_length
    max_new_tokens medusa_speculation_length n_active_tokens n_positions num_medusa_heads pa_block_size
    pa_num_blocks pp_degree seq_len spec_batch_size speculation_length start_rank_id tkg_batch_size tp_degree
    kv_cache_padding_size weight_gather_seq_len_threshold world_size
""".split()
_TEXT = """
    attention_dtype cast_type padding_side quantization_dtype quantization_type quantized_checkpoints_path
    activation_quantization_type rpl_reduce_dtype torch_dtype
""".split()
_LISTS = "context_encoding_buckets prefix_buckets token_generation_buckets".split()
_SWITCHES = """
    allow_input_truncation apply_seq_ids_mask async_mode attn_block_tkg_nki_kernel_cache_update
    attn_block_tkg_nki_kernel_enabled attn_tkg_builtin_kernel_enabled
    attn_tkg_nki_kernel_enabled bucket_n_active_tokens enable_bucketing enable_eagle_draft_input_norm
    enable_eagle_speculation enable_fused_speculation flash_decoding_enabled fused_qkv is_block_kv_layout
    is_continuous_batching is_medusa is_prefix_caching k_cache_transposed kv_cache_quant mlp_kernel_enabled
    mlp_kernel_fuse_residual_add on_cpu output_logits qkv_kernel_enabled qkv_kernel_nbsd_layout quantized
    quantized_mlp_kernel_enabled rmsnorm_quantize_kernel_enabled save_sharded_checkpoint
    sequence_parallel_enabled skip_sharding skip_warmup vocab_parallel disable_kv_cache_tiling
    enable_spill_reload_dge fused_rmsnorm_skip_gamma layer_boundary_markers qkv_kernel_fuse_residual_add
""".split()
_OTHER_FIELDS = "attn_kernel_enabled", "quantize_clamp_bound", "trace_tokengen_model"
# And these of MoENeuronConfig.
_EXPERT_SWITCHES = (
    "disable_normalize_top_k_affinities early_expert_affinity_modulation fused_shared_experts".split()
)
_EXPERT_FIELDS = *_EXPERT_SWITCHES, "capacity_factor", "router_act_fn", "router_dtype"
_OTHER_SWITCHES = """
    benchmark compile_dry_run compile_only do_sample dynamic enable_lora hlo_debug on_device_sampling
    enable_chunked_prefill enable_torch_dist skip_compile
""".split()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="inference_demo", description="Compile and run a language model.")
    # A script that onboards a model adds it to this table. Importing it only for --help would be slow.
    added = getattr(sys.modules.get("localneuron.libraries.nxdi.models"), "MODEL_TYPES", {})
    parser.add_argument("--model-type", choices=sorted({*_MODEL_TYPES, *added}), required=True)
    parser.add_argument("--task-type", choices=["causal-lm"], required=True)
    run = parser.add_subparsers(required=True, metavar="run").add_parser("run")

    def add(name: str, **keywords: Any) -> None:
        run.add_argument(*dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]), dest=name, **keywords)

    for name in ("model_path", "compiled_model_path"):
        add(name, required=True)
    add("prompt", action="append", required=True)
    for name in (
        *_WHOLE,
        "num_tokens_to_check",
        "max_lora_rank",
        "max_loras_on_cpu",
        "draft_model_tp_degree",
    ):
        add(name, type=int)
    for name in (*_TEXT, "draft_model_path", "compiled_draft_model_path", "expected_outputs_path"):
        add(name)
    for name in (*_LISTS, "input_start_offsets"):
        add(name, nargs="+", type=int)
    for name in (*_SWITCHES, *_EXPERT_SWITCHES, *_OTHER_SWITCHES):
        add(name, action="store_true")
    for name, default in (
        *(("top_k", 1), ("top_p", 1.0), ("temperature", 1.0), ("global_topk", 256), ("pad_token_id", 0)),
        *(
            ("max_loras", 1),
            ("max_num_seqs", 0),
            ("divergence_difference_tol", 0.001),
            ("benchmark_report_path", "./benchmark_report.json"),
        ),
    ):
        add(name, type=type(default), default=default)
    modes = "skip-accuracy-check", "token-matching", "logit-matching"
    add("check_accuracy_mode", choices=modes, default=modes[0])
    add("tol_map", type=_tolerances)
    for name in ("modules_to_not_convert_file", "medusa_tree_json", "token_tree_json", "compiler_args"):
        add(name)
    for name in ("capacity_factor", "quantize_clamp_bound"):
        add(name, type=float)
    add("router_act_fn")
    add("router_dtype")
    add("attn_kernel_enabled", action=argparse.BooleanOptionalAction)
    for name in ("block_kv_layout", "prefix_caching"):
        run.add_argument(f"--enable-{name.replace('_', '-')}", dest=f"is_{name}", action="store_true")
    add("lora_ckpt_path", action="append")
    add("adapter_id", action="append")
    add("target_modules", nargs="+")
    run.add_argument("--no-trace-tokengen-model", dest="trace_tokengen_model", action="store_false")
    return parser


def _tolerances(text: str) -> dict[Any, Any]:
    try:
        return {
            count: (float(absolute), float(relative))
            for count, (absolute, relative) in ast.literal_eval(text).items()
        }
    except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError):
        raise argparse.ArgumentTypeError('write it as "{5: (1e-5, 0.01), None: (1e-5, 0.05)}"') from None


def _exemptions(path: str | None) -> dict[str, Any]:
    """Read the modules that are not to be quantized: one list, or one each for the model and its draft."""
    if path is None:
        return {}
    subject = f"Invalid modules file: {path}"
    table = files.parse_object(files.read_text(path, "modules file"), subject)
    parts = {
        "": table.get("model", table),
        "draft_model_": table.get("draft_model", {"modules_to_not_convert": []}),
    }
    found = {}
    for prefix, part in parts.items():
        names = part.get("modules_to_not_convert") if isinstance(part, dict) else None
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise InputError(subject, cause="it needs modules_to_not_convert, a list of names")
        found[f"{prefix}modules_to_not_convert"] = names
    return found


def _tree(path: str, kind: str) -> Any:
    try:
        return json.loads(files.read_text(path, kind))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"Invalid {kind}: {path}", cause=f"it is not JSON ({error})") from None


def _start_rank(args: argparse.Namespace) -> int:
    """Return this node's first rank, from the number that its launcher gave it."""
    nodes = settings.WORLD_SIZE.get()
    if (args.local_ranks_size or 0) * nodes != (args.tp_degree or 1):
        raise InputError(
            "--enable-torch-dist cannot place this node",
            cause=f"WORLD_SIZE={nodes} times --local_ranks_size is not --tp-degree",
            fix="Start one process on each node with torchrun, or pass --start_rank_id instead.",
        )
    return settings.RANK.get() * args.local_ranks_size


def _models(args: argparse.Namespace) -> tuple[Any, Any]:
    """Build the model, and any draft model that is compiled separately."""
    from localneuron.libraries.nxdi import inference_config, models, neuron_config

    if args.model_type not in models.MODEL_TYPES:
        raise NotBuiltError(
            f"{args.model_type} is not built", cause=f"these are: {', '.join(models.MODEL_TYPES)}"
        )
    model_cls = models.MODEL_TYPES[args.model_type][args.task_type]
    names = *_WHOLE, *_TEXT, *_LISTS, *_SWITCHES, *_OTHER_FIELDS
    keywords = {name: value for name in names if (value := getattr(args, name)) is not None}
    keywords |= {name: value for name in _EXPERT_FIELDS if (value := getattr(args, name))}
    if args.enable_torch_dist:  # Loading waits for every node, so no process group is needed.
        keywords["start_rank_id"] = _start_rank(args)
    if args.enable_chunked_prefill:
        keywords["chunked_prefill_config"] = {"max_num_seqs": args.max_num_seqs}
    if args.token_tree_json:
        keywords["token_tree_config"] = _tree(args.token_tree_json, "token tree")
    if args.on_device_sampling:
        keywords["on_device_sampling_config"] = neuron_config.OnDeviceSamplingConfig(**vars(args))
    if args.medusa_tree_json:
        keywords["medusa_tree"] = _tree(args.medusa_tree_json, "Medusa tree")
    if args.is_medusa and args.check_accuracy_mode != "skip-accuracy-check":
        raise neuron_config.ConfigError(
            "Accuracy checking not supported for Medusa",
            cause="the real inference_demo refuses it",
            fix="Leave out --check-accuracy-mode.",
        )
    if args.enable_lora:
        keywords["lora_config"] = neuron_config.LoraServingConfig(
            args.max_loras, args.lora_ckpt_path, args.max_lora_rank, args.target_modules
        )
    wanted = model_cls.get_neuron_config_cls()(**keywords, **_exemptions(args.modules_to_not_convert_file))

    def config_of(path: str, wanted: Any) -> Any:
        return model_cls.get_config_cls()(wanted, load_config=inference_config.load_pretrained_config(path))

    config, draft = config_of(args.model_path, wanted), None
    if wanted.speculation_length and args.draft_model_path:
        own = copy.deepcopy(wanted)
        own.speculation_length, own.enable_fused_speculation, own.trace_tokengen_model = 0, False, True
        own.quantized, own.lora_config, own.async_mode = False, None, False
        own.modules_to_not_convert = own.draft_model_modules_to_not_convert or own.modules_to_not_convert
        own.tp_degree = args.draft_model_tp_degree or own.tp_degree
        draft_config = config_of(args.draft_model_path, own)
        if wanted.enable_fused_speculation:
            fused = inference_config.FusedSpecNeuronConfig
            config.fused_spec_config = fused(model_cls._model_cls, draft_config, args.draft_model_path)
        else:
            draft = model_cls(args.draft_model_path, draft_config)
    return model_cls(args.model_path, config), draft


def _prepare(args: argparse.Namespace, model: Any, draft: Any) -> bool:
    """Compile and load, as far as the flags ask. Returns whether the models can run."""
    from localneuron.libraries.sharded import checkpoints

    if (
        args.quantized
        and not args.compile_dry_run
        and not checkpoints.exists(args.quantized_checkpoints_path)
    ):
        model.save_quantized_state_dict(args.model_path, model.config)
    if args.on_cpu:
        model.to_cpu()
        return True
    placed = {model: args.compiled_model_path}
    if draft is not None:
        placed[draft] = args.compiled_draft_model_path or f"{args.compiled_model_path}/draft"
    if not args.skip_compile:
        print("Compiling and saving model...")
        for each, path in placed.items():
            for graph in each.models if args.compiler_args else ():
                graph.compiler_args = f"{graph.compiler_args or ''} {args.compiler_args}"
            each.compile(path, debug=args.hlo_debug, dry_run=args.compile_dry_run)
    if args.compile_only or args.compile_dry_run:
        return False
    print("Loading model to Neuron...")
    began = time.perf_counter()
    for each, path in placed.items():
        each.load(path)
    print(f"Total model loading time: {time.perf_counter() - began} seconds")
    return True


def _generation_config(args: argparse.Namespace, config: Any, hf: Any) -> Any:
    """Apply the flags to the checkpoint's generation config, which often has extra end tokens."""
    path = Path(args.model_path, "generation_config.json")
    table = {"eos_token_id": getattr(config, "eos_token_id", None)}
    if path.is_file():
        table |= files.parse_object(files.read_text(path, "config"), f"Invalid config: {path}")
    for name in ("top_k", "top_p", "temperature"):
        table.pop(name, None)
        table |= {name: getattr(args, name)} if args.do_sample else {}
    return hf.GenerationConfig(**table | {"do_sample": args.do_sample, "pad_token_id": args.pad_token_id})


def _run(args: argparse.Namespace) -> int:
    import torch

    from localneuron.libraries import extras
    from localneuron.libraries.nxdi import accuracy, benchmark

    model, draft = _models(args)
    if not _prepare(args, model, draft):
        return 0
    hf, draft = extras.transformers(), model if args.is_medusa else draft
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(args.model_path, padding_side=model.padding_side)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the tokenizer in {args.model_path}", cause=str(error)[:300]) from None
    tokenizer.pad_token = tokenizer.eos_token
    with atomic_update(args.compiled_model_path) as new:
        tokenizer.save_pretrained(new)
    generation = _generation_config(args, model.config, hf)
    expected = args.expected_outputs_path and torch.load(args.expected_outputs_path, weights_only=True)
    checked = {
        "prompt": args.prompt[0],
        "num_tokens_to_check": args.num_tokens_to_check,
        "draft_model": draft,
        "input_start_offsets": args.input_start_offsets,
    }
    try:
        if args.check_accuracy_mode == "token-matching":
            accuracy.check_accuracy(model, tokenizer, generation, expected, **checked)
        elif args.check_accuracy_mode == "logit-matching":
            limits = {"divergence_difference_tol": args.divergence_difference_tol, "tol_map": args.tol_map}
            accuracy.check_accuracy_logits(
                model, tokenizer, generation, expected_logits=expected, **limits, **checked
            )
    except AssertionError as error:
        if isinstance(error, LocalNeuronError):
            raise
        print(f"The accuracy check failed: {error}", file=sys.stderr)
        return 1
    print(f"\nGenerating outputs...\nPrompts: {args.prompt}")
    keywords = {
        "generation_config": generation,
        "adapter_ids": args.adapter_id,
        "input_start_offsets": args.input_start_offsets,
        "max_length": model.neuron_config.max_length,
    }
    _, texts = accuracy.get_generate_outputs(model, args.prompt, tokenizer, draft_model=draft, **keywords)
    print("Generated outputs:", *(f"Output {number}: {text}" for number, text in enumerate(texts)), sep="\n")
    if args.benchmark:
        benchmark.benchmark_sampling(
            model, draft, generation, benchmark_report_path=args.benchmark_report_path
        )
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    # The real command sets this variable itself, but not for quantised activations alone.
    uses_e4m3 = (args.quantized and args.quantization_dtype == "f8e4m3") or args.kv_cache_quant
    with temporarily(HANDLE_SPECIAL_SCALAR.name, "1") if uses_e4m3 else nullcontext():
        return run_command(lambda: _run(args))


if __name__ == "__main__":
    sys.exit(main())
