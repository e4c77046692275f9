"""Scripts that crash, options that are wrong, and runs that are very long."""

import json
import sys

import pytest
import torch

import torch_neuronx
from localneuron import events
from localneuron.analysis.check import text
from localneuron.errors import Source
from localneuron.simulations import current_events
from support import command


def test_a_crash_keeps_what_was_seen(check):
    checked = check("faulty length crash", "--dry")
    assert (checked.status, checked.report["verdict"]) == (1, "crashed")
    assert checked.at("crash")[0]["cause"] == "KeyError: 'no such column'" and checked.at("length")


def test_a_killed_process_keeps_its_counts_and_its_status(check):
    checked = check("faulty stray killed", "--dry")
    assert (checked.status, checked.at("sync")[0]["count"]) == (137, 5)


def test_a_step_too_large_to_compile_shows_what_it_needs(check):
    checked = check("faulty large_step", "--dry")
    (finding,) = checked.report["findings"]
    assert (checked.status, finding["kind"]) == (1, "memory") and "XCG815" in finding["cause"]
    # Five matrices of 1 GiB, each with its gradient and Adam's two moments.
    assert checked.report["totals"]["hbm_bytes"] == pytest.approx(20 * 2**30, rel=0.1)


def test_the_devices_own_error_is_the_verdict(check):
    checked = check("faulty wrong_shape", "--dry")
    (finding,) = checked.report["findings"]
    assert (checked.report["verdict"], checked.at("wrong shape")) == ("refused", [finding])
    assert finding["title"].startswith("Incorrect tensor shape")


@pytest.mark.parametrize(
    ("code", "status", "word"), [("pass", 0, "NOTHING TO CHECK"), ("exit(7)", 7, "FAIL")]
)
def test_a_command_that_uses_no_device_is_not_called_a_pass(code, status, word):
    result = command("localneuron", "check", "--", sys.executable, "-c", code)
    assert result.returncode == status and f"localneuron check: {word}." in result.stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--instance inf2.xlarg", "Did you mean inf2.xlarge?"),
        ("--max-hbm lots", "12GiB"),
        ("--max-drift nan", "0.02"),
        ("--max-drift 2", "2 is ambiguous: write 2% or 0.02, or else 200%"),
        ("--max-latency 20", "20 is ambiguous: write 20ms or 20s"),
        ("--fail-on recompiles", "Choose from error, warning, note, unsupported"),
        ("--baseline missing.json", "Cannot read the baseline missing.json"),
        ("--dry --max-drift 0.1", "needs values"),
        ("--json missing/report.json", "Cannot write missing/report.json"),
    ],
)
def test_a_bad_option_stops_before_the_run(tmp_path, options, cause):
    result = command("localneuron", "check", *options.split(), "--", "touch", "ran", cwd=tmp_path)
    assert result.returncode == 2 and cause in result.stderr and "Traceback" not in result.stderr
    assert not any(tmp_path.iterdir())


def test_a_million_events_give_a_short_report(observed):
    fallbacks = [events.Fallback("aten::nonzero", Source("job.py", line)) for line in range(1000)]
    report = observed(lambda: [current_events().record(event) for _ in range(1000) for event in fallbacks])
    assert (report["totals"]["fallbacks"], report["totals"]["findings"]) == (10**6, 1000)
    assert len(text.render(report).splitlines()) < 60 and "992 more" in text.render(report)
    assert (
        len(json.dumps(report)) < 10**5
        and sum(file.stat().st_size for file in observed.folder.iterdir()) < 2**20
    )


def test_a_nan_of_the_models_own_is_not_blamed_on_a_cast(observed):
    def logarithm(x):
        y = x @ x
        z = y.log()
        return z @ x

    (finding,) = observed(lambda: torch_neuronx.trace(logarithm, torch.randn(8, 8)), 0.05)["findings"]
    assert (finding["kind"], finding["source"]["code"]) == ("nan", "z = y.log()")


@pytest.mark.filterwarnings("ignore")
def test_a_loaded_model_is_measured_too(observed, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.pt"
    torch_neuronx.trace(lambda x: x @ x.T, torch.zeros(5, 7), compiler_args="--auto-cast-type=fp16").save(
        path
    )
    (finding,) = observed(lambda: torch.jit.load(path)(torch.full((5, 7), 1e5)), 0.05)["findings"]
    assert finding["kind"] == "overflow" and "--auto-cast-type=bf16" in finding["fix"]


def test_what_the_partitioner_leaves_to_the_cpu_is_a_fallback(observed):
    class Sorted(torch.nn.Module):
        def forward(self, x):
            return (x * 2).sort().values + 1

    config = torch_neuronx.PartitionerConfig(model_support_percentage_threshold=0)
    report = observed(lambda: torch_neuronx.trace(Sorted(), torch.randn(8), partitioner_config=config))
    (finding,) = report["findings"]
    assert (finding["kind"], finding["source"]["code"]) == ("fallback", "return (x * 2).sort().values + 1")
