"""`localneuron size`, against the manual's sums and AWS's published measurements."""

import json
import math
import re

import pytest
import torch
import transformers

import localneuron
from localneuron.analysis.sizing.estimates import Serving
from localneuron.analysis.sizing.graphs import Graphs, _record
from localneuron.analysis.sizing.models import read_model
from localneuron.analysis.sizing.quantization import precision_named
from localneuron.cli.main import main
from localneuron.compiler.cost import Machine, estimate
from localneuron.targets.instances import INSTANCE_TYPES
from support import command

GiB = 2**30
KEYS = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size vocab_size"


def llama(*sizes):
    return {"model_type": "llama", **dict(zip(KEYS.split(), sizes, strict=True))}


LLAMA_7B, LLAMA_405B = llama(32, 4096, 32, 32, 11008, 32000), llama(126, 16384, 128, 8, 53248, 128256)
LLAMA_8B = llama(32, 4096, 32, 8, 14336, 128256)
TINY = llama(2, 64, 4, 2, 128, 96)


def row_at(degree, config, *arguments, instances="inf2.xlarge", **options):
    (row,) = (
        x
        for x in localneuron.size(config, *arguments, instances=instances, **options)
        if x.tp_degree == degree
    )
    return row


@pytest.fixture
def size(tmp_path, capsys, monkeypatch):
    """Run the command, and return its output and its JSON."""
    monkeypatch.chdir(tmp_path)

    def run(config, options=""):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert main(["size", ".", "--json", "rows.json", *options.split()]) == 0
        return capsys.readouterr().out, json.loads((tmp_path / "rows.json").read_text())

    return run


def test_the_manuals_worked_example_needs_24_cores():
    opt_66b = {"n_vocab": 50257, "n_ctx": 2048, "n_embd": 9216, "n_head": 72, "n_layer": 64}
    rows = localneuron.size(opt_66b, batch_size=16, seq_len=2048, dtype="bf16", instances="inf2.48xlarge")
    # At 16 the heads are padded, which the manual's older library did not do.
    assert [row.tp_degree for row in rows if row.fits] == [24, 16]
    assert sorted(row["tp_degree"] for row in rows) == [1, 2, 4, 8, 12, 16, 24]
    assert rows[0].hbm_categories["kv_cache"] * 24 == 72 * GiB
    # The manual counts the layers alone. The embedding and the head are split; each core has the positions.
    others = (2 * 50257 + 24 * 2048) * 9216 * 2
    assert rows[0].hbm_categories["weights"] * 24 == pytest.approx(121.5 * GiB + others, rel=0.005)


def test_llama_8b_takes_the_memory_that_was_measured_and_outgrows_its_host():
    row = row_at(2, LLAMA_8B, 32, 2048)
    assert row.fits and row.hbm_bytes / GiB == pytest.approx(12.09, rel=0.1)  # By neuron-monitor, under vLLM.
    assert any("host has 16 GiB" in note for note in row.warnings)
    assert not any("host" in note for note in row_at(2, LLAMA_8B, instances="inf2.8xlarge").warnings)
    assert 3 * 60 < row.compile_seconds < 300 * 60  # Its first start took 30 minutes more than later ones.


def test_405b_is_sized_from_shapes_alone(size):
    output, stored = size(
        LLAMA_405B, "--batch 1 --seq-len 4096 --instance trn1.32xlarge --instance trn2.48xlarge"
    )
    assert "Recommended: trn2.48xlarge at TP 64, batch 1, with NxD Inference" in output
    assert "Too large for trn1.32xlarge at TP 1, 2, 8, 16, 32" in output
    best, *others = stored["rows"]
    assert best["recommended"] and not any(row["fits"] for row in others)
    # Each of the 64 cores has a copy of one of the 8 key-value heads.
    assert best["hbm_categories"]["kv_cache"] == 126 * 2 * 4096 * 128 * 2
    assert best["hbm_categories"]["weights"] * 64 == pytest.approx(
        2 * (405.85e9 + 126 * 56 * 256 * 16384), rel=0.01
    )


def test_a_tensor_of_4_gib_fits_only_once_it_is_sharded(size):
    output, _ = size(llama(2, 4096, 32, 8, 4096, 2**19), "--batch 1 --seq-len 128 --instance inf2.xlarge")
    assert "Refused on inf2.xlarge at TP 1: The compiler refuses a tensor of 4 GiB or more" in output
    assert "Recommended: inf2.xlarge at TP 2" in output and "TTFT ms" in output


def test_shallow_models_give_the_figures_of_a_deep_one():
    model, machine = (
        read_model(LLAMA_7B | {"num_hidden_layers": 9}),
        Machine.of(INSTANCE_TYPES["trn1.32xlarge"]),
    )
    server = Serving(8, precision_named("int8"), 2, 512, 512, 1, prefill_batch=2)
    graph = server.prefill(Graphs(model), machine)
    deep = _record(model, [model.layers[0][0]] * 9, server._step(machine, 2, 512, 512), machine)
    plan, schedule = estimate(deep.program, machine)
    assert graph.device_seconds(machine) == pytest.approx(schedule.seconds, rel=0.03)
    assert graph.plan(machine).total == pytest.approx(plan.total, rel=0.03)


def test_a_dry_run_of_nxd_inference_gives_the_same_figures(tmp_path):
    config = llama(12, 2048, 16, 4, 8192, 32000)
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = (
        "--tp-degree 2 --batch-size 1 --max-context-length 1024 --seq-len 1024 --compile-dry-run --prompt Hi"
    )
    paths = "--model-path", ".", "--compiled-model-path", "out", "--on-device-sampling"
    arguments = "--model-type llama --task-type causal-lm run".split()
    result = command("inference_demo", *arguments, *paths, *options.split(), cwd=tmp_path)
    printed = result.stdout + result.stderr
    gib, *times = map(float, re.findall(r"([\d.]+) (?:GiB of|ms predicted)", printed))
    graphs, machine = Graphs(read_model(config)), Machine.of(INSTANCE_TYPES["trn1.32xlarge"])
    server = Serving(2, precision_named("bf16"), 1, 1024, 1000, 24)
    own = [each(graphs, machine).device_seconds(machine) * 1e3 for each in (server.prefill, server.decode)]
    assert own == pytest.approx(times, rel=0.1)
    assert sum(server.memory(graphs, machine).values()) / GiB == pytest.approx(gib, rel=0.05)


def test_one_prompt_is_encoded_at_a_time_in_its_bucket():
    def ttft(batch, prompt, **options):
        return row_at(2, LLAMA_8B, batch, 2048, prompt_len=prompt, **options).ttft_ms

    assert ttft(1, 600) == ttft(8, 1024) < ttft(8, 1025) == ttft(8, 600, buckets=[2048])
    assert ttft(8, 1024, prefill_batch=4) > 3 * ttft(8, 1024)


def test_a_prompt_is_padded_as_its_stack_pads_it():
    def row(prompt, config=LLAMA_8B, **options):
        return row_at(2, config, 1, 2048, prompt_len=prompt, **options)

    # On this instance, vLLM on NxD Inference took 399 ms over 1,024 tokens and 422 ms over 1,792.
    exact = row(1024, stack="nxd-inference")
    assert exact.ttft_ms == row(1792).ttft_ms == pytest.approx(399, rel=0.1)
    assert "exactly 1,024 tokens to 2,048" in " ".join(row(1024).warnings)
    padded = row(100, stack="optimum-neuron")
    assert (padded.stack, padded.ttft_ms) == ("optimum-neuron", exact.ttft_ms)
    only_there = TINY | {"model_type": "granite"}
    assert row(100, only_there).ttft_ms == row(2000, only_there).ttft_ms


def test_throughput_and_cost_count_prefill():
    row = row_at(2, LLAMA_8B, 8, prompt_len=4000, output_len=50, prices={"inf2.xlarge": 3.6})
    seconds = (8 * row.ttft_ms + 49 * row.tpot_ms) / 1e3
    assert row.tokens_per_second == pytest.approx(8 * 50 / seconds)
    assert row.cost_per_million == pytest.approx(1e3 * seconds / 400)
    assert (
        row.cost_range[0] < row.cost_per_million < row.cost_range[1] and row.loaded_tpot_ms > 2 * row.tpot_ms
    )


def test_the_recommendation_is_the_cheapest_way_to_meet_the_targets(size, tmp_path):
    options = (
        "--prompt-len 500 --output-len 100 --instance inf2.xlarge --instance trn2.3xlarge --batch 1,8,32"
    )
    targets = "--max-ttft 2s --max-tpot 70 --requests-per-second 20"
    output, stored = size(LLAMA_8B, f"{options} {targets} --compare <b>GPU:1000:3.6 --html page.html")
    good = [x for x in stored["rows"] if x["fits"] and x["ttft_ms"] <= 2000 and x["loaded_tpot_ms"] <= 70]
    (best,) = (x for x in stored["rows"] if x["recommended"])
    bills = [math.ceil(20 / x["requests_per_second"]) * x["usd_per_hour"] for x in good]
    assert best in good and best["instances_needed"] * best["usd_per_hour"] == min(bills)
    assert f"{best['instance']} at TP {best['tp_degree']}, batch {best['batch_size']}," in output
    assert "on-demand" in output and stored["compare"][0]["cost_per_million"] == pytest.approx(1)
    page = (tmp_path / "page.html").read_text()
    assert page.count("<svg") == 2 and "&lt;b&gt;GPU" in page and "<b>" not in page


def test_targets_that_nothing_meets_are_named(size):
    output, stored = size(TINY, "--max-tpot 0.001 --batch 1 --instance inf2.xlarge")
    assert "No row meets the targets" in output and not any(row["recommended"] for row in stored["rows"])


def test_the_release_decides_the_chips_and_the_stacks(size):
    def stacks(options):
        return {x["instance"]: x["stack"] for x in size(TINY, f"--batch 1 --seq-len 8 {options}")[1]["rows"]}

    first, last = stacks(""), stacks("--release 2.34")
    assert set(first.values()) == {"NxD Inference"} and "trn3.48xlarge" not in first
    assert last["trn3.48xlarge"] == "vLLM Neuron" and last["inf2.xlarge"] == "NxD Inference (maintenance)"
    mixture = {"model_type": "qwen3_moe", "num_hidden_layers": 1}
    assert row_at(1, mixture, 1, 8).stack == "needs a port, or optimum-neuron in 2.26"


SMALL = {"num_hidden_layers": 4}


@pytest.mark.parametrize(
    ("config", "cache_bytes"),
    [
        (SMALL | {"model_type": "qwen3_moe"}, 4 * 2 * 4 * 64 * 8192 * 2),
        (SMALL | {"model_type": "gpt_oss"}, 2 * 2 * 8 * 64 * (128 + 8192) * 2),
        (SMALL | {"model_type": "deepseek_v3"}, 4 * (512 + 64) * 8192 * 2),
        (
            {"model_type": "gemma3", "text_config": {"num_hidden_layers": 6}},
            2 * 4 * 256 * (5 * 4096 + 8192) * 2,
        ),
        ({"model_type": "llama4", "text_config": SMALL}, 4 * 2 * 8 * 128 * 8192 * 2),
        # Three layers keep a state in fp32 and four tokens for a convolution, and one has attention.
        (
            SMALL | {"model_type": "qwen3_next"},
            3 * (32 * 128 * 128 * 4 + 8192 * 4 * 2) + 2 * 2 * 256 * 8192 * 2,
        ),
        (SMALL | {"model_type": "falcon"}, 4 * 2 * 64 * 8192 * 2),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_weights_and_caches_are_those_of_transformers(config, cache_bytes):
    model, machine = read_model(config), Machine.of(INSTANCE_TYPES["trn2.3xlarge"])
    memory = Serving(1, precision_named("bf16"), 1, 8192, 128, 1).memory(Graphs(model), machine)
    with torch.device("meta"):
        built = (
            transformers.AutoModelForCausalLM
            if "text_config" not in config
            else transformers.AutoModelForImageTextToText
        )
        count = built.from_config(transformers.AutoConfig.for_model(**config)).num_parameters()
    assert memory["weights"] == pytest.approx(2 * count, rel=0.005) and memory["kv_cache"] == cache_bytes


def test_images_add_the_vision_encoders_time_to_ttft():
    config = {"model_type": "llava", "text_config": TINY}  # With CLIP ViT-L, at 336 pixels.
    text, one, four = (row_at(1, config, 1, 8, images=count) for count in (None, 1, 4))
    with torch.device("meta"):
        tower = transformers.CLIPVisionModel(transformers.LlavaConfig().vision_config).bfloat16().eval()
        pixels = torch.empty(1, 3, 336, 336, dtype=torch.bfloat16)
    expected = localneuron.predict(tower, pixels, "inf2.xlarge").device_ms
    assert (
        one.ttft_ms - text.ttft_ms == pytest.approx(expected, rel=0.3)
        and four.ttft_ms > one.ttft_ms + 2 * expected
    )


def test_deepseek_v3_fits_one_trn2_instance_in_bf16_as_was_reported():
    model, machine = read_model({"model_type": "deepseek_v3"}), Machine.of(INSTANCE_TYPES["trn2.48xlarge"])
    memory = Serving(64, precision_named("bf16"), 1, 512, 256, 256).memory(Graphs(model), machine)
    assert sum(memory.values()) < 24 * GiB and memory["activations"] < 1.2 * GiB


def test_a_mixture_reads_only_the_experts_that_it_needs():
    dense = llama(32, 4096, 32, 8, 14336, 32000)
    mixture = dense | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    one, eight = row_at(2, dense), row_at(2, mixture)
    assert 1.5 < eight.tpot_ms / one.tpot_ms < 3 and (one.fits, eight.fits) == (True, False)


@pytest.mark.parametrize(
    ("quantization", "attention_bits", "mlp_bits", "stack"),
    [
        ({"quant_method": "fp8", "fmt": "e4m3"}, 8, 8, "NxD Inference"),
        ({"quant_method": "awq", "bits": 4}, 4.25, 4.25, "needs a port"),
        (
            {
                "config_groups": {"a": {"weights": {"num_bits": 8, "type": "int"}}},
                "ignore": ["re:.*self_attn.*"],
            },
            16,
            8,
            "NxD Inference",
        ),
        ({"quant_method": "mxfp4"}, 16, 16, "needs a port"),  # Inferentia2 has no MX formats.
    ],
)
def test_a_quantized_checkpoint_is_sized_as_it_is_held(quantization, attention_bits, mlp_bits, stack):
    row = row_at(1, llama(2, 4096, 32, 32, 8192, 64) | {"quantization_config": quantization}, 1, 8)
    bits = 2 * 4096 * (4 * 4096 * attention_bits + 3 * 8192 * mlp_bits)
    assert row.hbm_categories["weights"] == pytest.approx(bits / 8, rel=0.03) and row.stack == stack


def test_whole_numbers_may_have_a_decimal_point():
    assert read_model(TINY | {"hidden_size": 64.0, "max_position_embeddings": 2048.0}) == read_model(TINY)


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(own))
    with pytest.raises(ValueError, match="own code is never run"):
        localneuron.size(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(own | {"llm_config": TINY}))
    assert "only the decoder" in row_at(1, tmp_path, 1, 8).warnings[-1] and not (tmp_path / "ran").exists()


def test_an_encoder_gets_the_figures_of_predict():
    config = transformers.BertConfig(num_hidden_layers=2, architectures=["BertForMaskedLM"])
    with torch.device("meta"):
        model, ids = transformers.BertModel(config).bfloat16().eval(), torch.ones(4, 64, dtype=torch.long)
    row = row_at(1, config, 4, 64)
    model.pooler = None  # Only the first result is kept.
    expected = localneuron.predict(model, (ids, ids.clone()), "inf2.xlarge")
    assert (row.latency_ms, row.throughput) == pytest.approx(
        (expected.latency_ms, expected.throughput), rel=0.02
    )


def test_a_pipeline_runs_its_denoiser_once_a_step(tmp_path):
    pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    for name, config in {"unet": blocks | {"block_out_channels": [64], "sample_size": 16}, "vae": {}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    index = {
        "_class_name": "P",
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
    }
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    one, two, ten = (row_at(1, tmp_path, steps=steps).latency_ms for steps in (1, 2, 10))
    assert ten - one == pytest.approx(9 * (two - one)) and one < two < 2 * one


def test_training_fits_where_aws_trains_it():
    row = row_at(8, LLAMA_7B, 1, 4096, training=True, instances="trn1.32xlarge")
    assert (row.fits, row.nodes, row.pp_degree, row.copies) == (True, 1, 1, 4)
    assert row.hbm_categories["optimizer"] == pytest.approx(6.74e9 * 12 / 32, rel=0.01)
    assert row.step_range_ms[0] < 64 / 81 * 1e3 < row.step_range_ms[1]  # 64 copies did 81 sequences a second.


def test_lora_fits_one_chip_only_with_recomputation_as_was_measured():
    options = {"lora_rank": 16, "global_batch": 8, "tokens": 1e7, "instances": "trn1.2xlarge"}
    full, none = (row_at(2, LLAMA_8B, 1, 2048, recompute=each, **options) for each in ("full", "none"))
    assert full.fits and not none.fits and full.hbm_bytes / GiB == pytest.approx(10.7, rel=0.2)
    assert none.micro_batch_ms < full.micro_batch_ms < full.step_ms / 8
    assert full.hours == pytest.approx(1e7 / (8 * 2048) * full.step_ms / 3.6e6)
    assert full.usd == pytest.approx(full.hours * 1.34375)


def test_wide_logits_take_the_scratchpad_that_the_compiler_reported():
    row = row_at(2, LLAMA_8B, 1, 8192, lora_rank=16, recompute="full", instances="trn1.2xlarge")
    assert not row.fits and 8.88 * 0.75 < row.hbm_categories["activations"] / GiB < 8.88  # In NCC_EOOM002.


def test_more_nodes_train_sooner_and_cost_no_less():
    options = {"global_batch": 256, "tokens": 1e9, "instances": "trn1.32xlarge"}
    one, four = (row_at(8, LLAMA_7B, 1, 1024, nodes=nodes, **options) for nodes in (1, 4))
    assert (four.nodes, four.copies) == (4, 16) and four.hours < one.hours and four.usd > one.usd


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": 0},
        {"seq_len": 1.5},
        {"dtype": "int4"},
        {"prompt_len": 4096, "seq_len": 2048},
        {"output_len": 100, "prompt_len": 100, "seq_len": 128},
        {"max_ttft": math.nan},
        {"requests_per_second": -1},
        {"recompute": "some"},
        {"stack": "other"},
        {"buckets": [4096], "seq_len": 2048},
        {"max_tpot": 10, "lora_rank": 8},
        {"global_batch": 6, "batch_size": 4},
        {"instances": "inf1.xlarge"},
    ],
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))}|inf1"):
        localneuron.size(TINY, **arguments)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "lama"}, "Did you mean llama"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is"),
        ({"num_key_value_heads": 3}, "do not divide among 3"),
        ({"num_key_value_heads": None, "num_attention_heads": 5}, "attention heads"),
        ({"hidden_act": "none"}, "none"),
        ({"head_dims": 8}, "Did you mean head_dim"),
        ({"quantization_config": {"quant_method": "new"}}, "no number of bits"),
    ],
)
def test_a_bad_config_is_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        localneuron.size(TINY | change)


def test_flash_attention_takes_memory_that_is_linear_in_the_length():
    def activations(length):
        server = Serving(8, precision_named("bf16"), 1, length, 1000, 24)
        return server.memory(graphs, Machine.of(INSTANCE_TYPES["trn1.32xlarge"]))["activations"]

    graphs = Graphs(read_model(LLAMA_8B))
    assert activations(65536) == pytest.approx(2 * activations(32768), rel=0.1)
