"""What libraries and older scripts look for in the package."""

import importlib
import pkgutil
import re
import sys
import time
from importlib import metadata

import pytest
import torch

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
import torch_xla.utils.utils as xu
from localneuron import errors
from localneuron.targets.releases import RELEASES
from support import ROOT
from torch_xla.test import test_utils as progress


def test_the_metadata_has_the_packages_versions():
    names = "torch_xla", "torch_neuronx", "neuronx-cc", "libneuronxla"
    release = RELEASES["2.24"]
    expected = torch_xla.__version__, release.torch_neuronx, release.neuronx_cc, release.libneuronxla
    assert tuple(map(metadata.version, names)) == expected


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(torch_xla.__path__, "torch_xla.")]
    assert "torch_xla.distributed.fsdp.wrap" in names and all(map(importlib.import_module, names))


def test_a_process_has_one_device():
    assert xm.xla_device() == torch_xla.device() == torch.device("xla:0")
    assert (xm.get_xla_supported_devices(), xm.xla_real_devices()) == (["xla:0"], ["NEURON:0"])
    assert xr.device_type() == xm.xla_device_hw("xla:0") == "NEURON"
    assert (xr.world_size(), xr.global_ordinal(), xr.local_ordinal(), xm.is_master_ordinal()) == (
        1,
        0,
        0,
        True,
    )
    with pytest.raises(IndexError, match="one device"):
        xm.xla_device(1)


@pytest.mark.parametrize(
    ("instance", "size", "kind"),
    [("trn1.2xlarge", "", "NC_v2"), ("trn2.48xlarge", "1", "NC_v3"), ("trn2.48xlarge", "", "NC_v3d")],
)
def test_the_kind_of_device_follows_the_instance(instance, size, kind, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_INSTANCE", instance)
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", size)
    assert xm.xla_device_kind() == kind


@pytest.mark.parametrize(("name", "value"), [("xrt_world_size", 1), ("get_ordinal", 0)])
def test_a_removed_name_that_the_manual_calls_is_an_error_that_a_plain_run_gets_past(name, value):
    with errors.witnessing() as notices:
        assert hasattr(xm, name) and not notices
        with pytest.warns(UserWarning, match=f"has no attribute '{name}'"):
            assert getattr(xm, name)() == value
    assert [(each.severity, each.source.file) for each in notices] == [("error", __file__)]


@pytest.mark.parametrize(
    "name",
    [
        "runtime:using_pjrt",
        "experimental.pjrt:",
        "experimental.xla_sharding:",
        "core.xla_env_vars:HOST_ORDINAL",
        "_XLAC:_xla_set_use_full_mat_mul_precision",
    ],
)
def test_other_removed_names_are_gone(name):
    with pytest.raises((AttributeError, ModuleNotFoundError)):
        pkgutil.resolve_name(f"torch_xla.{name}")


def test_a_module_that_torch_xla_does_not_import_by_itself_warns_unless_it_is_imported(monkeypatch):
    monkeypatch.delattr(torch_xla.test, "test_utils")
    monkeypatch.delitem(sys.modules, "torch_xla.test.test_utils")
    with errors.witnessing() as notices:
        from torch_xla.test import test_utils

        assert test_utils.now is progress.now and not notices
        del torch_xla.test.test_utils
        with pytest.warns(UserWarning, match="Add `import torch_xla.test.test_utils`"):
            assert torch_xla.test.test_utils is test_utils


@pytest.mark.parametrize(
    "name",
    [
        "distributed.spmd.Mesh",
        "runtime.use_spmd",
    ],
)
def test_unbuilt_parts_say_so(name):
    with pytest.raises(NotImplementedError, match=f"torch_xla.{name} is not built"):
        pkgutil.resolve_name(f"torch_xla.{name}")()


def test_variables_are_read_as_a_type(monkeypatch):
    monkeypatch.setenv("FLAG", "0")
    assert [xu.getenv_as("FLAG", kind) for kind in (bool, int, str)] == [False, 0, "0"]
    assert xu.getenv_as("UNSET_FLAG", int, 3) == 3 and len(set(xu.get_free_tcp_ports(3))) == 3


def test_rates_are_smoothed(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    tracker, rates = xm.RateTracker(smooth_factor=0.5), []
    for count in (10, 30):
        clock[0] += 1
        tracker.add(count)
        rates.append(tracker.rate())
    assert rates == [10, 20] and tracker.global_rate() == 20


def test_progress_is_printed_and_summarised(capsys):
    class Writer(dict):
        def add_scalar(self, name, value, step):
            self[name] = value

    writer = Writer()
    xm.mark_step()
    progress.print_training_update(xm.xla_device(), 3, 0.25, 10, 8, epoch=1, summary_writer=writer)
    progress.write_to_summary(writer, 3, {"accuracy": 0.5}, write_xla_metrics=True)
    line = "| Training Device=xla:0/0 Epoch=1 Step=3 Loss=0.25000 Rate=10.00 GlobalRate=8.00 Time="
    assert capsys.readouterr().out.startswith(line)
    assert writer == {"examples/sec": 10, "average_examples/sec": 8, "accuracy": 0.5, "MarkStep__Value": 1}


def test_the_reference_pages_example_learns_in_one_graph(tmp_path, monkeypatch, capsys):
    code, *_ = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "torch-xla.md").read_text())
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"(?m)^loss (.*)", printed)]
    assert len(losses) == 20 and losses[-1] < losses[0] / 100 and printed.endswith("graphs 1\n")
    assert torch.load("model.pt")["weight"].is_cpu


def test_the_instances_inside_a_value_are_visited_and_rewritten():
    value, seen = {"a": [1, "x"], "b": (2,)}, []
    xu.for_each_instance(value, lambda x: type(x) is int, seen.append)
    assert seen == [1, 2] and xu.as_list(3) == [3]
    assert xu.for_each_instance_rewrite(value, lambda x: type(x) is int, str) == {
        "a": ["1", "x"],
        "b": ["2"],
    }
