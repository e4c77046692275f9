"""`benchmark_sampling`: the predicted latency of a whole generation, and of prefill and decode."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from localneuron import differences, files
from localneuron.errors import NotBuiltError
from localneuron.libraries.nxdi.adapter import HuggingFaceGenerationAdapter
from localneuron.libraries.sharded.model import Bucket, ShardedModel

END_TO_END_MODEL, BENCHMARK_REPORT_PATH = "e2e_model", "./benchmark_report.json"

differences.Harmless(
    "`benchmark_sampling` generates once, whatever `num_runs` and `target` say, and reports predicted times."
)


def _latency_report(seconds: Sequence[float], tokens: int) -> dict[str, Any]:
    ms = np.array(seconds) * 1e3
    report = {f"latency_ms_p{rank}": float(np.percentile(ms, rank)) for rank in (50, 90, 95, 99, 100)}
    return report | {
        "latency_ms_avg": float(ms.mean()),
        "throughput": tokens / float(np.mean(seconds)),
        "predicted": True,
    }


def benchmark_sampling(
    model: Any,
    draft_model: Any = None,
    generation_config: Any = None,
    target: str | None = None,
    image: Any = None,
    num_runs: int = 20,
    benchmark_report_path: str | None = BENCHMARK_REPORT_PATH,
) -> dict[str, dict[str, Any]]:
    """Generate from a random prompt to the full length. Once is enough, as predictions do not vary."""
    if draft_model is not None and not hasattr(draft_model, "neuron_config"):  # The manual's order.
        draft_model, generation_config = None, draft_model
    assistant = model if model.neuron_config.is_medusa else draft_model
    draft_model = None if assistant is model else draft_model
    config, seconds = model.neuron_config, defaultdict[str, list[float]](list)
    if config.on_cpu or (image and not model.example_extras()):
        raise NotBuiltError(
            "This benchmark is not built", cause="it needs a model on the device, and for an image, Mllama"
        )

    def note(bucket: Bucket) -> None:
        is_draft = draft_model is not None and bucket in draft_model.traced_model.buckets
        seconds["draft_" * is_draft + bucket.key].append(bucket.predicted_seconds)

    # The prompt must leave room for a token.
    length = (
        config.max_context_length if config.max_context_length < config.max_length else config.max_length // 2
    )
    length = min(length, max(model.context_encoding_model.neuron_config.buckets))
    ids = torch.randint(min(100, model.vocab_size), (config.batch_size, length), generator=torch.Generator())
    running = [
        each.traced_model
        for each in (model, draft_model)
        if isinstance(getattr(each, "traced_model", 0), ShardedModel)
    ]
    began = time.perf_counter()
    try:
        for each in running:
            each.listeners.append(note)
        HuggingFaceGenerationAdapter(model).generate(
            ids,
            generation_config,
            attention_mask=torch.ones_like(ids),
            assistant_model=assistant,
            max_new_tokens=config.max_length - length,
            eos_token_id=None,
            **model.example_extras(),
        )
    finally:
        for each in running:
            each.listeners.remove(note)
    report = {
        END_TO_END_MODEL: _latency_report(
            [sum(map(sum, seconds.values()))], config.batch_size * config.max_length
        )
    }
    report[END_TO_END_MODEL]["host_latency_ms"] = (time.perf_counter() - began) * 1e3
    for key, times in seconds.items():
        tokens = length * config.ctx_batch_size if "context" in key else config.tkg_batch_size
        drafted = config.num_medusa_heads + 1 if config.is_medusa else config.speculation_length
        report[key] = _latency_report(times, tokens * (drafted if "speculation" in key else 1))
    text = json.dumps(report, indent=4)
    print("[localneuron] The device's figures are predicted.")
    print(f"Benchmark completed and its result is as following\n{text}")
    if benchmark_report_path:
        files.write_text(benchmark_report_path, text)
    return report
