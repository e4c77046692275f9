"""optimum-neuron's decoders: by its classes, its command line and its vLLM plugin."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import transformers as hf
from huggingface_hub import snapshot_download

PROGRAMS = Path(__file__).with_name("programs")
OTHER_FAMILIES = """
    qwen2:1:1:host qwen3:2:2:host granite:2:1:device phi3:2:2:device smollm3:1:2:device mixtral:2:2:host
    qwen3_moe:2:1:host llama4_text:2:2:host
""".split()


@pytest.fixture
def client_environment(client_environment, tmp_path):
    return client_environment | {"BASE_COMPILE_WORK_DIR": str(tmp_path / "work")}


def speed_in(path):
    report = json.loads(path.read_text())
    assert report["outcome"] == "PASS" and report["instances"][0]["fits"]
    return report["instances"][0]["speed"]


def test_an_exported_llama_gives_the_tokens_of_transformers_by_generate_and_by_vllm(launch, tmp_path):
    assert "same tokens" in launch(PROGRAMS / "decoders.py", "llama:2:3:device").stdout
    assert "same tokens" in launch(PROGRAMS / "vllm_optimum.py", VLLM_PLUGINS="optimum_neuron").stdout


@pytest.mark.exhaustive
def test_other_families_give_them_too(launch):
    assert launch(PROGRAMS / "decoders.py", *OTHER_FAMILIES).stdout.count("same tokens") == len(
        OTHER_FAMILIES
    )


def test_a_dry_export_needs_only_a_config_and_is_priced_by_the_token(launch, tmp_path):
    config = hf.LlamaConfig(num_hidden_layers=1, dtype="bfloat16", architectures=["LlamaForCausalLM"])
    config.save_pretrained(tmp_path / "llama")
    shapes = "--batch_size 4 --sequence_length 256 --tensor_parallel_size 2"
    command = f"optimum-cli export neuron -m llama --task text-generation {shapes} exported"
    launch(*command.split(), tool=("check", "--dry", "--json", "report.json"))
    speed = speed_in(tmp_path / "report.json")
    assert (speed["throughput_unit"], speed["batch"], speed["cores"]) == ("tokens", 4, 2)
    assert speed["generation"]["ttft_ms"] > speed["generation"]["tpot_ms"] == pytest.approx(speed["ms"])
    assert speed["cost_per_million"] > 0 and not list(tmp_path.rglob("*.safetensors"))


@pytest.fixture
def complete(client_environment, tmp_path):
    """Serve an exported folder under `check`, and return one greedy completion, whole and as streamed."""
    import openai

    def complete(folder, degree, prompt, ending):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        check = "localneuron check --instance inf2.xlarge --json report.json"
        sizes = f"--max-model-len 32 --max-num-seqs 2 --tensor-parallel-size {degree}"
        command = f"{check} -- vllm serve {folder} --host 127.0.0.1 --port {port} {sizes}".split()
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        request = {"model": folder, "prompt": prompt, "max_tokens": 6, "temperature": 0}
        variables = client_environment | {"VLLM_PLUGINS": "optimum_neuron"}
        with subprocess.Popen(command, cwd=tmp_path, env=variables, start_new_session=True) as server:
            try:
                while server.poll() is None:
                    with contextlib.suppress(openai.APIConnectionError):
                        whole = client.completions.create(**request).choices[0].text
                        break
                    time.sleep(0.5)
                pieces = [each.choices[0].text for each in client.completions.create(**request, stream=True)]
            finally:  # A terminal sends Ctrl-C to every process.
                (os.killpg if ending == signal.SIGINT else os.kill)(server.pid, ending)
        speed = speed_in(tmp_path / "report.json")
        assert (server.returncode, speed["batch"], speed["generation"]["tokens"]) == (0, 2, 6)
        assert whole.split() == "".join(pieces).split() and len(pieces) > 1
        return whole

    return complete


def completed_on_cpu(folder, prompt):
    reference = hf.pipeline("text-generation", str(folder), device="cpu", dtype="float32")
    return reference(prompt, max_new_tokens=6, do_sample=False, return_full_text=False)[0]["generated_text"]


@pytest.mark.exhaustive
def test_a_vllm_server_streams_and_gets_a_verdict(launch, complete, tmp_path):
    launch(PROGRAMS / "decoders.py", "llama:2:2:device")
    found = complete("llama-neuron", 2, prompt := "w5 w17 w54", signal.SIGTERM)
    assert found.split() == completed_on_cpu(tmp_path / "llama", prompt).split()


@pytest.mark.hub
@pytest.mark.exhaustive
def test_smollm2_is_exported_and_served_until_ctrl_c(launch, complete):
    folder = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    sizes = "--batch_size 2 --sequence_length 32 --tensor_parallel_size 1"
    launch(*f"optimum-cli export neuron -m {folder} --task text-generation {sizes} exported".split())
    prompt = "The capital of France is"
    assert complete("exported", 1, prompt, signal.SIGINT) == completed_on_cpu(folder, prompt)
