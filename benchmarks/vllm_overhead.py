"""Greedy decoding of SmolLM2-135M through vLLM and vllm-neuron, as a ratio to NxD Inference alone.

localneuron run -- python benchmarks/vllm_overhead.py [prefix-caching | contiguous]
"""

import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch
from harness import Targets, main, race, ratio
from huggingface_hub import hf_hub_download

NAME, PROMPT, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", [504, 2265, 282, 1029, 314], 32


def cpu_seconds(call: Callable[[], object]) -> float:
    """Of this process and vLLM's engine together, which a busy machine changes little."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    before = sum(sum(each.cpu_times()[:2]) for each in processes)
    call()
    return sum(sum(each.cpu_times()[:2]) for each in processes) - before


def decoding(targets: Targets, folder: Path, **cache: object) -> None:
    """The direct model has the plain settings: a contiguous KV cache, and no sampler on the device."""
    os.environ.update(
        NEURON_COMPILED_ARTIFACTS=str(folder / "vllm"), NEURON_RT_NUM_CORES="1", VLLM_PLUGINS="neuron"
    )
    from vllm import LLM, SamplingParams

    path = str(Path(hf_hub_download(NAME, "config.json")).parent)
    llm = LLM(path, dtype="float32", max_num_seqs=1, max_model_len=128, **cache)
    from serving import compile_into, loaded

    compile_into(folder / "direct", seq_len=128, torch_dtype="float32")
    direct, greedy = (
        loaded(folder / "direct"),
        SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True),
    )

    def through_vllm() -> list[int]:
        return list(
            llm.generate({"prompt_token_ids": PROMPT}, greedy, use_tqdm=False)[0].outputs[0].token_ids
        )

    def directly() -> list[int]:
        ids = direct.generate(torch.tensor([PROMPT]), max_new_tokens=TOKENS, eos_token_id=[], do_sample=False)
        return ids[0, len(PROMPT) :].tolist()

    assert through_vllm() == directly()
    times = race({"vllm": through_vllm, "direct": directly}, rounds=2, calls=1)
    for name, call in (("vllm", through_vllm), ("direct", directly)):
        wall, cpu = statistics.median(times[name]), cpu_seconds(call)
        print(
            f"  {name}: {wall / TOKENS * 1e3:.1f} ms for a token, and {cpu / TOKENS * 1e3:.1f} ms of CPU time"
        )
    targets.at_most("vLLM against NxD Inference", ratio(times["vllm"], times["direct"]), 1.25)


if __name__ == "__main__":
    parts = {
        "prefix-caching": partial(decoding, block_size=32, num_gpu_blocks_override=4),
        "contiguous": partial(decoding, enable_prefix_caching=False),
    }
    sys.argv[1:] = sys.argv[1:2] or ["prefix-caching"]  # One part, since vLLM forks its engine.
    sys.exit(main(parts))
