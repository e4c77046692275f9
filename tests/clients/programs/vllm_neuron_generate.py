"""Generate with vLLM and AWS's plugin in each mode that is named, and compare with transformers."""

import gc
import os
import sys

import torch
import transformers as hf
from vllm import LLM, SamplingParams

SHARED = list(range(30, 66))
PROMPTS = [[1, 17, 54, 3, 99], [*SHARED, 5, 6], [7], [*SHARED, 9, 8, 7, 6], list(range(90, 70, -1))]
LENGTHS = [12, 5, 9, 7, 3]
PAGED = {"block_size": 16, "num_gpu_blocks_override": 8}


def overriding(**settings):
    return {"additional_config": {"override_neuron_config": settings}}


MODES = {
    "contiguous": {"enable_prefix_caching": False},
    "host-sampling": {"enable_prefix_caching": False, **overriding(on_device_sampling_config=None)},
    "prefix": {**PAGED, **overriding(context_encoding_buckets=[8, 64])},
    "eagle": {
        "enable_prefix_caching": False,
        "speculative_config": {"model": "draft", "num_speculative_tokens": 3, "method": "eagle"},
    },
    "chunked": {
        **PAGED,
        **overriding(chunked_prefill_config={"max_num_seqs": 2}),
        "enable_prefix_caching": False,
        "enable_chunked_prefill": True,
        "max_num_batched_tokens": 16,
    },
}

folder, *modes = sys.argv[1:]
reference = hf.AutoModelForCausalLM.from_pretrained(folder)
expected = [
    reference.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()
    for ids, count in zip(PROMPTS, LENGTHS, strict=True)
]
draft = hf.AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=1)
draft.model.fc = torch.nn.Linear(2 * draft.config.hidden_size, draft.config.hidden_size, bias=False)
draft.save_pretrained("draft")
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
for mode in modes:
    os.environ["DISABLE_NEURON_CUSTOM_SCHEDULER"] = str(int(mode == "chunked"))
    llm = LLM(
        folder, dtype="float32", max_num_seqs=2, max_model_len=64, tensor_parallel_size=2, **MODES[mode]
    )
    prompts = [{"prompt_token_ids": ids} for ids in PROMPTS]
    outputs = llm.generate(prompts, [SamplingParams(temperature=0, max_tokens=count) for count in LENGTHS])
    found = [list(each.outputs[0].token_ids) for each in outputs]
    assert found == expected, (mode, found, expected)
    assert (outputs[3].num_cached_tokens == 32) == (mode == "prefix")

    worker = llm.llm_engine.model_executor.driver_worker
    caches = worker.model_runner.model.get_kv_caches()
    assert len(caches) == 2 * 2 * reference.config.num_hidden_layers or mode == "eagle"
    assert all(x.any() for x in caches)
    assert 15 * 2**30 < worker.determine_available_memory() < 16 * 2**30
    if mode == "contiguous":
        drawn = llm.generate(prompts[:1] * 4, SamplingParams(temperature=5, top_k=50, max_tokens=6))
        assert len({tuple(each.outputs[0].token_ids) for each in drawn}) > 1
    print("matched", mode)
    del llm, worker, caches
    gc.collect()
