"""Each planted fault gets its finding, line and fix. The clean version of each gets none."""

import re
import sys

import pytest

GiB = 2**30


@pytest.fixture(scope="module")
def traced(check):
    options = "--instance trn1.2xlarge --instance trn2.48xlarge"
    return check("faulty overflow sensitive half sort others large", options)


@pytest.fixture(scope="module")
def trained(check):
    return check("faulty length value branch stray", "--dry --max-graphs 3 --max-fallbacks 5 --max-hbm 1GiB")


def test_clean_jobs_get_no_finding(check):
    clean = check("clean overflow sensitive half sort length value branch stray large", "--max-drift 1%")
    assert clean.report["findings"] == clean.report["recompiles"] == []
    assert (clean.status, clean.report["verdict"]) == (0, "pass")
    assert clean.text.startswith("localneuron check: PASS.")
    assert 1e-4 < clean.report["totals"]["drift"] < 1e-2
    # This job ran with the fix that its faulty version is given.
    assert float(re.search(r"measured error (\S+)", clean.output)[1]) < 1e-3


def test_every_refused_operator_is_found_in_one_run(traced):
    assert (traced.status, traced.report["command_status"], traced.report["verdict"]) == (1, 0, "refused")
    assert traced.text.startswith("localneuron check: FAIL. The device would refuse this job.")
    fixes = {"sort": "torch.topk", "lazy sort": "torch.topk", "fft": "DFT", "dynamic": "torch.where"}
    for comment, fix in fixes.items():
        (finding,) = traced.at(comment)
        assert (finding["kind"], finding["severity"]) == ("unsupported", "error") and fix in finding["fix"]


def test_a_model_too_large_is_refused_only_where_it_is(traced):
    (finding,) = traced.at("large")
    assert (finding["kind"], finding["severity"]) == ("memory", "error") and "more cores" in finding["fix"]
    assert [row["fits"] for row in traced.report["instances"]] == [False, True]
    assert traced.report["totals"]["hbm_bytes"] == pytest.approx(9 * 32768**2 * 2, rel=0.02)
    largest = max(
        (g["profile"]["largest"][0] for g in traced.report["graphs"] if g["profile"]),
        key=lambda t: t["bytes"],
    )
    assert (largest["bytes"], largest["name"]) == (2 * GiB, "0.weight")
    assert "Trainium2 has only" in traced.text


def test_an_overflow_under_a_flag_is_found_on_real_inputs(traced):
    (finding,) = traced.at("overflow")
    assert (finding["kind"], finding["source"]["module"]) == ("overflow", "second")
    assert finding["fix"].startswith("Compile with --auto-cast-type=bf16. Confirmed")
    assert traced.report["totals"]["drift"] is None


def test_an_overflow_in_the_programs_own_type_needs_another_type(traced):
    (finding,) = traced.at("half")
    assert finding["kind"] == "overflow" and finding["fix"].startswith("Compute in bfloat16")


def test_drift_is_what_eager_pytorch_measures(traced):
    (finding,) = traced.at("sensitive")
    assert (finding["kind"], finding["source"]["module"]) == ("drift", "centre")
    assert finding["fix"].startswith("Compile with --auto-cast=none. Confirmed")
    (graph,) = (graph for graph in traced.report["graphs"] if graph["name"] == "Offset")
    measured = float(re.search(r"measured error (\S+)", traced.output)[1])
    assert graph["drift"]["error"] == pytest.approx(measured, rel=0.01)


def test_nothing_else_is_reported(traced, trained):
    assert (len(traced.report["findings"]), len(trained.report["findings"])) == (8, 5)


@pytest.mark.parametrize(
    ("comment", "kind", "count", "cause", "fix"),
    [
        ("length", "recompile", 4, "dimension 1 of an input changed from 11 to 12", "Pad"),
        ("value", "recompile", 3, "aten::topk changed (k 5, then 6)", "as a tensor"),
        ("branch", "recompile", 1, "this line ran", "torch.where"),
        ("sync", "sync", 5, "print", "add_step_closure"),
        ("fallback", "fallback", 5, "graph break", "fixed shape"),
    ],
)
def test_a_training_fault_has_its_line_cause_and_fix(trained, comment, kind, count, cause, fix):
    (finding,) = trained.at(comment)
    assert (finding["kind"], finding["count"]) == (kind, count)
    assert cause in finding["cause"] and fix in finding["fix"] and finding["source"]["code"] in trained.text


def test_a_broken_budget_fails_a_job_that_the_device_would_run(trained):
    assert (trained.status, trained.report["verdict"]) == (1, "over-budget")
    met = {row["name"]: row["is_met"] for row in trained.report["budgets"]}
    assert met == {"max_graphs": False, "max_hbm": True, "max_fallbacks": True}


def test_a_dry_run_computes_nothing(trained):
    assert set(re.findall(r"tensor\((.*?),", trained.output)) == {"0."}
    assert trained.report["totals"]["graphs_measured"] == 0


@pytest.mark.exhaustive
def test_ranks_share_their_findings_and_pay_for_their_collectives(check):
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"
    checked = check("faulty ranks", "--instance trn1.2xlarge", launcher)
    (finding,) = checked.report["findings"]
    assert (checked.status, checked.at("ranks"), finding["count"]) == (0, [finding], 2)
    assert [core["core"] for core in checked.report["cores"]] == [0, 1]
    speed = checked.report["instances"][0]["speed"]
    assert (speed["unit"], speed["batch"], speed["cores"]) == ("step", 4, 2)
    assert speed["throughput"] == pytest.approx(8 / speed["ms"] * 1e3)
    assert speed["cost_per_million"] == pytest.approx(1.34375 / 3600 / speed["throughput"] * 1e6)
    assert checked.report["graphs"][0]["profile"]["bound"] == "collectives"


def test_a_kernels_result_is_named_after_the_kernel(observed):
    import torch

    import neuronxcc.nki.language as nl
    import torch_xla
    from neuronxcc import nki

    @nki.jit
    def doubled(x):
        result = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
        nl.store(result, nl.load(x) * 2)
        return result

    report = observed(lambda: doubled(torch.ones(4, 4).to(torch_xla.device())).cpu())
    assert [graph["name"] for graph in report["graphs"]] == ["kernel doubled"]
