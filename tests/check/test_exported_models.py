"""The verdict on a `ModelBuilder`'s language model that is only compiled."""

import pytest
import torch

from neuronx_distributed.trace.model_builder import BaseModelInstance, ModelBuilder


def builder(checkpoint_loader=dict):
    made = ModelBuilder(None, 1, checkpoint_loader)
    for key, shape in {"context_encoding": (1, 512, 64), "token_generation": (4, 1, 64)}.items():
        made.add(key, BaseModelInstance(lambda: torch.nn.Linear(64, 64), {}), [(torch.ones(shape),)])
    return made


def test_it_is_priced_by_the_token_and_needs_the_memory_of_all_its_graphs(observed):
    models = []
    row = observed(lambda: models.append(builder().trace(initialize_model_weights=False)))["instances"][0]
    speed, (prefill, decode) = row["speed"], (bucket.predicted_seconds for bucket in models[0].buckets)
    assert (speed["unit"], speed["throughput_unit"], speed["batch"]) == ("token", "tokens", 4)
    assert (speed["ms"], speed["slowest_ms"]) == pytest.approx((decode * 1e3, prefill * 1e3))
    assert speed["generation"]["ttft_ms"] == pytest.approx(prefill * 1e3)
    assert speed["generation"]["tokens_per_second"] == pytest.approx(4 / decode)
    assert row["hbm_bytes"] == observed(models[0].reserve)["instances"][0]["hbm_bytes"]
