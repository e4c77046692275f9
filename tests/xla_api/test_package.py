"""What libraries and older scripts look for in the package."""

import importlib
import pkgutil
import sys
from contextlib import nullcontext
from importlib import metadata

import pytest
import torch

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from localneuron import errors
from localneuron.errors import DeviceError, NotBuiltError
from localneuron.targets.releases import RELEASES
from torch_xla.test import test_utils as progress


def test_the_metadata_has_the_packages_versions():
    names = "torch_xla", "torch_neuronx", "neuronx-cc", "libneuronxla"
    release = RELEASES["2.24"]
    expected = torch_xla.__version__, release.torch_neuronx, release.neuronx_cc, release.libneuronxla
    assert tuple(map(metadata.version, names)) == expected


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(torch_xla.__path__, "torch_xla.")]
    names.remove("torch_xla.backends")  # It comes with a later release.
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
def test_spmd_is_the_devices_refusal_until_aws_stops_saying_so(name, monkeypatch):
    with pytest.raises(DeviceError, match=r"Neuron 2\.24 does not support SPMD"):
        pkgutil.resolve_name(f"torch_xla.{name}")()
    monkeypatch.setenv("LOCALNEURON_RELEASE", "2.27")
    with pytest.raises(NotBuiltError, match="is not built"):
        pkgutil.resolve_name(f"torch_xla.{name}")()


@pytest.mark.parametrize(
    "name", ["core.xla_model.send", "core.xla_model.recv", "experimental.fori_loop.fori_loop"]
)
def test_what_neuron_does_not_support_is_refused(name):
    with pytest.raises(DeviceError, match="does not support"):
        pkgutil.resolve_name(f"torch_xla.{name}")(torch.ones(1), 1)


def test_the_matmul_precision_comes_with_its_release(monkeypatch):
    with pytest.raises(ModuleNotFoundError, match=r"new in Neuron 2\.26"):
        import torch_xla.backends
    monkeypatch.setenv("LOCALNEURON_RELEASE", "2.26")
    import torch_xla.backends

    for level in ("high", "highest", "default"):  # torch-xla documents these three.
        with nullcontext() if level == "default" else pytest.warns(UserWarning, match="has no effect"):
            torch_xla.backends.set_mat_mul_precision(level)
        assert torch_xla.backends.get_mat_mul_precision() == level
    with pytest.raises(ValueError, match=r"Invalid precision: low\. Must be one of default, high, highest\."):
        torch_xla.backends.set_mat_mul_precision("low")
