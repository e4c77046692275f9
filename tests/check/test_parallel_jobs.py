"""The verdict on jobs of several ranks: whose samples count, how long ranks wait, and replicas that part."""

from pathlib import Path

import pytest
import torch

import torch_xla
from distributed.launch import forked, succeeded
from localneuron.analysis.check import summary
from localneuron.observe.journal.entries import Plan

JOBS = Path(__file__).with_name("parallel_jobs.py")
STACKS = {
    "xla": ("trn1.32xlarge", {}),
    "native": ("trn2.48xlarge", {"LOCALNEURON_RELEASE": "2.33", "NEURON_CC_FLAGS": ""}),
}
BATCH = 12
NEVER, SOME, UNEQUAL = "never summed", "Some weights drift", "begin with different weights"
# The severity and the title of the finding, and the samples of one step.
EXPECTED = {
    "summed": (None, 2 * BATCH),
    "unsummed_with_a_sampler": (("error", NEVER), 2 * BATCH),
    "only_the_loss_is_summed": (("error", NEVER), 2 * BATCH),
    "folds": (("warning", NEVER), 2 * BATCH),
    "sweep": (None, 2 * BATCH),
    "ensemble": (None, 2 * BATCH),
    "local_sgd": (None, 2 * BATCH),
    "summed_on_the_host": (None, 2 * BATCH),
    "last_layer_unsummed": (("warning", SOME), 2 * BATCH),
    "one_of_two_optimizers_unsummed": (("warning", NEVER), 2 * BATCH),
    "unseeded": (("warning", UNEQUAL), 2 * BATCH),
    "tensor_parallel_by_hand": (None, BATCH),
    "tensor_parallel": (None, BATCH),
    "sequence_parallel_bias_unsummed": (("warning", SOME), BATCH),
    "update_in_its_own_graph": (None, 2 * BATCH),
    "attack": (("warning", NEVER), 2 * BATCH),
    "adapted_to_each_batch": (("warning", NEVER), 2 * BATCH),
    "summed_on_the_host_in_buckets": (None, 2 * BATCH),
    "everything_at_once": (None, 2 * BATCH),
    "context_parallel": (None, BATCH),
    "without_sync": (None, 2 * BATCH),
    "accumulated": (None, 2 * 3 * BATCH),
    "fully_sharded": (None, 2 * BATCH),
    "dtensors": (None, BATCH),
}
ONLY_NATIVE = "accumulated fully_sharded dtensors".split()
ONLY_XLA = "summed_on_the_host_in_buckets tensor_parallel sequence_parallel_bias_unsummed".split()
# A dry run takes the first one's new models for weights that were averaged on the host.
SLOW = "adapted_to_each_batch summed_on_the_host_in_buckets everything_at_once without_sync".split()


def reports_on(root, stack, names, is_dry=False):
    instance, variables = STACKS[stack]
    for name in names:
        (root / name).mkdir()
        Plan([instance], carries_on=True).write(root / name)
    variables = variables | {"GLOO_SOCKET_IFNAME": "lo", "LOCALNEURON_DRY": str(int(is_dry))}
    succeeded(forked(2, JOBS, *(root / name for name in names), **variables))
    return {name: summary.summarise(root / name, [name], 0, {}, {}, is_dry) for name in names}


def speed_of(report):
    return report["instances"][0]["speed"]


def samples_in_a_step(report):
    return round(speed_of(report)["throughput"] * speed_of(report)["ms"] / 1e3, 6)


def assert_as_expected(name, report):
    wanted, samples = EXPECTED[name]
    found = [finding for finding in report["findings"] if finding["kind"] == "replicas"]
    assert [(x["severity"], wanted and wanted[1] in x["title"]) for x in found] == (
        [(wanted[0], True)] if wanted else []
    ), name
    assert all(x["source"]["code"].endswith("# the update") for x in found)
    assert (report["outcome"] == "FAIL") == (wanted == ("error", NEVER)), name
    assert samples_in_a_step(report) == samples, name


def test_replicas_and_samples_on_xla(tmp_path):
    names = [name for name in EXPECTED if name not in ONLY_NATIVE + SLOW]
    reports = reports_on(tmp_path, "xla", [*names, "zero_with_changing_shapes"])
    assert {x["kind"] for x in reports.pop("zero_with_changing_shapes")["findings"]} == {"recompile"}
    for name, report in reports.items():
        assert_as_expected(name, report)
    assert "2.weight, 2.bias" in reports["last_layer_unsummed"]["findings"][0]["cause"]
    # A second graph in each step can only add a launch.
    assert speed_of(reports["update_in_its_own_graph"])["ms"] > speed_of(reports["summed"])["ms"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_dry", [False, True])
def test_correct_jobs_that_resemble_faulty_ones_pass_on_xla(tmp_path, is_dry):
    for name, report in reports_on(tmp_path, "xla", SLOW[is_dry:], is_dry).items():
        assert_as_expected(name, report)


@pytest.mark.parametrize(
    "names",
    [
        ["accumulated", "dtensors", "only_the_loss_is_summed"],
        pytest.param([name for name in EXPECTED if name not in ONLY_XLA], marks=pytest.mark.exhaustive),
    ],
    ids=["some", "all"],
)
def test_replicas_and_samples_under_native_pytorch(tmp_path, names):
    for name, report in reports_on(tmp_path, "native", names).items():
        assert_as_expected(name, report)


@pytest.mark.parametrize("stack", STACKS)
def test_a_dry_run_times_a_pipelines_bubble_and_finds_unsummed_gradients(tmp_path, stack):
    names = "unsummed_with_a_sampler", "local_sgd", "without_sync"
    hangs = "uneven_batches", "only_one_rank_logs"  # These assert their errors themselves.
    reports = reports_on(tmp_path, stack, [*names, *hangs, "one_microbatch", "two_microbatches"], is_dry=True)
    for name in names:
        assert_as_expected(name, reports[name])
    one, two = reports["one_microbatch"], reports["two_microbatches"]
    assert (samples_in_a_step(one), samples_in_a_step(two)) == (1, 2)
    # GPipe's formula: m microbatches on p stages take m + p - 1 times one stage's two passes.
    assert speed_of(two)["ms"] / speed_of(one)["ms"] == pytest.approx(3 / 2, rel=0.08)
    assert not [x for x in two["findings"] if x["kind"] in ("replicas", "ignored-option")]


@pytest.mark.parametrize("steps_in_a_graph", [1, 3, 6])
def test_a_loop_that_marks_no_step_is_reported(observed, steps_in_a_graph):
    def job():
        model = torch.nn.Linear(2, 2).to("xla")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for number in range(1, 7):
            optimizer.zero_grad()
            model(torch.ones(2, 2).to("xla")).sum().backward()
            optimizer.step()
            if not number % steps_in_a_graph:
                torch_xla.sync()

    titles = [x["title"] for x in observed(job)["findings"] if x["kind"] == "graph-size"]
    assert titles == ["All 6 steps of the optimizer are in one graph"] * (steps_in_a_graph == 6)
