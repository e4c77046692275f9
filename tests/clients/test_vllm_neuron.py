"""vLLM with AWS's plugin, on our NxD Inference. PyPI lacks that release, so these skip without it."""

import importlib.util
import json
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as hf

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm_neuron"), reason="needs vllm-neuron")

PLUGIN = {"VLLM_PLUGINS": "neuron"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A tiny random model and its folder. The word `w7` is token 7."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = hf.LlamaConfig(vocab_size=300, initializer_range=0.3, eos_token_id=None, **sizes)
    model, folder = hf.LlamaForCausalLM(config).eval(), tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(300)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model, folder


def test_generate_gives_the_tokens_of_transformers(launch, llama):
    modes = "contiguous", "prefix", "chunked", "host-sampling", "eagle"
    program = Path(__file__).with_name("programs") / "vllm_neuron_generate.py"
    assert launch(program, llama[1], *modes, **PLUGIN).stdout.count("matched") == len(modes)


def test_a_server_streams_and_gets_a_verdict(client_environment, llama, tmp_path):
    import openai

    reference, folder = llama
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = (
        "--max-model-len 64 --max-num-seqs 2 --block-size 16 --num-gpu-blocks-override 8 --dtype float32"
    )
    command = f"vllm serve {folder} --host 127.0.0.1 --port {port} --tensor-parallel-size 2 {options}"
    check = ["localneuron", "check", "--instance", "inf2.xlarge", "--json", "report.json", "--"]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with subprocess.Popen(check + command.split(), cwd=tmp_path, env=client_environment | PLUGIN) as server:
        try:
            while True:
                assert server.poll() is None
                try:
                    client.models.list()
                    break
                except openai.APIConnectionError:
                    time.sleep(0.5)
            request = {"model": str(folder), "prompt": "w1 w17 w54", "max_tokens": 8, "temperature": 0}
            whole = client.completions.create(**request).choices[0].text
            pieces = [each.choices[0].text for each in client.completions.create(**request, stream=True)]
        finally:
            server.send_signal(signal.SIGTERM)
    expected = reference.generate(torch.tensor([[1, 17, 54]]), max_new_tokens=8, do_sample=False)[0, 3:]
    assert whole.split() == "".join(pieces).split() == [f"w{token}" for token in expected.tolist()]
    report = json.loads((tmp_path / "report.json").read_text())
    assert (server.returncode, report["outcome"], report["instances"][0]["fits"]) == (0, "PASS", True)
    speed = report["instances"][0]["speed"]
    assert (speed["throughput_unit"], speed["batch"], speed["generation"]["tokens"]) == ("tokens", 2, 8)
    assert 0 < speed["throughput"] < speed["generation"]["tokens_per_second"]
    assert speed["cost_per_million"] > 0 < speed["generation"]["ttft_ms"]
