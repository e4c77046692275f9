"""The `nrt_*` calls, against the documented status codes."""

import ctypes
import io

import numpy as np
import pytest
import torch

import torch_neuronx
from localneuron import nrt
from localneuron.device.artifact import Artifact
from localneuron.errors import DeviceWarning
from localneuron.nrt import Status, TensorPlacement
from support import execute, python

GiB = 2**30


@pytest.fixture(autouse=True)
def initialised():
    nrt.nrt_init(nrt.FrameworkType.NO_FW, "", "")


@pytest.fixture
def neff_for(tmp_path):
    def build(function, *inputs, flags="--target trn1"):
        torch_neuronx.trace(
            function, inputs, compiler_args=flags, compiler_workdir=tmp_path, cpu_backend=True
        )
        return (tmp_path / "graph.neff").read_bytes()

    return build


def status_of(call, *arguments):
    with pytest.raises(nrt.NrtError) as caught:
        call(*arguments)
    return caught.value.status


def attached(**arrays):
    tensors = nrt.nrt_allocate_tensor_set()
    for name, array in arrays.items():
        nrt.nrt_add_tensor_to_tensor_set(tensors, name, nrt.nrt_tensor_allocate_empty(name))
        nrt.nrt_tensor_attach_buffer(nrt.nrt_get_tensor_from_tensor_set(tensors, name), array)
    return tensors


def test_calls_fail_before_init_and_after_close():
    code = """
        from localneuron import nrt

        def attempt():
            try:
                return nrt.nrt_tensor_allocate(nrt.TensorPlacement.DEVICE, 2, 8, "t").name
            except nrt.NrtError as error:
                return int(error.status)

        print(nrt.nrt_get_total_nc_count(), attempt())
        nrt.nrt_init()
        print(nrt.nrt_get_visible_nc_count(), attempt())
        nrt.nrt_close()
        print(attempt(), *nrt.nrt_get_version()[:3])
        import sys
        print("torch" in sys.modules)
    """
    assert python(code, NEURON_RT_NUM_CORES="3").splitlines() == ["32 13", "3 t", "14 2 26 42", "False"]


def test_a_new_simulation_has_not_been_closed(monkeypatch):
    nrt.nrt_close()
    assert status_of(nrt.nrt_tensor_allocate_empty, "t") == Status.CLOSED
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "inf2.xlarge")
    assert status_of(nrt.nrt_tensor_allocate_empty, "t") == Status.UNINITIALIZED


def test_tensor_info_and_replicas(neff_for):
    neff = neff_for(lambda a, b: (a * b).sum(0), torch.ones(2, 3).bfloat16(), torch.ones(3).long())
    model = nrt.nrt_load(neff, 4, 3)
    assert nrt.nrt_get_model_tensor_info(model) == [
        ("input0", nrt.TensorUsage.INPUT, 12, nrt.DType.BFLOAT16, (2, 3)),
        ("input1", nrt.TensorUsage.INPUT, 24, nrt.DType.INT64, (3,)),
        ("output0", nrt.TensorUsage.OUTPUT, 6, nrt.DType.BFLOAT16, (3,)),
    ]
    assert nrt.nrt_get_model_nc_count(model) == nrt.nrt_get_model_instance_count(model) == 3
    nrt.nrt_unload(model)
    assert status_of(nrt.nrt_unload, model) == Status.INVALID_HANDLE == 3
    assert status_of(nrt.nrt_load, neff, 31, 2) == Status.LOAD_NOT_ENOUGH_NC == 9
    assert status_of(nrt.nrt_load, neff, 0, 0) == Status.INVALID


def test_execution_checks_names_and_sizes_and_can_repeat(neff_for):
    model = nrt.nrt_load(neff_for(lambda a: a * 2, torch.ones(4)))
    x, y = np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
    assert status_of(nrt.nrt_execute, model, attached(image=x), attached(output0=y)) == 2
    assert status_of(nrt.nrt_execute, model, attached(input0=x[:3]), attached(output0=y)) == 2
    nrt.nrt_execute_repeat(model, attached(input0=x), attached(output0=y), 3)
    assert (x.tolist(), y.tolist()) == ([0, 1, 2, 3], [0, 8, 16, 24])


def test_a_nan_gives_status_1003_and_still_the_output(neff_for, capfd):
    model, y = nrt.nrt_load(neff_for(torch.sqrt, torch.ones(2))), np.zeros(2, np.float32)
    assert (
        status_of(nrt.nrt_execute, model, attached(input0=np.float32([4, -1])), attached(output0=y)) == 1003
    )
    assert y[0] == 2 and np.isnan(y[1])
    assert "INFER_ERROR_SUBTYPE_NUMERICAL" in capfd.readouterr().err
    with pytest.warns(DeviceWarning, match="On the device this execution fails with status 1003"):
        nrt.nrt_execute(model, attached(input0=np.float32([4, 9])), attached(output0=y))
    assert y.tolist() == [2, 3]


def test_the_inputs_of_a_failed_execution_can_be_dumped(neff_for, tmp_path, monkeypatch):
    x, index = np.float32([1, 2]), np.int64([7])
    neff = neff_for(lambda a, i: a[i], torch.ones(2), torch.zeros(1).long())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEURON_RT_DBG_DUMP_INPUTS_ON_ERR", "1006")
    assert status_of(execute, neff, x, index) == Status.OOB == 1006
    (folder,) = tmp_path.glob("input_dump_*_h_nn_*")
    expected = {"input0.bin": x.tobytes(), "input1.bin": index.tobytes(), "model_name.txt": b"graph.neff"}
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == expected


def test_a_timeout_is_judged_on_predicted_device_time(neff_for, monkeypatch, capfd):
    def many_products(x):
        square = x.expand(8192, 8192) + torch.arange(8192, device=x.device)
        for _ in range(100):
            square = square @ square
        return square.sum()

    monkeypatch.setenv("NEURON_RT_EXEC_TIMEOUT", "1")
    # 110 TFLOP take one core 1.2 s at its peak.
    assert status_of(execute, neff_for(many_products, torch.ones(1)), np.float32([0])) == Status.TIMEOUT == 5
    assert "inference timeout (1000 ms)" in capfd.readouterr().err


def test_a_timeout_within_the_error_of_the_prediction_only_warns(neff_for, monkeypatch):
    neff = neff_for(torch.neg, torch.ones(2))
    monkeypatch.setenv("NEURON_RT_EXEC_TIMEOUT", str(0.99 * Artifact.of(neff).compiled.schedule.seconds))
    with pytest.warns(DeviceWarning, match="may exceed the runtime's timeout"):
        assert execute(neff, np.float32([1, 2]))[0].tolist() == [-1, -2]


def test_a_neff_for_another_chip_is_refused(neff_for):
    assert (
        status_of(nrt.nrt_load, neff_for(torch.neg, torch.ones(2), flags="--target trn2")) == Status.INVALID
    )
    assert execute(neff_for(torch.neg, torch.ones(2), flags="--target inf2"), np.float32([1, 2]))[
        0
    ].tolist() == [-1, -2]


def test_device_tensors_fill_a_core_without_filling_the_host():
    core = 17
    tensors = [nrt.nrt_tensor_allocate(TensorPlacement.DEVICE, core, 3 * GiB, "big") for _ in range(5)]
    assert (
        status_of(nrt.nrt_tensor_allocate, TensorPlacement.DEVICE, core, GiB, "more") == Status.RESOURCE == 4
    )
    part = nrt.nrt_tensor_allocate_slice(tensors[0], GiB, 4, "part")
    nrt.nrt_tensor_write(tensors[0], b"abcdef", GiB - 1)
    nrt.nrt_tensor_free(tensors[0])
    assert ctypes.string_at(nrt.nrt_tensor_get_va(part), 4) == nrt.nrt_tensor_read(part) == b"bcde"
    assert status_of(nrt.nrt_tensor_allocate, TensorPlacement.DEVICE, core, GiB, "more") == Status.RESOURCE
    nrt.nrt_tensor_free(part)
    assert nrt.nrt_tensor_get_size(nrt.nrt_tensor_allocate(TensorPlacement.DEVICE, core, GiB, "more")) == GiB


def test_tensor_sizes_and_offsets_are_checked():
    tensor = nrt.nrt_tensor_allocate(TensorPlacement.VIRTUAL, 0, 8, "small")
    assert status_of(nrt.nrt_tensor_write, tensor, bytes(4), 5) == Status.INVALID
    assert status_of(nrt.nrt_tensor_read, tensor, -1, 2) == Status.INVALID
    assert status_of(nrt.nrt_tensor_write, tensor, io.BytesIO()) == Status.INVALID
    assert status_of(nrt.nrt_tensor_allocate, TensorPlacement.DEVICE, 0, 4 * GiB, "big") == Status.INVALID
    assert status_of(nrt.nrt_tensor_allocate, TensorPlacement.HOST, 0, 4 * 2**20, "big") == Status.INVALID
    assert status_of(nrt.nrt_tensor_allocate, TensorPlacement.DEVICE, 32, 8, "nowhere") == Status.INVALID
    assert status_of(nrt.nrt_get_tensor_from_tensor_set, {}, "absent") == Status.FAILURE
