import copy
import traceback
import warnings

import pytest
import torch
from torch import nn

from inference.support import Parent, close, loaded, mlp, saved, traced
from localneuron.errors import DeviceError, DeviceWarning, NotBuiltError
from localneuron.runtime import faults
from localneuron.simulations import current_simulation
from localneuron.status import NrtError, Status

FIRST_LINE = "The following operation failed in the TorchScript interpreter."
X = torch.ones(2, 4)


def check_presentation(error, device_text):
    lines = str(error.value).splitlines()
    assert lines[0] == FIRST_LINE and lines[1].startswith(device_text)
    assert f"at:    {__file__}" in str(error.value) or "support.py" in str(error.value)
    shown = "".join(traceback.format_exception(error.value))
    assert "/tracing/binding.py" not in shown and "/tracing/failures.py" not in shown and "At:" not in shown


class Forking(Parent):
    def forward(self, x):
        return torch.jit.wait(torch.jit.fork(self.child, x))


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: torch.jit.script(Parent(m)), lambda m: torch.jit.trace(Parent(m), X)]
)
def test_a_call_raises_the_devices_error(wrap):
    model = wrap(traced(mlp(), X))
    with pytest.raises(DeviceError) as error:
        model(torch.ones(3))
    check_presentation(error, "Incorrect tensor shape at input #0: received 3, expected 2 4.")
    with faults.inject("hbm"), pytest.raises(NrtError) as error:
        model(X)
    assert error.value.status == Status.EXEC_HW_ERR_HBM_UE


def test_an_error_on_one_of_torchscripts_threads_keeps_its_type():
    model = torch.jit.script(Forking(traced(mlp(), X)))
    with faults.inject("dma"), pytest.raises(NrtError) as error:
        model(X)
    assert error.value.status == Status.EXEC_HW_ERR_DMA_ABORT


def test_loading_and_copying_raise_the_devices_error(monkeypatch):
    model = traced(mlp(), X)
    current_simulation().cores.release()
    monkeypatch.setenv("NEURON_RT_NUM_CORES", "13")
    for load in (lambda: loaded(saved(model)), lambda: copy.deepcopy(model)):
        with pytest.raises(NrtError) as error:
            load()
        check_presentation(error, "Could not open the nd6")
        assert error.value.status == Status.FAILURE


def test_a_list_of_another_length():
    model = traced(lambda xs: xs[0] + xs[1], ([X, X],))
    with pytest.raises(DeviceError, match="it was given 3") as error:
        model([X, X, X])
    check_presentation(error, "Incorrect number of tensors in argument_1")


def test_an_xla_tensor_is_the_devices_refusal():
    model = traced(nn.Linear(4, 2), X)
    with pytest.raises(DeviceError, match=r"Pass tensor\.cpu") as error:
        model(X.to("xla"))
    check_presentation(error, "A traced model takes CPU tensors, and input #0 is on xla:0")


def test_what_is_not_built_keeps_its_type():
    model = traced(nn.Linear(4, 2, device="meta"), X)
    with pytest.raises(NotBuiltError) as error:
        model(X)
    check_presentation(error, "This model has no weights")


def test_other_script_modules_fail_as_they_did():
    with pytest.raises(RuntimeError, match=r"(?s)Traceback of TorchScript.*cannot be multiplied") as error:
        torch.jit.script(mlp())(torch.ones(1, 5))
    assert type(error.value) is RuntimeError


def test_a_warning_in_a_call_obeys_the_filters():
    example, large = torch.tensor([1]), torch.tensor([2**40])
    with pytest.warns(DeviceWarning, match="int64"):
        traced(lambda x: x + 1, example)(large)
    model = traced(lambda x: x + 2, example)
    with warnings.catch_warnings(), pytest.raises(DeviceWarning, match="int64"):
        warnings.simplefilter("error", DeviceWarning)
        model(large)
    close(model(example), example + 2)
