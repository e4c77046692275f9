"""Greedy decoding of SmolLM2-135M, as ratios to Hugging Face's `generate` and to llama.cpp.

python benchmarks/serving.py [decoding] [memory]. llama.cpp is timed if `llama-bench` is on the PATH.
"""

import json
import shutil
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from harness import THREADS, Targets, in_new_process, main, race, ratio, status_bytes

from neuronx_distributed_inference.models.config import NeuronConfig
from neuronx_distributed_inference.models.llama.modeling_llama import (
    LlamaInferenceConfig,
    NeuronLlamaForCausalLM,
)
from neuronx_distributed_inference.utils.hf_adapter import (
    HuggingFaceGenerationAdapter,
    load_pretrained_config,
)

NAME, PROMPT, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.tensor([[504, 2265, 282, 1029, 314]]), 48
GREEDY = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}


def compile_into(folder: Path, **keywords: object) -> None:
    config = LlamaInferenceConfig(NeuronConfig(**keywords), load_config=load_pretrained_config(NAME))
    NeuronLlamaForCausalLM(NAME, config).compile(folder)


def loaded(folder: Path) -> HuggingFaceGenerationAdapter:
    model = NeuronLlamaForCausalLM(folder)
    model.load(folder)
    return HuggingFaceGenerationAdapter(model)


def llama_cpp_seconds(model: hf.PreTrainedModel, path: Path) -> float:
    """For a token, in fp32. The file has the model's weights, and no tokenizer."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(128)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    command = ["llama-bench", "-m", str(path), "-p", "0", "-n", str(TOKENS), "-t", str(THREADS), "-o", "json"]
    return 1 / json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"]


def decoding(targets: Targets, folder: Path) -> None:
    for dtype, limits in ((torch.float32, {1: 1 / 1.5, 2: 1}), (torch.bfloat16, {1: 1 / 1.5})):
        peer = hf.AutoModelForCausalLM.from_pretrained(NAME).to(dtype)
        contenders = {"transformers": partial(peer.generate, PROMPT, **GREEDY)}
        for degree in limits:
            compile_into(folder, torch_dtype=dtype, tp_degree=degree, seq_len=64, max_context_length=8)
            contenders[f"degree {degree}"] = partial(loaded(folder).generate, PROMPT, **GREEDY)
        times = race(contenders, 3, 1)
        each = {who: statistics.median(seconds) / TOKENS for who, seconds in times.items()}
        print(
            f"  {dtype}, ms a token:",
            ", ".join(f"{who} {seconds * 1e3:.1f}" for who, seconds in each.items()),
        )
        for degree, limit in limits.items():
            found = ratio(times[f"degree {degree}"], times["transformers"])
            targets.at_most(f"{dtype}, degree {degree}, time over transformers", found, round(limit, 3))
        if dtype == torch.float32 and shutil.which("llama-bench"):
            fastest = llama_cpp_seconds(peer, folder / "model.gguf")
            print(f"  degree 1 over llama.cpp: {each['degree 1'] / fastest:.2f}x")


def peak_over_weights(folder: Path) -> float:
    """What loading and running all four buckets adds, less the cache."""
    import jax  # noqa: F401  (an import, which jaxlib would otherwise make during the load)

    before, model = status_bytes("VmRSS"), loaded(folder)
    for length in (4, 12):
        model.generate(torch.ones(1, length, dtype=torch.long), min_new_tokens=8, max_new_tokens=8)
    sizes = model.neuron_model.traced_model.predicted_bytes()
    return (status_bytes("VmHWM") - before - sizes["state"]) / sizes["weights"]


def memory(targets: Targets, folder: Path) -> None:
    buckets = {"context_encoding_buckets": [8, 16], "token_generation_buckets": [16, 512]}
    compile_into(folder, torch_dtype="float32", seq_len=512, enable_bucketing=True, **buckets)
    targets.at_most(
        "peak memory with four buckets, over the weights",
        in_new_process("serving.py", "--peak", folder)[0],
        2,
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peak"]:
        sys.exit(print(peak_over_weights(Path(sys.argv[2]))))
    sys.exit(main({"decoding": decoding, "memory": memory}))
