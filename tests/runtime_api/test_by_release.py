"""What the runtime does on each side of a release, and `nrtpy`."""

import gc
import os
import warnings

import numpy as np
import pytest
import torch

import nrtpy
import torch_neuronx
from localneuron import nrt
from localneuron.compiler.pipeline import compile_program
from localneuron.compiler.program import Program
from localneuron.device.artifact import Artifact
from localneuron.device.collectives.job import notice_seconds
from localneuron.errors import DeviceError, DeviceWarning
from localneuron.frontends.common import default_options
from localneuron.graph import collectives, ops
from localneuron.graph.ir import Graph
from localneuron.graph.types import TensorType
from localneuron.observe.profiles import ntff
from localneuron.simulations import release_cores
from support import execute

GiB = 2**30
DEVICE = nrt.TensorPlacement.DEVICE
GOOD, BAD = np.array([1, 4], np.float32), np.array([1, -4], np.float32)


@pytest.fixture
def on(monkeypatch, tmp_path):
    """Put the process on a release and an instance of its own."""

    def choose(release, instance="inf2.xlarge", **variables):
        chosen = {"LOCALNEURON_RELEASE": release, "LOCALNEURON_INSTANCE": instance}
        for name, value in (chosen | variables | {"LOCALNEURON_HOME": tmp_path / "home"}).items():
            monkeypatch.setenv(name, str(value))
        release_cores()

    return choose


@pytest.fixture
def root(on, tmp_path):
    """A square root for Inf2, as a module. Its NEFF is `graph.neff` in the test's folder."""
    on("2.24")
    return torch_neuronx.trace(torch.sqrt, torch.ones(2), compiler_workdir=tmp_path)


@pytest.fixture
def neff(root, tmp_path):
    return tmp_path / "graph.neff"


def test_a_nan_stops_failing_an_execution(on, neff):
    with pytest.raises(nrt.NrtError, match="1003"):
        execute(neff.read_bytes(), BAD)
    on("2.25")
    np.testing.assert_array_equal(execute(neff.read_bytes(), BAD)[0], [1, np.nan])
    with warnings.catch_warnings(action="error"):
        assert execute(neff.read_bytes(), GOOD)[0].tolist() == [1, 2]


@pytest.mark.parametrize(
    "asked", [{"NEURON_FAIL_ON_NAN": 1}, {"NEURON_RT_NUMERICAL_ERRORS_VERBOSITY": "critical"}], ids=str
)
def test_a_variable_brings_the_failure_and_the_sticky_flag_back(on, root, neff, asked):
    on("2.24", **asked)
    assert root(torch.from_numpy(BAD)).isnan().any()
    on("2.25")
    with pytest.raises(RuntimeError, match="1003"):
        root(torch.from_numpy(BAD))
    with pytest.warns(DeviceWarning, match="although its outputs are valid"):
        root(torch.from_numpy(GOOD))
    with pytest.raises(nrt.NrtError, match="1003"):
        execute(neff.read_bytes(), BAD)


def test_tensors_of_4_gib_and_virtual_ones(on):
    on("2.27")
    nrt.nrt_init()
    with pytest.raises(nrt.NrtError, match="must be under 4294967296"):
        nrt.nrt_tensor_allocate(DEVICE, 0, 4 * GiB, "large")
    on("2.28")
    nrt.nrt_init()
    before, limit = nrt.nrt_get_vnc_memory_stats(0)
    large = nrt.nrt_tensor_allocate(DEVICE, 0, 5 * GiB, "large")
    nrt.nrt_tensor_write(large, b"end", 5 * GiB - 3)
    assert nrt.nrt_tensor_read(large, 5 * GiB - 3) == b"end"
    assert (nrt.nrt_get_vnc_memory_stats(0).bytes_used - before, limit) == (5 * GiB, 16 * GiB)
    assert nrt.nrt_tensor_allocate(nrt.TensorPlacement.VIRTUAL, 0, 8, "v").name == "v"
    on("2.30")
    nrt.nrt_init()
    with pytest.raises(nrt.NrtError, match="no longer has VIRTUAL"):
        nrt.nrt_tensor_allocate(nrt.TensorPlacement.VIRTUAL, 0, 8, "v")


@pytest.mark.parametrize(("release", "is_logged"), [("2.30", True), ("2.31", False)])
def test_the_out_of_memory_table_can_be_turned_off(on, capfd, release, is_logged):
    on(release, NEURON_RT_ENABLE_DEVICE_MEMORY_OOM_LOG=0)
    nrt.nrt_init()
    with pytest.raises(nrt.NrtError, match="Failed to alloc DEVICE memory"):
        nrt.nrt_tensor_allocate(DEVICE, 0, 2**50, "large")
    assert ("Shared Scratchpad" in capfd.readouterr().err) == is_logged
    if is_logged:
        with pytest.raises(DeviceError, match="undefined symbol"):
            nrt.nrt_debug_log_oom_report(0)
    else:
        nrt.nrt_debug_log_oom_report(0)
        assert "Shared Scratchpad" in capfd.readouterr().err


@pytest.mark.parametrize(("lnc", "cores"), [(2, 4), (1, 8)])
def test_a_trainium3_stack_holds_36_gib_for_one_core_or_two(on, lnc, cores):
    on("2.31", "trn3.3xlarge", NEURON_LOGICAL_NC_CONFIG=lnc)
    nrt.nrt_init()
    assert nrt.nrt_get_visible_nc_count() == cores
    kept = [nrt.nrt_tensor_allocate(DEVICE, core, 35 * GiB, "t") for core in range(0, cores, cores // 4)]
    with pytest.raises(nrt.NrtError, match="Failed to alloc"):
        nrt.nrt_tensor_allocate(DEVICE, 1, GiB, "t")
    assert len(kept) == 4


def test_a_trainium3_neff_needs_its_chip_and_its_logical_core_size(on, tmp_path):
    on("2.31", "trn3.3xlarge")
    torch_neuronx.trace(torch.sqrt, torch.ones(2), compiler_workdir=tmp_path)
    data = (tmp_path / "graph.neff").read_bytes()
    assert execute(data, GOOD)[0].tolist() == [1, 2]
    on("2.31", "trn2.3xlarge")
    with pytest.raises(nrt.NrtError, match="NEFF arch: v4, instance arch: v3"):
        execute(data, GOOD)
    on("2.31", "trn3.3xlarge", NEURON_LOGICAL_NC_CONFIG=1)
    with pytest.raises(nrt.NrtError, match="runtime 1, NEFF 2"):
        execute(data, GOOD)


def test_implicit_async_execution_warns_and_then_goes(on, neff):
    on("2.29", NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS=3)
    with warnings.catch_warnings(action="error"):
        execute(neff.read_bytes(), GOOD)
    for release, text in ("2.31", "is deprecated"), ("2.32", "has been removed"):
        on(release)
        with pytest.warns(DeviceWarning, match=text):
            execute(neff.read_bytes(), GOOD)


@pytest.mark.parametrize(
    ("release", "lnc", "contiguous", "matters"),
    [("2.30", 2, 1, True), ("2.31", 2, 1, False), ("2.31", 1, 1, True), ("2.31", 2, 0, True)],
)
def test_the_scratchpad_page_size_matters_only_without_a_contiguous_one(
    on, monkeypatch, release, lnc, contiguous, matters
):
    variables = {"NEURON_SCRATCHPAD_PAGE_SIZE": 2048, "NEURON_RT_CONTIGUOUS_SCRATCHPAD": contiguous}
    on(release, "trn2.3xlarge", NEURON_LOGICAL_NC_CONFIG=lnc, **variables)
    monkeypatch.setattr("localneuron.errors.tell", (notices := []).append)
    torch_neuronx.trace(torch.sqrt, torch.ones(2), compiler_args=f"--lnc {lnc}")(torch.ones(2))
    assert any("NEURON_SCRATCHPAD_PAGE_SIZE" in notice.text for notice in notices) == matters


@pytest.mark.parametrize(("release", "most"), [("2.31", 12), ("2.32", 16)])
def test_the_number_of_replica_groups(on, release, most):
    def neff_with(count):
        x = result = ops.parameter(TensorType((4,), "f32"))
        for partner in range(1, count + 1):  # Each is another way to pair 32 ranks.
            pairs = [(rank, rank ^ partner) for rank in range(32) if rank < rank ^ partner]
            result = collectives.all_reduce("add", [result], pairs)
        compiled = compile_program(Program.of(Graph([x], [result])), default_options())
        return Artifact.from_compiled(compiled, "groups.neff").data

    on(release, "trn1.32xlarge")
    nrt.nrt_init()
    nrt.nrt_load(neff_with(most))
    with pytest.raises(DeviceError, match=f"{most + 1} different ones"):
        nrt.nrt_load(neff_with(most + 1))


@pytest.mark.parametrize(
    ("release", "given", "seconds"), [("2.32", "", 120), ("2.33", "", 240), ("2.33", 3, 10)]
)
def test_the_socket_timeout(on, release, given, seconds):
    on(release, NEURON_CCOM_SOCK_TIMEOUT=given)
    assert notice_seconds() == seconds


def test_nrtpy_executes_benchmarks_and_traces(on, neff):
    on("2.32")
    model = nrtpy.NrtpyModel.load_from_neff(neff, core_id=1)
    assert (model.name, model.input_tensors_info["input0"].shape) == ("graph", (2,))
    before = nrt.nrt_get_vnc_memory_stats(1).bytes_used
    x = nrtpy.NrtpyTensor.from_numpy(GOOD, name="x", core_id=1)
    outputs = model({"input0": x}, save_trace=True)
    assert outputs["output0"].numpy().tolist() == [1, 2]
    x.write_from_numpy(np.array([9, 16], np.float32))
    assert model({"input0": x}, outputs) is None
    assert outputs["output0"].numpy().tolist() == [3, 4]
    device, host = (
        model.benchmark({"input0": x}, benchmark_iter=3, mode=mode) for mode in ("device", "host")
    )
    assert device.durations_ms == pytest.approx([ntff.read(neff.with_suffix(".ntff")).duration / 1e6] * 3)
    assert host.mean_ms > device.mean_ms
    assert nrt.nrt_get_vnc_memory_stats(1).bytes_used == before + 16
    del x, outputs
    gc.collect()
    assert nrt.nrt_get_vnc_memory_stats(1).bytes_used == before


def test_nrtpy_has_the_documented_errors(on, neff):
    on("2.32")
    for cores, error in (0, TypeError), (["0"], TypeError), ([-1], ValueError):
        with pytest.raises(error):
            nrtpy.configure(visible_cores=cores)
    nrtpy.configure(visible_cores=[1])
    with pytest.raises(nrtpy.NrtError, match=r"NRT Error NRT_FAILURE\(1\): Failed to load model"):
        nrtpy.NrtpyModel.load_from_neff("absent.neff")
    with pytest.raises(nrtpy.NrtError, match="no NeuronCore 1"):
        nrtpy.NrtpyTensor.from_numpy(GOOD, core_id=1)
    model, x = nrtpy.NrtpyModel.load_from_neff(neff), nrtpy.NrtpyTensor.from_numpy(GOOD)
    with pytest.raises(nrtpy.NrtError, match="input0"):
        model({"x": x})
    with pytest.raises(ValueError, match="4 bytes"):
        x.write_from_numpy(GOOD[:1])
    with pytest.raises(nrtpy.NrtpyError, match="active"):
        nrtpy.configure([0])
    nrtpy.reset()
    assert "NEURON_RT_VISIBLE_CORES" not in os.environ
    for use in x.numpy, lambda: model({"input0": x}):
        with pytest.raises(nrtpy.NrtpyError, match="no longer valid"):
            use()
