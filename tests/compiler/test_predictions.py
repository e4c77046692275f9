"""The memory plan and the time estimate, against sums done by hand from the published figures."""

import json

import pytest
import torch
from torch import nn

import torch_neuronx
from support import EXACT, members_of

MiB = 2**20


@pytest.fixture
def predict(tmp_path):
    def run(model, *shapes, flags=""):
        inputs = tuple(torch.empty(shape, device="meta") for shape in shapes)
        arguments = f"--target trn1 {flags}"
        torch_neuronx.trace(
            model, inputs, compiler_args=arguments, compiler_workdir=tmp_path, cpu_backend=True
        )
        members = members_of((tmp_path / "graph.neff").read_bytes())
        return json.loads(members["sg00/memory.json"]), json.loads(members["sg00/schedule.json"])

    return run


def test_matmul_weights_are_stored_in_the_cast_type(predict):
    model = nn.Linear(4096, 1024, bias=False, device="meta")
    assert predict(model, (8, 4096))[0]["constants"] == 8 * MiB
    memory, _ = predict(model, (8, 4096), flags=EXACT)
    assert (memory["constants"], memory["io"], memory["scratchpad"]) == (16 * MiB, 8 * 5120 * 4, 0)


def test_the_memory_of_dead_values_is_reused(predict):
    def chain(length):
        def run(x):
            for _ in range(length):
                x = x @ x
            return x

        return predict(run, (4096, 4096), flags=EXACT)[0]["scratchpad"]

    # A product's operand and result are live together, less the 24 MiB that SBUF holds.
    assert chain(3) == chain(12) == (2 * 64 - 24) * MiB


def test_elementwise_chains_need_no_memory(predict):
    assert predict(lambda x: (x.exp() + 1).tanh() * 2, (8192, 8192))[0]["scratchpad"] == 0


def test_a_large_matmul_runs_at_the_published_peak(predict):
    flops = 2 * 4096**3
    _, bf16 = predict(torch.mm, (4096, 4096), (4096, 4096))
    _, fp32 = predict(torch.mm, (4096, 4096), (4096, 4096), flags=EXACT)
    assert bf16["flops"] == flops
    assert bf16["tensor"] == pytest.approx(flops / 92e12, rel=0.01)
    assert fp32["tensor"] == pytest.approx(flops / 23e12, rel=0.01)


def test_a_matmul_of_one_row_is_memory_bound(predict):
    _, schedule = predict(nn.Linear(8192, 8192, bias=False, device="meta"), (1, 8192))
    assert schedule["dma"] == pytest.approx(128 / 1024 / 410, rel=0.01)
    assert schedule["dma"] > schedule["tensor"]
