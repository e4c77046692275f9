"""Hugging Face's Trainer under torchrun."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

from distributed.launch import succeeded, torchrun, torchrun_words
from distributed.programs import fine_tune
from support import EXACT, command


def loss_on_the_cpu():
    model, batch = fine_tune.task()
    optimizer = torch.optim.AdamW(model.parameters(), fine_tune.RATE, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, fine_tune.STEPS)
    for _ in range(fine_tune.STEPS):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    return model(**batch).loss.item()


@pytest.mark.exhaustive
def test_two_ranks_follow_the_cpu_and_compile_nothing_after_a_precompile(tmp_path):
    variables = {
        "NEURON_CC_FLAGS": EXACT,
        "NEURON_COMPILE_CACHE_URL": str(tmp_path / "cache"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    words = torchrun_words(2, "fine_tune.py", tmp_path / "trial")
    assert "Call compiler" in succeeded(command("neuron_parallel_compile", *words, **variables)).stdout
    result = succeeded(torchrun(2, "fine_tune.py", tmp_path, **variables))
    assert "Using a cached neff" in result.stderr and "Call compiler" not in result.stderr
    loss = json.loads((tmp_path / "eval_results.json").read_text())["eval_loss"]
    assert loss == pytest.approx(loss_on_the_cpu(), abs=1e-4)
    assert (tmp_path / f"checkpoint-{fine_tune.STEPS}" / "model.safetensors").exists()
