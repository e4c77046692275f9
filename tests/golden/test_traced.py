"""What earlier releases wrote still opens, and gives values that are worked out by hand here."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_neuronx
from localneuron import nrt
from localneuron.simulations import current_simulation
from support import command, execute

FORMAT_1 = Path(__file__).parent / "traced_1"

ROWS = torch.tensor([[1.0, 0, 2], [0, -2, 4], [1, 1, 1]])
# The weights are [[1, 2, 3], [-4, 0.5, 1.001]], of which bf16 makes the last 1. The bias is [0.25, -1].
AFFINE = torch.tensor([[7.25, -3], [8.25, 2], [6.25, -3.5]])


@pytest.fixture(autouse=True)
def instance(tmp_path, monkeypatch):
    current_simulation().cores.release()
    monkeypatch.setenv("LOCALNEURON_HOME", str(tmp_path / "home"))
    yield
    current_simulation().cores.release()


def load(name):
    return torch.jit.load(FORMAT_1 / f"{name}.pt")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_plain_model():
    model = load("plain")
    assert_equal(model(ROWS[:2]), AFFINE[:2])
    with pytest.raises(RuntimeError, match="received 3 3, expected 2 3"):
        model(ROWS)


def test_nested_values_of_several_types():
    model, signal = load("nested"), torch.tensor([[[1.0, 2, 4, 8]]])
    factors = torch.tensor([3, -2], dtype=torch.int32)
    named = {"filtered": torch.tensor([[[-3.0, -6, -12]]]), "rows": torch.tensor([[8, 9], [2, 3]]).bfloat16()}
    assert_equal(model(signal, (torch.tensor([4, 1]), factors)), (named, [torch.tensor([12, -2])]))
    with pytest.raises(RuntimeError, match="out-of-bound access"):
        model(signal, (torch.tensor([5, 1]), factors))


def test_separated_weights_keep_their_keys():
    model = load("separated")
    assert_equal(model(ROWS[:2]), AFFINE[:2])
    torch_neuronx.replace_weights(model, {"linear.weight": torch.eye(2, 3), "linear.bias": torch.ones(2)})
    assert_equal(model(ROWS[:2]), ROWS[:2, :2] + 1)


def test_dynamic_batching():
    assert_equal(load("dynamic")(ROWS), AFFINE)


def test_data_parallel_with_fixed_batches():
    assert_equal(load("parallel")(ROWS[[0, 1, 2, 0]]), AFFINE[[0, 1, 2, 0]])


def test_a_lazy_background_load():
    model = load("deferred")
    assert not current_simulation().cores.held
    assert_equal(model(ROWS[:2]), AFFINE[:2])


def test_partitions():
    assert_equal(load("partitioned")(ROWS[:2]), AFFINE[:2].flip(1) * 2)


def test_state_goes_on_from_where_it_was_saved():
    model = load("state")
    assert [model(torch.ones(2)).tolist() for _ in range(2)] == [[2, 3], [3, 4]]


def test_buckets_share_their_state():
    model = load("buckets")
    assert [model(torch.ones(length)).tolist() for length in (1, 3)] == [[2, 1], [3, 2, 2, 1]]


def assert_computes_the_affine_map(neff):
    try:
        [result] = execute(neff.read_bytes(), ROWS[:2].numpy())
    finally:
        nrt.nrt_close()
    np.testing.assert_array_equal(result, AFFINE[:2].numpy())


def test_a_neff_runs_and_is_described():
    neff = FORMAT_1 / "work" / "graph.neff"
    assert_computes_the_affine_map(neff)
    described = json.loads(command("neuron-packager", "info", "--json", neff).stdout)
    assert (described["build"], described["neff_version"]) == ("localneuron 0.1.0", "2.0")


def test_a_work_folder_compiles_again(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "work", tmp_path / "work", ignore=shutil.ignore_patterns("*.neff"))
    result = command(*shlex.split((folder / "command.txt").read_text()), cwd=folder)
    assert result.returncode == 0, result.stderr
    assert_computes_the_affine_map(folder / "graph.neff")
