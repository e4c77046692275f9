"""Metrics and counters. The counts are those that the manual's debugging guide describes."""

import gc
import re

import pytest
import torch
from torch import nn

import torch_neuronx
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.debug.metrics_compare_utils as mcu
from localneuron.frontends.torch.xla.metrics import bytes_text, time_text
from support import python
from xla_api.common import executions, samples

pytestmark = pytest.mark.filterwarnings("ignore:The same lines keep being compiled")


def two_layers(width):
    hidden = nn.Linear(10, width).to("xla")(torch.randn(2, 10).to("xla"))
    return hidden, nn.Linear(width, 20).to("xla")(hidden)


def test_each_printed_tensor_costs_a_graph():
    hidden, output = two_layers(31)
    assert "xla:0" in str(output) and (samples("CompileTime"), executions()) == (1, 1)
    assert "xla:0" in str(hidden) and (samples("CompileTime"), executions()) == (2, 2)


def test_after_a_step_printing_is_free():
    hidden, output = two_layers(32)
    xm.mark_step()
    print(output, hidden)
    assert samples("CompileTime") == executions() == samples("XrtCompile") == samples("XrtExecute") == 1
    assert (samples("TransferToServerTime"), samples("TransferFromDeviceTime")) == (5, 2)
    assert met.metric_data("InboundData")[1] == 4 * 2 * (32 + 20)
    assert met.counter_value("xla::addmm") == 2 and met.counter_value("xla::_copy_from") == 7


def test_counters_tell_new_graphs_from_known_ones():
    for _ in range(3):
        kept = two_layers(33)
        xm.mark_step()
    assert [met.counter_value(name) for name in ("UncachedCompile", "CachedCompile", "MarkStep")] == [1, 2, 3]
    assert kept and 0 < met.metric_data("PredictedExecuteTime")[1] < 3e6
    met.clear_counters()
    assert met.counter_names() == [] and executions() == 3
    met.clear_metrics()
    assert met.metric_data("ExecuteTime") is None and met.metrics_report() == ""


def test_only_operators_that_run_on_the_cpu_count_as_aten():
    x = torch.tensor([0.0, 2.0]).to("xla")
    assert x.sum().cpu() == 2 and met.executed_fallback_ops() == []
    assert x.nonzero().tolist() == [[1]] and met.executed_fallback_ops() == ["aten::nonzero"]
    assert met.short_metrics_report().endswith("Counter: aten::nonzero\n  Value: 1\n")


def test_the_report_has_the_manuals_layout():
    kept = two_layers(34)
    xm.mark_step()
    report, time = met.metrics_report(), r"(?:\d\ds)?(?:\d{3}ms)?\d{3}\.\d{3}us"
    once = "; ".join(rf"{percent}%=\1" for percent in (1, 5, 10, 20, 50, 80, 90, 95, 99))
    assert re.match(
        rf"Metric: CompileTime\n  TotalSamples: 1\n  Accumulator: ({time})\n  Percentiles: {once}\n", report
    )
    assert re.search(
        rf"ToServerTime\n  TotalSamples: 5\n.*\n  ValueRate: {time} / second\n  Rate: [\d.e+]+ /", report
    )
    assert re.search(
        rf"Metric: XrtCompile\n.*\n.*\n  Mean: {time}\n  StdDev: 000.000us\n  Percentiles: 25%", report
    )
    assert kept and report.index("Counter: xla::addmm\n  Value: 2\n") < report.index("Metric: XrtCompile")


@pytest.mark.parametrize(
    ("nanoseconds", "text"),
    [
        (9_969_486_408, "09s969ms486.408us"),
        (186_062_970, "186ms062.970us"),
        (67_464, "067.464us"),
        (3_601e9, "01h00m01s000ms000.000us"),
    ],
)
def test_times_are_written_as_in_the_manual(nanoseconds, text):
    assert time_text(nanoseconds) == text


def test_sizes_are_written_in_binary_units():
    assert [bytes_text(size) for size in (0, 1536, 2**30)] == ["0.00B", "1.50KB", "1.00GB"]


def test_eager_debug_mode_runs_each_operator_and_reuses_equal_ones():
    script = """
        import torch, torch_xla.debug.metrics as met

        x, counts = torch.randn(2, 10).to("xla"), []
        for sizes in (10, 30), (30, 20), (20, 30), (30, 20):
            x = torch.nn.Linear(*sizes).to("xla")(x)
            counts.append(met.metric_data("XrtCompile")[0])
        str(x)
        print(counts, met.metric_data("XrtCompile")[0], met.metric_data("XrtExecute")[0])
    """
    assert python(script, NEURON_USE_EAGER_DEBUG_MODE="1") == "[1, 2, 3, 3] 3 4\n"


def test_memory_info_follows_the_tensors():
    before = xm.get_memory_info()
    x = torch.zeros(2**20).to("xla")
    during = xm.get_memory_info(x.device)
    del x
    after = xm.get_memory_info()
    assert during["bytes_used"] - before["bytes_used"] == 4 * 2**20
    assert after["bytes_used"] == before["bytes_used"] and after["peak_bytes_used"] >= during["bytes_used"]
    assert after["bytes_limit"] == 16 * 2**30


def test_unloading_prior_graphs_frees_their_memory_and_costs_no_compile():
    def run(width):
        return two_layers(width)[1].cpu()

    for width in (35, 36):
        run(width)
    before = xm.get_memory_info()["bytes_used"]
    torch_neuronx.xla_impl.ops.set_unload_prior_neuron_models_mode(True)
    try:
        run(37)
    finally:
        torch_neuronx.xla_impl.ops.set_unload_prior_neuron_models_mode(False)
    assert xm.get_memory_info()["bytes_used"] < before
    assert run(35).shape == (2, 20) and samples("CompileTime") == 3


def test_a_new_graph_counts_the_tensors_that_it_updates_in_place():
    x, y, donor = (torch.ones(41).to("xla") for _ in range(3))
    x.mul_(3), y.add_(2)
    assert torch_xla._XLAC._set_buffer_donation(donor, True)
    kept = donor + x
    xm.mark_step(wait=True)
    assert met.metric_data("InputOutputAliasCount")[:2] == (1, 3) and kept[0] == 4
    with pytest.raises(RuntimeError, match="deleted"):
        donor.cpu()


def test_eager_mode_has_the_real_torch_xlas_counts_under_names_of_its_own():
    with torch_xla.experimental.eager_mode_context(True):
        x = torch.ones(43).to("xla")
        x.sin(), torch.empty(43, device="xla")
    assert (samples("EagerOpExecuteTime"), samples("EagerOpCompileTime")) == (3, 2)
    assert executions() == samples("CompileTime") == 0


def test_tensors_are_counted_as_they_come_and_go():
    x = torch.ones(2).to("xla")
    x = x + x
    assert [met.counter_value(f"{what}XlaTensor") for what in ("Create", "Destroy")] == [2, 1]
    assert (samples("LazyTracing"), samples("TensorToData")) == (2, 1)


def test_each_step_appends_a_report_that_can_be_read_as_numbers(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_METRICS_FILE", str(tmp_path / "metrics"))
    kept = torch.ones(500).to("xla")
    xm.mark_step(), xm.mark_step()
    points = mcu.get_data_points_from_metrics_reports(
        (tmp_path / "metrics").read_text().split("[Metrics")[1:]
    )
    assert points["MarkStep__Value"] == [1, 2] and kept.nbytes == 2000
    assert points["OutboundData__Accumulator_mb"] == pytest.approx([1.95e-3] * 2)
    assert points["TensorToData__Percentile_50_sec"][0] == pytest.approx(
        met.metric_data("TensorToData")[1] / 1e9
    )


@pytest.mark.parametrize(
    ("level", "titles"), [(1, ["Compilation"]), (2, ["Compilation", *["Execution"] * 2])]
)
def test_the_debug_level_says_why_graphs_run(level, titles, monkeypatch, capsys):
    monkeypatch.setenv("PT_XLA_DEBUG_LEVEL", str(level))
    x = torch.ones(44 + level).to("xla")
    kept = x.sin()
    xm.mark_step()
    x.sin().cpu()
    printed = capsys.readouterr().err
    causes = re.findall(r"Analysis: (\w+) Cause\n.*?:   (.*)", printed)
    assert [title for title, _ in causes] == titles and causes[0][1] == "user mark_step" and kept.is_xla
    assert ("access tensor value" in causes[-1][1]) == (level == 2) and f"({__file__}:" in printed


def test_a_compile_keeps_no_tensor_alive():
    two_layers(38)[1].cpu()
    gc.collect()
    gc.disable()
    try:
        before = xm.get_memory_info()["bytes_used"]
        two_layers(3900)[1].cpu()
        assert xm.get_memory_info()["bytes_used"] - before < 4 * 10 * 3900  # The smaller weight.
    finally:
        gc.enable()
