"""Where graphs are cut, when they are compiled again, and what becomes of the tensors in them."""

import pytest
import torch

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from localneuron.errors import DeviceWarning
from support import counted


def test_numbers_and_seeds_need_no_new_graph():
    x, results = torch.arange(7.0).to("xla"), []
    for step in range(2, 6):
        y = torch.nn.functional.dropout(torch.ones(500, device="xla"), 0.13)
        z = (x * (0.1 * step) + step).clamp(max=step + 1.5)
        xm.mark_step()
        torch.testing.assert_close(z.cpu(), (torch.arange(7.0) * (0.1 * step) + step).clamp(max=step + 1.5))
        results.append(tuple(y.tolist()))
    assert counted("CompileTime") == 1
    assert len(set(results)) == 4


def test_each_sequence_length_compiles_and_padding_ends_that():
    layer = torch.nn.Linear(9, 3).to("xla")

    def steps(lengths):
        met.clear_all()
        for length in lengths:
            layer(torch.ones(2, length, 9).to("xla")).sum().item()
        return counted("CompileTime")

    with pytest.warns(DeviceWarning, match=r"dimension 1 of an input changed from 4 to 5") as caught:
        assert steps([3, 4, 5, 6, 4]) == 4
    assert [warning.filename for warning in caught] == [__file__]
    assert steps([8] * 5) == 1


def test_a_graph_that_grows_for_want_of_a_step_warns_once():
    x = torch.ones(11).to("xla")
    with pytest.warns(DeviceWarning, match=r"xm\.mark_step\(\)") as caught:
        for _ in range(8):
            x = x.tanh()
            x.sum().item()
    assert len(caught) == 1


def test_updating_in_place_spares_every_earlier_copy():
    weight = torch.zeros(100).to("xla")
    row, copies, on_cpu = weight[10:20], [], []
    for _ in range(4):
        copies.append(weight.clone())
        on_cpu.append(weight.cpu())
        weight += 2
        xm.mark_step()
    assert [x.unique().item() for x in on_cpu] == [x.cpu().unique().item() for x in copies] == [0, 2, 4, 6]
    assert row.tolist() == [8] * 10


def test_an_upload_is_a_copy():
    source = torch.zeros(256)
    uploaded = source.to("xla")
    source += 1
    uploaded += 5
    xm.mark_step()
    assert (source.unique().item(), uploaded.cpu().unique().item()) == (1, 5)


def test_an_operator_that_runs_on_the_cpu_cuts_the_graph_and_is_counted():
    values = torch.tensor([0.0, 3.0, 0.0, -2.0, 5.0])
    found = torch.nonzero(values.to("xla").relu()) * 7
    assert found.device.type == "xla"
    assert found.tolist() == [[7], [28]]
    assert met.counter_value("aten::nonzero") == 1
    assert counted("ExecuteTime") == 2


def test_a_refused_graph_leaves_other_tensors_usable():
    kept = torch.tensor([3.0, 1.0, 2.0]).to("xla")
    ordered = kept.sort().values
    with pytest.raises(RuntimeError, match="sort") as caught:
        xm.mark_step()
    assert __file__ in str(caught.value)
    kept += 1
    xm.mark_step()
    assert kept.tolist() == [4, 2, 3]
    with pytest.raises(RuntimeError, match="sort"):
        ordered.cpu()


def test_an_index_out_of_range_names_the_present_line():
    table = torch.ones(4, 3).to("xla")
    torch.embedding(table, torch.tensor([1, 2]).to("xla")).cpu()
    with pytest.raises(RuntimeError, match="out-of-bound access") as caught:
        torch.embedding(table, torch.tensor([1, 9]).to("xla")).cpu()
    assert f"{__file__}:{caught.tb.tb_lineno}" in str(caught.value)
    assert counted("CompileTime") == 1


def test_a_model_that_was_left_on_the_cpu_is_refused():
    with pytest.raises(RuntimeError, match="Input tensor is not an XLA tensor"):
        torch.nn.Linear(3, 3)(torch.ones(2, 3).to("xla"))


@pytest.mark.exhaustive
def test_a_hundred_thousand_operators_without_a_step_warn_once(scale):
    x = torch.zeros(3).to("xla")
    with pytest.warns(DeviceWarning, match=r"xm\.mark_step\(\)") as caught:
        for _ in range(100_000 * scale):
            x = x + 2
    assert [warning.filename for warning in caught] == [__file__]


def test_a_chain_deeper_than_pythons_stack():
    x, total = torch.zeros(3, dtype=torch.int32).to("xla"), torch.zeros(()).to("xla")
    for _ in range(1500):
        x, total = x + 1, total - 1
    xm.mark_step()
    assert (x.tolist(), total.item()) == ([1500] * 3, -1500)
