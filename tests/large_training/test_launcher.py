"""NxD Training's YAML files, against Hugging Face's Llama in one CPU process."""

import json
import re
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import neuronx_distributed_training
from distributed.launch import succeeded
from localneuron.errors import DeviceError
from localneuron.libraries.nxd_training import config, data, plan
from neuronx_distributed.scripts import checkpoint_converter
from serving.llm import generate, greedy, served
from support import command

ON_CPU = {"NXD_CPU_MODE": "1", "GLOO_SOCKET_IFNAME": "lo"}
ANY_SIZE = {"LOCALNEURON_ANY_WORLD_SIZE": "1"}
EXPERIMENT = Path("nemo_experiments/tiny_llama")
PRETRAINED = "exp_manager.resume_from_checkpoint=sharded"
WORDS = ["python", "-m", "neuronx_distributed_training", "llama.yaml"]


def train(*overrides, **variables):
    return succeeded(command(*WORDS, *overrides, **variables)).stdout


def logged(name, output):
    return [float(value) for value in re.findall(rf"\b{name}=(\S+)", output)]


def convert(direction, source, target, *options):
    words = [f"--convert_{direction}_full_state", f"--input_dir={source}", f"--output_dir={target}"]
    checkpoint_converter.main([*words, "--config=start/config.json", "--qkv_linear=True", *options])


def trained_on_cpu(model, ids, objective=None, copies=1):
    """The losses and gradient norms of what `llama.yaml` says."""
    groups = [{"params": [p for p in model.parameters() if min(p.dim(), 2) == dim]} for dim in (2, 1)]
    optimizer = torch.optim.AdamW([groups[0] | {"weight_decay": 0.1}, groups[1]], 1e-2, (0.9, 0.95), 1e-4, 0)
    schedule, history = transformers.get_linear_schedule_with_warmup(optimizer, 1, 8), []
    for _ in range(4):
        loss = objective() if objective else model(ids, labels=ids).loss
        loss.backward()
        named = model.named_parameters()
        counted = [p.grad for name, p in named for _ in range(copies if re.search("[kv]_proj", name) else 1)]
        norm = torch.nn.utils.get_total_norm(counted)
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 0.5, norm)
        history.append((loss.item(), norm.item()))
        optimizer.step(), optimizer.zero_grad(), schedule.step()
    return [list(column) for column in zip(*history, strict=True)]


def train_resume_and_convert(tensor, pipeline, data, copies=1, more=(), experts=1, **variables):
    """Leaves a Hugging Face model in `trained`."""
    options = f"--tp_size={tensor}", f"--pp_size={pipeline}", f"--kv_size_multiplier={copies}"
    options += (f"--ep_size={experts}",)
    convert("from", "start", "sharded", *options, "--save_xser=True")
    overrides = (
        PRETRAINED,
        f"trainer.devices={tensor * pipeline * data}",
        f"distributed_strategy.tensor_model_parallel_size={tensor}",
        f"distributed_strategy.pipeline_model_parallel_size={pipeline}",
        f"distributed_strategy.kv_replicator={copies}",
        f"distributed_strategy.expert_model_parallel_size={experts}",
        "exp_manager.create_tensorboard_logger=True",
        *more,
    )
    output = train(*overrides, "trainer.max_steps=2", **variables) + train(*overrides, **variables)
    (last,) = (EXPERIMENT / "checkpoints").iterdir()
    assert "Resumed from step 2" in output and last.name == "tiny--step=4-consumed_samples=32.0.ckpt"
    convert("to", last / "model", "trained", *options)
    return output


@pytest.mark.parametrize(
    ("degrees", "variables"),
    [
        pytest.param((2, 2, 1), ON_CPU, id="2x2-cpu"),
        pytest.param((4, 1, 1, 2), ON_CPU, id="copied-keys-cpu", marks=pytest.mark.exhaustive),
        pytest.param((2, 2, 2), {}, id="2x2x2-device", marks=pytest.mark.exhaustive),
    ],
)
def test_a_llama_matches_single_process_training_resumes_and_converts(workplace, degrees, variables):
    output, (model, ids) = train_resume_and_convert(*degrees, **variables), workplace
    losses, norms = trained_on_cpu(model, ids, copies=degrees[3] if len(degrees) > 3 else 1)
    assert logged("reduced_train_loss", output) == pytest.approx(losses, rel=1e-4)
    assert logged("gradient_norm", output) == pytest.approx(norms, rel=1e-3)
    board = EventAccumulator(str(EXPERIMENT)).Reload().Scalars("reduced_train_loss")
    assert [(each.step, each.value) for each in board] == [
        (i, pytest.approx(x, rel=1e-4)) for i, x in enumerate(losses, 1)
    ]
    converted = transformers.AutoModelForCausalLM.from_pretrained("trained")
    assert_close(converted.state_dict(), model.state_dict(), rtol=0, atol=2e-4)
    prompt = torch.as_tensor(ids)[:1, :4]
    assert_close(generate(served("trained", "compiled", tp_degree=2), prompt), greedy(converted, prompt))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["bf16SR", "mixed_precision", "mixed_precisionSR", "autocast"])
def test_each_precision_trains_in_bf16(workplace, kind):
    convert("from", "start", "sharded")
    output = train(PRETRAINED, f"precision.type={kind}", "model.optim.name=adamw_fp32OptState")
    losses, expected = logged("reduced_train_loss", output), trained_on_cpu(*workplace)[0]
    assert losses == pytest.approx(expected, rel=2e-2) and losses != pytest.approx(expected, rel=1e-5)
    assert {x.dtype for x in torch.load(next(EXPERIMENT.glob("*/*/model/*.pt"))).values()} == {torch.bfloat16}


@pytest.mark.exhaustive
def test_after_precompiling_nothing_is_compiled(workplace):
    overrides = (
        "compiler_cache_url=cache",
        "trainer.devices=2",
        "distributed_strategy.pipeline_model_parallel_size=2",
    )
    assert "Total failed compilations: 0" in (lambda r: r.stdout + r.stderr)(
        command(*WORDS, *overrides, COMPILE="1")
    )
    compiled = set(Path("cache").rglob("*.neff"))
    assert compiled and not EXPERIMENT.exists()
    assert len(logged("reduced_train_loss", train(*overrides))) == 4
    assert set(Path("cache").rglob("*.neff")) == compiled


def save_tokenizer():
    vocabulary = {str(number): number for number in range(31)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="30").save_pretrained("words")


def preference_losses(model, kind, rows):
    """What `llama.yaml` gives for rows of a prompt and its two answers."""

    def scores():
        found = []
        for prompt, answer in ((row[0], answer) for row in rows for answer in row[1:]):
            ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
            found.append(-model(ids, labels=labels).loss * (len(answer) if kind == "dpo" else 1))
        return torch.stack(found).view(-1, 2).T

    def loss():
        chosen, rejected = scores() - first if kind == "dpo" else scores()
        if kind == "dpo":
            return -(0.5 * (chosen - rejected)).sigmoid().log().mean()
        return -(chosen + 0.5 * (chosen.exp().logit() - rejected.exp().logit()).sigmoid().log()).mean()

    first = scores().detach()
    return trained_on_cpu(model, None, loss)[0]


@pytest.mark.parametrize(
    ("kind", "degrees", "variables"),
    [
        ("dpo", (1, 2, 1), ON_CPU),
        pytest.param("dpo", (1, 1, 2), {}, marks=pytest.mark.exhaustive),
        pytest.param("orpo", (2, 1, 1), ON_CPU, marks=pytest.mark.exhaustive),
    ],
)
def test_dpo_and_orpo_learn_across_a_resume(workplace, kind, degrees, variables):
    model, ids = workplace
    save_tokenizer()
    rows = [(row[: 2 + i // 2], row[5 : 6 + i % 3], row[4:5]) for i, row in enumerate((ids % 30).tolist())]
    texts = ([" ".join(map(str, part)) for part in row] for row in rows)
    records = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in texts]
    Path("train.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = (
        {"dpo": "kl_beta=0.5", "orpo": "beta=0.5"}[kind],
        "max_prompt_length=3",
        "truncation_mode=keep_end",
    )
    more = "data.tokenizer.type=words", *(f"model_alignment_strategy.{kind}.{x}" for x in options)
    output = train_resume_and_convert(*degrees, more=more, **variables)
    rows = [(p if len(p) + len(good) < 8 else p[-3:], [*good, 30], [*bad, 30]) for p, good, bad in rows]
    assert logged("reduced_train_loss", output) == pytest.approx(
        preference_losses(model, kind, rows), rel=1e-3
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["dpo", "orpo"])
def test_context_parallelism_sums_the_parts_of_an_answer(workplace, kind):
    save_tokenizer(), convert("from", "start", "sharded")
    Path("train.jsonl").write_text(
        (json.dumps({"prompt": "1 2", "chosen": "3 4 5 6", "rejected": "7 8 9"}) + "\n") * 8
    )
    beta = f"model_alignment_strategy.{kind}.{'kl_beta' if kind == 'dpo' else 'beta'}=0.5"
    split = (
        "trainer.devices=2",
        "distributed_strategy.context_parallel_size=2",
        "model.fusions.ring_attention=True",
    )
    output = train(PRETRAINED, "data.tokenizer.type=words", beta, *split, **ON_CPU)
    expected = preference_losses(workplace[0], kind, [([1, 2], [3, 4, 5, 6, 30], [7, 8, 9, 30])])
    assert logged("reduced_train_loss", output) == pytest.approx(expected, rel=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variables", [ON_CPU, {}])
def test_context_parallelism_matches_single_process_training(workplace, variables):
    convert("from", "start", "sharded")
    split = "trainer.devices=2", "distributed_strategy.context_parallel_size=2"
    output = train(PRETRAINED, *split, "model.fusions.ring_attention=True", **variables)
    losses, norms = trained_on_cpu(*workplace)
    assert logged("reduced_train_loss", output) == pytest.approx(losses, rel=1e-4)
    assert logged("gradient_norm", output) == pytest.approx(norms, rel=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("context", [1, 2])
def test_a_predicted_step_has_the_global_batch_at_any_context_parallel_degree(workplace, context):
    overrides = ["trainer.devices=2", f"distributed_strategy.context_parallel_size={context}"]
    overrides += [
        "model.fusions.ring_attention=True",
        "data.seq_length=2048",
        "model.encoder_seq_length=2048",
    ] * (context > 1)
    succeeded(command("localneuron", "check", "--dry", "--json=report.json", "--", *WORDS, *overrides))
    speed = json.loads(Path("report.json").read_text())["instances"][0]["speed"]
    assert speed["throughput"] * speed["ms"] / 1e3 == pytest.approx(8)  # global_batch_size


def test_fine_tuning_an_adapter_learns_only_the_answers(workplace):
    model, _ = workplace
    save_tokenizer()
    Path("train.jsonl").write_text((json.dumps({"input": "1 2", "output": "3"}) + "\n") * 16)
    convert("from", "start", "sharded", "--tp_size=2")
    sft = (
        "sft.packing=True",
        "peft.lora_dropout=0",
        "peft.load_lora_from_ckpt=False",
        "peft.target_modules=[qkv_proj,down_proj]",
    )
    overrides = (
        "trainer.devices=2",
        "distributed_strategy.tensor_model_parallel_size=2",
        "data.val_dir=train.jsonl",
    )
    output = train(
        PRETRAINED,
        *overrides,
        "data.tokenizer.type=words",
        *(f"model_alignment_strategy.{x}" for x in sft),
        **ON_CPU,
    )
    convert("to", next(EXPERIMENT.glob("checkpoints/*")), "trained")
    tuned = transformers.AutoModelForCausalLM.from_pretrained("trained")
    ids, labels = torch.tensor([[1, 2, 3, 30] * 2]), torch.tensor([[-100, -100, 3, 30] * 2])
    before, after = (each(ids, labels=labels).loss.item() for each in (model, tuned))
    assert logged("reduced_train_loss", output)[0] == pytest.approx(before, rel=1e-4)
    assert logged("val_loss", output)[-1] == pytest.approx(after, rel=1e-4) and after < before - 0.05
    assert torch.equal(tuned.lm_head.weight, model.lm_head.weight)


@pytest.mark.exhaustive
def test_a_megatron_model_learns_from_indexed_files_alike_at_any_degree(workplace):
    save_indexed("text", np.arange(200) % 5)
    sizes = "num_layers=2 hidden_size=16 num_attention_heads=2 vocab_size=6 qkv_linear=False".split()
    overrides = (
        "model_source=megatron",
        "data.train_dir=null",
        "data.data_prefix=[1,text]",
        "exp_manager.resume_if_exists=False",
    )
    overrides += *(f"model.{each}" for each in sizes), "exp_manager.create_checkpoint_callback=False"
    alone = logged("reduced_train_loss", train(*overrides, **ON_CPU))
    split = train(
        *overrides, "trainer.devices=2", "distributed_strategy.tensor_model_parallel_size=2", **ON_CPU
    )
    assert alone[0] == pytest.approx(np.log(6), rel=0.1) and alone[3] < alone[0] - 0.05
    assert logged("reduced_train_loss", split) == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "attention_dropout",
        *(pytest.param(f"{x}_dropout", marks=pytest.mark.exhaustive) for x in ("hidden", "ffn")),
    ],
)
def test_dropout_changes_training_and_not_validation(workplace, name):
    """Its rate of learning is 0, so nothing else tells the steps apart."""
    sizes = "num_layers=1 hidden_size=16 num_attention_heads=2 vocab_size=31 init_method_std=1 optim.lr=0"
    overrides = "model_source=megatron data.val_dir=train.jsonl exp_manager.create_checkpoint_callback=False"
    overrides += "".join(f" model.{each}" for each in (*sizes.split(), f"{name}=0.5"))
    output = train(*overrides.split(), **ON_CPU)
    (validated,) = {round(loss, 3) for loss in logged("val_loss", output)}
    assert len({validated, *(round(loss, 3) for loss in logged("reduced_train_loss", output))}) == 5


@pytest.mark.exhaustive
def test_dropout_runs_on_the_device_across_ranks_and_stages(workplace):
    sizes = "num_layers=2 hidden_size=16 num_attention_heads=2 vocab_size=32"
    sizes += " share_embeddings_and_output_weights=False"
    sizes += (
        " hidden_dropout=0.1 attention_dropout=0.1 ffn_dropout=0.1 activations_checkpoint_granularity=full"
    )
    overrides = "model_source=megatron", "trainer.devices=2", *(f"model.{each}" for each in sizes.split())
    for kind in ("tensor", "pipeline"):
        split = f"distributed_strategy.{kind}_model_parallel_size=2", f"name={kind}"
        losses = logged("reduced_train_loss", train(*overrides, *split))
        assert losses[0] == pytest.approx(np.log(32), rel=0.05) and losses[3] < losses[0]


MIXTURE = ["name=tiny_mixtral", "exp_manager.name=tiny_llama"] + [
    f"model.moe.{each}" for each in ("num_experts=4", "top_k=2", "router_aux_loss_coef=0.1")
]


def save_mixtral(**sizes):
    shutil.rmtree("start")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 32} | sizes
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        num_local_experts=4, router_aux_loss_coef=0.05, initializer_range=0.2, **heads, **sizes
    )
    (model := transformers.MixtralForCausalLM(config)).save_pretrained("start")
    return model


@pytest.mark.parametrize(
    ("degrees", "experts", "variables"),
    [
        pytest.param((1, 2, 1), 1, ON_CPU, id="dropless-stages-cpu"),
        pytest.param((2, 1, 2), 2, ON_CPU, id="experts-cpu", marks=pytest.mark.exhaustive),
        pytest.param((1, 2, 2), 2, ANY_SIZE, id="experts-device", marks=pytest.mark.exhaustive),
    ],
)
def test_a_mixtral_matches_transformers_resumes_and_converts(workplace, degrees, experts, variables):
    """Every sample is the same, since the balancing loss depends on which ones share a microbatch."""
    model, ids = save_mixtral(), workplace[1][:1]
    Path("train.jsonl").write_text((json.dumps({"input_ids": ids[0].tolist()}) + "\n") * 8)
    room = (
        ["model.moe.capacity_factor=1.99"]
        if experts > 1
        else ["model.moe.capacity_factor=0", "model.moe.dropless=True"]
    )
    output = train_resume_and_convert(*degrees, more=MIXTURE + room, experts=experts, **variables)
    # transformers does not divide its balancing loss by top_k, so its config has half the weight.
    losses, norms = trained_on_cpu(model, ids, lambda: model(ids, labels=ids, output_router_logits=True).loss)
    assert logged("reduced_train_loss", output) == pytest.approx(losses, rel=1e-4)
    assert logged("gradient_norm", output) == pytest.approx(norms, rel=1e-3)
    converted = transformers.AutoModelForCausalLM.from_pretrained("trained")
    assert_close(converted.state_dict(), model.state_dict(), rtol=0, atol=2e-4)


def planned(*overrides, workers=1):
    return plan.make(config.read(Path("llama.yaml"), overrides), workers)


MEGATRON = ["model_source=megatron", "data.train_dir=null", "data.tokenizer.type=words"] + [
    f"model.{each}"
    for each in "num_layers=2 hidden_size=16 num_attention_heads=4 vocab_size=31 qkv_linear=False".split()
]
LIKE_LLAMA = [
    f"model.{each}"
    for each in "num_kv_heads=2 ffn_hidden_size=21 activation=swiglu normalization=rmsnorm has_bias=False "
    "position_embedding_type=rope share_embeddings_and_output_weights=False layernorm_epsilon=1e-6".split()
]


def save_indexed(name, tokens):
    Path(f"{name}.idx").write_bytes(struct.pack("<9sQB", b"MMIDIDX\0\0", 1, 8))
    np.asarray(tokens).astype("<u2").tofile(f"{name}.bin")


def test_a_converted_megatron_model_interpolates_positions_and_skips_ends_of_documents(workplace):
    ids = workplace[1] % 30
    ids[:, 3] = 30
    save_tokenizer(), save_indexed("text", ids), convert("from", "start", "sharded", "--model_style=megatron")
    options = "data.data_prefix=[text] data.eod_mask_loss=True data.no_seqlen_plus_one_input_tokens=True"
    options += " model.positition_interpolation_factor=2 model.position_abf_factor=0.01"
    options += " model.fp32_residual_connection=True"
    output = train(PRETRAINED, *MEGATRON, *LIKE_LLAMA, *options.split(), **ON_CPU)
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}
    model = transformers.AutoModelForCausalLM.from_pretrained("start", rope_parameters=rope)
    labels = ids.index_fill(1, torch.tensor(4), -100)
    losses, _ = trained_on_cpu(model, ids, lambda: model(ids, labels=labels).loss)
    assert logged("reduced_train_loss", output) == pytest.approx(losses, rel=1e-4)


def test_data_sets_are_blended_by_weight_and_positions_restart(workplace):
    save_tokenizer(), save_indexed("a", [1, 30, 1, 1, 30, 30, 1, 1] * 20 + [1]), save_indexed("b", [2] * 8001)
    options = "data.data_prefix=[3,a,1,b]", "data.splits_string=1,1,0", "data.reset_position_ids=True"
    train, validation = data.load(job := planned(*MEGATRON, *options))
    batch = data.batch(train, range(train.count), job)
    assert batch["input_ids"][:, 0].bincount().tolist() == [0, 24, 8]
    assert {tuple(row) for row in batch["position_ids"].tolist()} == {
        (0, 1, 0, 1, 2, 0, 0, 1),
        tuple(range(8)),
    }
    assert set(data.batch(validation, range(32), job)["input_ids"][:, 0].tolist()) == {1, 2}
    train, validation = data.load(
        job := planned(*MEGATRON, "data.data_prefix={train: [a], validation: [b], test: [b]}")
    )
    assert (train.count, validation.count) == (20, 1000)


@pytest.mark.exhaustive
def test_megatrons_options_run_on_the_device(workplace):
    """With a Sinkhorn router in every second layer, shuffled tokens, restarted positions and NovoGrad."""
    save_tokenizer(), save_indexed("text", np.tile([1, 2, 3, 4, 30], 80))
    options = """data.data_prefix=[1,text,2,text] data.reset_position_ids=True model.activation=swiglu
        model.has_bias=False model.share_embeddings_and_output_weights=False model.moe.num_experts=4
        model.moe.frequency=2 model.moe.capacity_factor=2 model.moe.routing_algorithm=sinkhorn
        model.moe.sinkhorn_tol=None model.moe.sinkhorn_iterations=3 model.moe.output_router_logits=True
        model.moe.router_aux_loss_coef=0.01 model.activations_checkpoint_granularity=full trainer.devices=4
        distributed_strategy.expert_model_parallel_size=2 distributed_strategy.token_shuffle_group_size=2
        distributed_strategy.pipeline_model_parallel_size=2 model.optim.name=novograd model.optim.lr=0.05"""
    losses = logged("reduced_train_loss", train(*MEGATRON, *options.split(), **ANY_SIZE))
    assert losses[0] == pytest.approx(np.log(31), rel=0.05) and losses[3] < losses[0] - 0.1


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("data.reset_attention_mask=True", "does not support attention mask reset"),
        ("model.fp16_lm_cross_entropy=True", "needs fp16 logits"),
        ("model.moe.num_experts=2 model.moe.capacity_factor=0", "capacity factor greater than 0"),
        ("model.moe.num_experts=2 model.moe.capacity_factor=1", "need SwiGLU without biases"),
        ("distributed_strategy.expert_model_parallel_size=2", "invalid implied expert data parallel degree"),
    ],
)
def test_what_nxd_training_refuses_is_the_devices_error(workplace, overrides, words):
    with pytest.raises(DeviceError, match=words):
        planned(*MEGATRON, *overrides.split())


@pytest.mark.exhaustive
def test_a_cores_predicted_memory_falls_by_the_experts_that_it_gives_up(workplace):
    sizes = {"hidden_size": 512, "intermediate_size": 8192, "num_attention_heads": 4, "vocab_size": 32}
    table = {
        "model_type": "mixtral",
        "num_hidden_layers": 1,
        "num_key_value_heads": 4,
        "num_experts_per_tok": 2,
    }
    Path("start/config.json").write_text(json.dumps(table | sizes))
    peaks = []
    for degree in (1, 2):
        overrides = (
            "trainer.devices=2",
            f"distributed_strategy.expert_model_parallel_size={degree}",
            "model.moe.capacity_factor=1",
        )
        succeeded(
            command("localneuron", "check", "--dry", "--json=report.json", "--", *WORDS, *MIXTURE, *overrides)
        )
        peaks.append(json.loads(Path("report.json").read_text())["cores"][0]["peak_bytes"])
    two_experts = 2 * 3 * 512 * 8192 * 4
    # Their weights and gradients go, and ZeRO-1 had already halved the rest.
    assert 2 * two_experts <= peaks[0] - peaks[1] <= 5 * two_experts


@pytest.mark.exhaustive
def test_a_dry_check_needs_no_weights_and_no_data(workplace):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "vocab_size": 128256}
    Path("start/config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 2, **sizes}))
    overrides = (
        PRETRAINED,
        "data.train_dir=absent",
        "trainer.devices=2",
        "distributed_strategy.pipeline_model_parallel_size=2",
    )
    result = command("localneuron", "check", "--dry", "--json=report.json", "--", *WORDS, *overrides)
    assert len(logged("reduced_train_loss", succeeded(result).stdout)) == 3 and not EXPERIMENT.exists()
    findings = json.loads(Path("report.json").read_text())["findings"]
    titles = [each["title"] for each in findings if each["severity"] != "note"]
    assert titles == ["On the device, gradients are clipped at 1 and not at 0.5"]  # As ZeRO-1 does there.


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("trainer.max_step=3", "Did you mean max_steps?"),
        ("distributed_strategy.tensor=2", "Legal: context_parallel_size"),
        ("precision.type=bf16", "mixed_precisionSR"),
        ("precision.type=autocast model.moe.capacity_factor=1", "Autocast is not supported"),
        ("data.micro_batch_size=two", "must be a whole number"),
        ("data.micro_batch_size=3", "need a multiple of 3"),
        ("data.global_batch_size=16", "the data has 8 samples"),
        ("data.train_dir=absent.jsonl", "No such file"),
        ("distributed_strategy.tensor_model_parallel_size=2", "1 workers do not divide"),
        ("trainer.devices=8 distributed_strategy.tensor_model_parallel_size=8", "Use a degree among 1, 2, 4"),
        ("model.optim.name=adamm", "Did you mean adam"),
        ("model.optim.lr=-1", "Invalid learning rate"),
        ("model.optim.sched.warmup=3", "Did you mean warmup_steps?"),
        ("name=${nobody}", "nobody"),
        ("model_alignment_strategy.dpo.loss_type=hinge", "Legal: sigmoid"),
        ("model_alignment_strategy.orpo.max_prompt_length=8", "leaves none of the 8 tokens"),
        ("trainer.devices=2 distributed_strategy.context_parallel_size=2", "context parallelism needs it"),
    ],
)
def test_a_wrong_setting_is_named(workplace, capsys, monkeypatch, override, words):
    for name in ("NEURON_CC_FLAGS", "NEURON_RT_STOCHASTIC_ROUNDING_EN"):  # So that they are restored.
        monkeypatch.setenv(name, "")
    with pytest.raises(SystemExit):
        neuronx_distributed_training.main(["llama.yaml", *override.split()])
    assert words in capsys.readouterr().err


def test_importing_nemo_names_the_yaml_launcher():
    with pytest.raises(ImportError, match="python -m neuronx_distributed_training"):
        import nemo.collections.nlp  # noqa: F401


@pytest.mark.exhaustive
def test_the_settings_of_published_files_are_taken(workplace):
    """They turn validation off with -1, and the manual also has this switch under `fusions`."""
    overrides = "trainer.max_steps=3", "data.val_dir=train.jsonl", "trainer.val_check_interval=-1"
    decaying = "model.fusions.do_layer_norm_weight_decay=True", "model.optim.weight_decay=50"
    output = train(*overrides, *decaying, "exp_manager.checkpoint_callback_params.save_last=True", **ON_CPU)
    (file,) = EXPERIMENT.glob("checkpoints/*/model/*.pt")
    assert not logged("val_loss", output) and torch.load(file)["model.norm.weight"].max() < 0.5
