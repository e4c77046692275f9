"""`byteps.torch` in real jobs, against one process that trains on the joined batch."""

import itertools
import re
import sys

import pytest
import torch
from tests.byteps.cluster import HERE, Cluster
from tests.byteps.recipes import STEPS, Model, adam, lbfgs, nesterov, sgd, train

from support import EXACT, ROOT, relative_error

RECIPES = {
    "plain": (sgd, {}),
    "unnamed": (sgd, {}),
    "fp16": (sgd, {}),
    "clipped": (sgd, {"clips": True}),
    "closure": (lbfgs, {"closure": True}),
    "accumulated": (adam, {"passes": 2}),
    "discarded_pass": (adam, {"passes": 2}),
    "momentum_first": (nesterov, {}),
    "data_parallel": (adam, {"passes": 2}),
    "cross_barrier": (adam, {}),
}
OTHERS = ["crossing", "lossy", "on_xla", "types", "calls", "broadcasts", "one_pass_too_many"]
OTHERS += ["shared_gradient", "clipped_too_early"]


def run(folder, scenarios, options="--workers 2 --servers 2 --local-size 2", **variables):
    with Cluster(folder) as cluster:
        command = [sys.executable, HERE / "scenarios.py", *scenarios]
        job = cluster.ps(options, command, BYTEPS_PARTITION_BYTES=30_000, NEURON_CC_FLAGS=EXACT, **variables)
        job.wait(600)
        job.succeeds()
    return [torch.load(path, weights_only=False) for path in sorted(folder.glob("rank*.pt"))]


def assert_matches_one_process(weights, recipe, tolerance=2e-4):
    make, options = RECIPES[recipe]
    model = Model()
    initial = torch.cat([value.flatten() for value in model.state_dict().values()])
    expected = train(model, make(model), **options)
    assert all(torch.equal(each, weights[0]) for each in weights)
    assert relative_error(weights[0] - initial, expected - initial) < tolerance


@pytest.mark.exhaustive
def test_two_workers_of_two_ranks_with_two_servers(tmp_path, subtests):
    """One test, so that the job runs once however the tests are spread over processes."""
    ranks = run(tmp_path, [*RECIPES, *OTHERS], NEURON_RT_VISIBLE_CORES="4-5")
    for recipe in RECIPES:
        with subtests.test(recipe):
            assert_matches_one_process([r[recipe] for r in ranks], recipe, 3e-3 if recipe == "fp16" else 2e-4)
    for name in OTHERS:
        with subtests.test(name):
            globals()[f"check_{name}"]([rank[name] for rank in ranks])
    assert len(ranks) == 4 and not torch.equal(ranks[0]["fp16"], ranks[0]["plain"])
    # The same training once more, with the pushes in another order.
    assert torch.equal(ranks[0]["plain"], ranks[0]["unnamed"])
    # Their first steps are different graphs, so a last bit may differ.
    on_xla = ranks[0]["on_xla"]
    torch.testing.assert_close(on_xla["optimizer"], on_xla["data_parallel"], rtol=0, atol=1e-6)


@pytest.mark.exhaustive
def test_a_second_job_repeats_the_first_bit_for_bit(tmp_path_factory):
    first, second = (
        run(tmp_path_factory.mktemp("job"), ["plain", "on_xla"], BYTEPS_SCHEDULING_CREDIT=credit)[0]
        for credit in (0, 2)
    )
    assert torch.equal(first["plain"], second["plain"])
    assert torch.equal(first["on_xla"]["optimizer"], second["on_xla"]["optimizer"])


def check_on_xla(results):
    for name in ("optimizer", "data_parallel"):
        assert_matches_one_process([result[name] for result in results], "plain")
        for result in results:
            steady = [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(result[f"{name} counts"][1:])]
            assert steady == [(0, 2)] * (STEPS - 2)  # No compile, and two graphs.
    assert all(result["sums"] == [("xla", [6, 6]), ("xla", [12, 12])] for result in results)
    assert [result["core"] for result in results] == [4, 5, 4, 5]


def check_crossing(results):
    assert results == [-1.5] * 4


def check_lossy(results):
    assert all(result == results[0] for result in results) and len(results[0]) == 4
    for name, errors in results[0].items():
        assert errors[0] > 0.9 + 1e-4 and errors[-1] < 0.15, name  # A lossless first step leaves 0.9.


def check_types(results):
    for result in results:
        for (dtype, average), value in result.items():
            expected = [1.5, 0.25, 0] if "float" in dtype else [1, 0, 0]
            expected = [True, True, False] if dtype == "bool" else expected if average else [6, 1, 0]
            assert value.dtype == getattr(torch, dtype) and value.tolist() == expected


def check_calls(results):
    for rank, result in enumerate(results):
        assert [x.unique().item() for x in result["async"]] == [1.5, 2.5, 4]
        assert result["input"].unique() == rank and result["same"] and result["in place"].unique() == 6
        assert result["gradient"].tolist() == [1.5, 1.5]
        assert result["empty"].shape == (0, 3) and result["scalar"].tolist() == -2
        assert result["place"] == (rank % 2, 2, 4)


def check_broadcasts(results):
    root = results[1]["optimizer"]
    assert root["state"][0]["step"] == 1 and root["param_groups"][0]["betas"] == (0.1, 0.5)
    for result in results:
        assert result["objects"] == ["x", "x" * 70_000, "xxx", 1]
        assert torch.equal(result["tensors"][0], results[3]["tensors"][0])
        assert [tensor.item() for tensor in result["tensors"][1:]] == [3, 3j, 5]
        assert result["optimizer"]["param_groups"] == root["param_groups"]
        torch.testing.assert_close(result["optimizer"]["state"], root["state"], rtol=0, atol=0)


def check_one_pass_too_many(results):
    assert all("backward_passes_per_step" in result for result in results)


def check_shared_gradient(results):
    assert results == [([[3.5, 3.5]], [1.5, 1.5])] * 4  # The means of the ranks' squares, and of the ranks.


def check_clipped_too_early(results):
    assert all(len(result) == 1 and "skip_synchronize" in result[0] for result in results)


def test_asynchronous_weights_are_the_initial_ones_plus_every_change(tmp_path):
    """Were the fast worker held up, the job would never end: the slow one waits for its progress."""
    results = run(tmp_path, ["asynchronous"], "--workers 2", BYTEPS_ENABLE_ASYNC=1)
    (initial, fast, _, final), (_, slow, changes, final_too) = (result["asynchronous"] for result in results)
    assert torch.equal(final, final_too) and torch.equal(changes, fast + slow) and fast.any() and slow.any()
    assert relative_error(final - initial, fast + slow) < 1e-4
    assert "BytePS: enable asynchronous training" in (tmp_path / "role-0.log").read_text()


def test_the_guides_example(cluster):
    page = (ROOT / "docs" / "byteps.md").read_text()
    (cluster.folder / "train.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    options = re.search(r"localneuron ps (.*) -- python train.py", page)[1]
    output = cluster.ps(options, [sys.executable, "train.py"]).succeeds()
    assert float(re.search(r"loss (\S+)", output)[1]) < 0.01
