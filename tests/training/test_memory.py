"""Device tensors and loaded graphs take room in the core's memory."""

import pytest
import torch

import torch_xla.core.xla_model as xm
from localneuron.errors import DeviceWarning
from support import counted, python

MIB = 2**20


def used():
    return xm.get_memory_info(xm.xla_device())["bytes_used"]


def test_a_tensor_is_booked_while_it_lives():
    before = used()
    x = torch.zeros(MIB).to("xla")
    assert used() == before + 4 * MIB
    del x
    assert used() == before


@pytest.mark.parametrize(("aliasing", "copies"), [("1", 1), ("0", 2)])
def test_a_step_needs_room_for_the_old_values_only_without_aliasing(aliasing, copies):
    code = """
        import torch, torch_xla.core.xla_model as xm
        before = xm.get_memory_info()["bytes_used"]
        x = torch.zeros(2**24).to("xla")
        x += 3
        xm.mark_step()
        print((xm.get_memory_info()["peak_bytes_used"] - before) // 2**26)
    """
    assert python(code, XLA_ENABLE_PARAM_ALIASING=aliasing).split()[-1] == str(copies)


def test_a_graph_that_needs_too_much_fails_to_compile_and_names_its_largest_tensors():
    x = torch.ones(40_000, 8).to("xla").requires_grad_()
    scores = (x @ x.T).softmax(1)
    ((scores @ scores).tanh() @ scores).sum().backward()
    del scores
    with pytest.raises(
        RuntimeError, match=r"\[XCG815\]  Estimated peak HBM usage \(\d\d\.\d+\) exceeds 16GB"
    ) as caught:
        xm.mark_step()
    assert "40000x40000" in str(caught.value)
    assert __file__ in str(caught.value)


def test_results_that_do_not_fit_fail_without_taking_the_hosts_memory():
    before = used()
    tensors = [torch.full((2**30,), 2.0 + i, device="xla") for i in range(5)]
    with pytest.raises(RuntimeError, match=r"Failed to alloc DEVICE memory|XCG815"):
        xm.mark_step()
    del tensors
    assert used() < before + 64 * MIB


def test_only_the_most_recent_graphs_stay_loaded(monkeypatch):
    def run(sizes):
        for size in sizes:
            assert (torch.ones(size).to("xla") * 3).tolist() == [3] * size
        return used()

    monkeypatch.setenv("NEURON_NUM_RECENT_MODELS_TO_KEEP", "2")
    with pytest.warns(DeviceWarning, match="keep being compiled"):
        two = run([21, 22, 23, 24, 21, 22])
    monkeypatch.delenv("NEURON_NUM_RECENT_MODELS_TO_KEEP")
    assert run([23, 24]) > two
    assert counted("CompileTime") == 4
