"""`inference_demo`, dry runs, and pretrained models."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as hf

import transformers_neuronx as tnx
from neuronx_distributed_inference.inference_demo import MODEL_TYPES, main
from neuronx_distributed_inference.models.llama.modeling_llama import NeuronLlamaForCausalLM
from neuronx_distributed_inference.utils.accuracy import check_accuracy, check_accuracy_logits
from serving.llm import generate, greedy, served
from support import ROOT, command
from transformers_neuronx.fused_speculation import FusedSpeculativeDecoder

LLAMA = ["--model-type", "llama", "--task-type", "causal-lm", "run"]
LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def with_tokenizer(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(101)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0")
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_the_demo_compiles_checks_generates_and_benchmarks(checkpoint, tmp_path, capsys, monkeypatch):
    reference, folder = checkpoint()
    tokenizer = with_tokenizer(folder := shutil.copytree(folder, tmp_path / "model"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BASE_COMPILE_WORK_DIR", "work")
    flags = "--torch-dtype float32 --seq-len 16 --max-context-length 8 --local_ranks_size 1 --fused-qkv"
    flags += " --compiled-model-path out --check-accuracy-mode logit-matching --benchmark"
    assert main([*LLAMA, "--model-path", str(folder), "--prompt", "w4 w9 w2", *flags.split()]) == 0
    expected = tokenizer.decode(greedy(reference, torch.tensor([[4, 9, 2]]), 16)[0], skip_special_tokens=True)
    assert f"Generated outputs:\nOutput 0: {expected}\n" in (printed := capsys.readouterr().out)
    assert (
        "Passed logits validation" in printed
        and (tmp_path / "work/token_generation_model/_tp0_bk0/graph.neff").exists()
    )
    e2e, prompt, token = json.loads((tmp_path / "benchmark_report.json").read_text()).values()
    assert e2e["predicted"] and e2e["latency_ms_p50"] == pytest.approx(
        prompt["latency_ms_avg"] + 7 * token["latency_ms_avg"]
    )

    model = NeuronLlamaForCausalLM("out")
    model.load("out")
    check_accuracy(model, tokenizer, prompt="w5 w6")
    with pytest.raises(AssertionError, match="tokens differ"):
        check_accuracy(model, tokenizer, expected_token_ids=[[5, 6, 0, 0]], prompt="w5 w6")
    logits = reference(torch.tensor([[5, 6]])).logits[:, -1:].detach()
    check_accuracy_logits(model, tokenizer, prompt="w5 w6", expected_logits=logits * 1.005)
    with pytest.raises(AssertionError, match="1 of 1 tokens are outside"):
        check_accuracy_logits(model, tokenizer, prompt="w5 w6", expected_logits=logits * 1.02)


def weightless(folder, **changes):
    (folder / "config.json").write_text(json.dumps(LLAMA_70B | changes))
    return [
        *LLAMA,
        "--model-path",
        str(folder),
        "--compiled-model-path",
        str(folder / "out"),
        "--prompt",
        "w1",
    ]


def test_a_model_without_weights_that_does_not_fit_is_told_so(tmp_path, capsys):
    flags = weightless(tmp_path, num_hidden_layers=2, intermediate_size=2**18)
    with pytest.warns(UserWarning, match="will not load"):
        assert main([*flags, "--compile-dry-run"]) == 0
        assert "Predicted for 1 cores of trn1: it does not fit" in capsys.readouterr().out
        assert main(flags) == 1
    assert "Failed to alloc" in capsys.readouterr().err


def test_compiler_args_reach_the_compiler(tmp_path, capsys):
    flags = [*weightless(tmp_path, num_hidden_layers=1), "--seq-len", "16", "--compile-dry-run"]
    assert main([*flags, "--compiler-args=--auto-cast=some"]) != 0
    assert "--auto-cast" in capsys.readouterr().err


def test_check_runs_a_model_without_weights(tmp_path):
    flags = [*weightless(tmp_path, num_hidden_layers=2), "--tp-degree", "8", "--seq-len", "16"]
    with_tokenizer(tmp_path)
    result = command(
        "localneuron",
        "check",
        "--dry",
        "--json",
        tmp_path / "r.json",
        "--",
        Path(sys.executable).with_name("inference_demo"),
        *flags,
    )
    assert result.returncode == 0, result.stderr + result.stdout
    report = json.loads((tmp_path / "r.json").read_text())
    weights = (2 * 128256 * 8192 + 2 * (3 * 8192 * 28672 + 2 * 8192 * 9216)) * 2 / 8
    assert report["verdict"] == "pass" and len(report["cores"]) == 8
    assert weights < report["instances"][0]["hbm_bytes"] < weights * 1.2


@pytest.mark.exhaustive
def test_the_manuals_70b_settings_get_a_verdict_without_weights(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "trn2.48xlarge")
    flags = """
        --torch-dtype bfloat16 --tp-degree 64 --max-context-length 12288 --seq-len 12800 --on-device-sampling
        --top-k 1 --do-sample --fused-qkv --sequence-parallel-enabled --qkv-kernel-enabled --enable-bucketing
        --context-encoding-buckets 2048 4096 8192 12288 --token-generation-buckets 2048 4096 8192 12800
    """
    assert main([*weightless(tmp_path), *flags.split(), "--compile-dry-run"]) == 0
    printed = capsys.readouterr().out
    print(printed)
    assert "64 cores of trn2: it fits" in printed
    assert 5 < float(re.search(r"\[1, 12800\]: ([\d.]+) ms", printed)[1]) < 60


@pytest.mark.hub
@pytest.mark.exhaustive
@pytest.mark.parametrize("degree", [1, 2])
def test_smollm2_gives_its_greedy_tokens(tmp_path, degree):
    reference = hf.AutoModelForCausalLM.from_pretrained(SMOL).float()
    ids = hf.AutoTokenizer.from_pretrained(SMOL)(
        "The three largest oceans are", return_tensors="pt"
    ).input_ids
    buckets = {
        "enable_bucketing": True,
        "context_encoding_buckets": [8],
        "token_generation_buckets": [16, 32],
    }
    keywords = {
        "tp_degree": degree,
        "seq_len": 32,
        "batch_size": 2,
        "ctx_batch_size": 1,
        "is_continuous_batching": True,
    }
    model = served(SMOL, tmp_path, speculation_length=3, spec_batch_size=1, **keywords, **buckets)
    expected = greedy(reference, ids, 32)
    assert torch.equal(generate(model, ids, max_length=32), expected)
    assert torch.equal(generate(model, ids, max_length=16, prompt_lookup_num_tokens=2), expected[:, :16])
    # A second request joins in row 1 while the first is under way, and goes on alone.
    model(expected[:, :7])
    model(ids, seq_ids=torch.tensor([1]))
    at = torch.tensor([[7], [ids.shape[1]]])
    both = model(expected[0, at], seq_ids=torch.tensor([0, 1]), position_ids=at).logits.argmax(-1)
    alone = model(both[1:], seq_ids=torch.tensor([1]), position_ids=at[1:] + 1).logits.argmax(-1)
    assert torch.equal(both, expected[0, at + 1]) and torch.equal(alone, expected[0, at[1:] + 2])


@pytest.mark.hub
@pytest.mark.exhaustive
@pytest.mark.parametrize("degree", [1, 2])
def test_gpt2_gives_its_greedy_tokens(tmp_path, degree):
    name, sizes = (
        "openai-community/gpt2",
        {"tp_degree": degree, "n_positions": [16, 32], "context_length_estimate": 8},
    )
    ids = hf.AutoTokenizer.from_pretrained(name)(
        "The three largest oceans are", return_tensors="pt"
    ).input_ids
    expected = greedy(hf.AutoModelForCausalLM.from_pretrained(name), ids, 32)
    model = tnx.GPT2ForSamplingWithContextBroadcasting.from_pretrained(name, **sizes)
    model.cpu_compile()
    model.save(tmp_path)
    model = tnx.GPT2ForSamplingWithContextBroadcasting.from_pretrained(name, **sizes)
    model.load(tmp_path)
    model.to_neuron()
    assert torch.equal(model.sample(ids, 32, top_k=1), expected)
    decoder = FusedSpeculativeDecoder(
        tnx.GPT2ForSampling.from_pretrained("distilbert/distilgpt2", **sizes), model, 1
    )
    decoder.to_neuron()
    assert torch.equal(decoder.sample(ids, sequence_length=14), expected[:, :14])


def test_the_guides_example_runs(checkpoint, tmp_path, monkeypatch, capsys):
    code = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "language-models.md").read_text())[0]
    with_tokenizer(folder := shutil.copytree(checkpoint(num_hidden_layers=1)[1], tmp_path / "model"))
    monkeypatch.chdir(tmp_path)
    exec(code.replace(SMOL, str(folder)), {})
    assert "Passed logits validation" in capsys.readouterr().out


def test_the_demo_takes_an_added_model_and_the_checkpoints_end_tokens(
    checkpoint, tmp_path, capsys, monkeypatch
):
    reference, folder = checkpoint()
    tokenizer = with_tokenizer(folder := shutil.copytree(folder, tmp_path / "model"))
    expected = greedy(reference, torch.tensor([[4, 9, 2]]), 6)[0]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, int(expected[-1])]}))
    monkeypatch.setitem(MODEL_TYPES, "own", {"causal-lm": NeuronLlamaForCausalLM})
    flags = f"--model-type own --task-type causal-lm run --model-path {folder} --on-cpu --seq-len 16"
    assert main([*flags.split(), "--compiled-model-path", str(tmp_path), "--prompt", "w4 w9 w2"]) == 0
    assert f"Output 0: {tokenizer.decode(expected)}\n" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_the_demo_runs_two_ranks_on_the_cpu(checkpoint, tmp_path):
    reference, folder = checkpoint()
    tokenizer = with_tokenizer(folder := shutil.copytree(folder, tmp_path / "model"))
    flags = f"--model-path {folder} --compiled-model-path {tmp_path} --on-cpu --tp-degree 2 --seq-len 16"
    words = "-m", "localneuron.cli.inference_demo", *LLAMA, *flags.split(), "--prompt", "w4 w9 w2"
    done = command(
        "python",
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc_per_node=2",
        *words,
        GLOO_SOCKET_IFNAME="lo",
    )
    expected = tokenizer.decode(greedy(reference, torch.tensor([[4, 9, 2]]), 16)[0], skip_special_tokens=True)
    assert done.returncode == 0 and done.stdout.count(f"Output 0: {expected}") == 2, done.stderr


@pytest.mark.exhaustive
def test_a_dry_check_of_fused_speculation_accepts_every_draft_token(checkpoint, tmp_path):
    with_tokenizer(folder := shutil.copytree(checkpoint(num_hidden_layers=1)[1], tmp_path / "model"))
    flags = (
        "--enable-fused-speculation --speculation-length 4 --seq-len 22 --prompt w4 --compiled-model-path out"
    )
    words = (
        *LLAMA,
        "--model-path",
        folder,
        "--draft-model-path",
        folder,
        *flags.split(),
        "--pad-token-id",
        "1",
    )
    (folder / "generation_config.json").write_text("{}")
    done = command("localneuron", "check", "--dry", "--", "inference_demo", *words, cwd=tmp_path)
    printed = done.stdout + done.stderr
    assert done.returncode == 0, printed
    assert "fused_speculation_model: 5 executions" in printed and "leave out rejected draft tokens" in printed
