"""Where the device silently does something else than the CPU, a warning says so."""

import threading
import warnings

import pytest
import torch
from torch import nn

import torch_neuronx
import torch_xla.core.xla_model as xm
from localneuron.errors import DeviceWarning

pytestmark = pytest.mark.filterwarnings("error::localneuron.errors.DeviceWarning")


def step(model, optimizer):
    model(torch.tensor([1]).to("xla")).sum().backward()
    optimizer.step()
    xm.mark_step()


def tied():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    return model


def test_an_optimizer_that_was_made_before_the_move_is_reported():
    model = nn.Embedding(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.warns(DeviceWarning, match="parameters that the model no longer has"):
        step(model.to("xla"), optimizer)


def test_a_gradient_from_before_the_move_does_not_hide_that():
    model = nn.Embedding(3, 2)
    model(torch.tensor([1])).sum().backward()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.warns(DeviceWarning, match="parameters that the model no longer has"):
        step(model.to("xla"), optimizer)


def test_parted_weights_are_reported_without_an_optimizer():
    model = tied().to("xla")
    with pytest.warns(DeviceWarning, match="tied are trained apart"):
        for _ in range(3):
            model(torch.tensor([1]).to("xla")).sum().backward()
            for parameter in model.parameters():
                parameter.data -= parameter.grad
            xm.mark_step()


def test_parted_weights_that_only_load_checkpoints_are_not():
    model, checkpoint = tied().to("xla"), tied().state_dict()
    for _ in range(4):
        model.load_state_dict(checkpoint)
        output = model(torch.tensor([1]).to("xla"))
        xm.mark_step()
    assert output.shape == (1, 3)


def test_a_cpu_tensor_in_the_programs_own_backward_code_is_refused():
    x = torch.ones(2, 4).to("xla").requires_grad_()
    x.register_hook(lambda gradient: gradient @ torch.eye(4))
    with pytest.raises(RuntimeError, match="Input tensor is not an XLA tensor"):
        x.sum().backward()


def test_a_device_tensor_has_no_address():
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.ones(2).to("xla").data_ptr()


def test_master_weights_may_stay_on_the_cpu():
    model = nn.Embedding(3, 2)
    master = model.weight
    model.to("xla")(torch.tensor([1]).to("xla")).sum().backward()
    master.grad, before = model.weight.grad.cpu(), master.detach().clone()
    torch.optim.SGD([master], 0.5).step()
    assert torch.equal(master[1], before[1] - 0.5)


def test_parted_weights_are_reported_when_they_train_apart():
    model = tied().to("xla").bfloat16()
    with pytest.warns(DeviceWarning, match="tied are trained apart") as caught:
        step(model, torch.optim.SGD(model.parameters(), 0.1))
    assert 'tied().to("xla")' in str(caught[0].message)


def test_weights_that_are_tied_again_are_not():
    model = tied().to("xla")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model[1].weight = model[0].weight
    before = model[0].weight.detach().cpu()
    step(model, optimizer)
    assert not torch.equal(model[1].weight.cpu(), before)


@pytest.mark.parametrize("copy", [lambda x: x.t().contiguous(), lambda x: x[:, 1:].reshape(-1)])
def test_a_write_that_only_the_cpu_keeps_apart_is_reported_when_it_is_read(copy):
    x = torch.zeros(2, 3).to("xla")
    copy(x).add_(1)
    with pytest.warns(DeviceWarning, match="other values on the device"):
        assert x.tolist()[0][2] == 1
    kept = copy(x)
    x.add_(1)
    with pytest.warns(DeviceWarning, match="other values on the device"):
        assert kept.max().item() == 2


def test_writes_to_separate_parts_are_not():
    x = torch.ones(2, 4).to("xla")
    query, key = x[:, :2].contiguous(), x[:, 2:].contiguous()
    query *= 3
    assert (query.t().contiguous() + key.t()).tolist() == [[4, 4], [4, 4]]


def test_a_split_that_the_device_garbles_is_right_and_reported(monkeypatch):
    x = torch.arange(6).view(2, 3).to("xla")
    with pytest.warns(DeviceWarning, match="wrong elements"):
        assert x.split([1, 2], 1)[0].tolist() == [[0], [3]]
    x.split([1, 1])
    monkeypatch.setenv("XLA_DISABLE_FUNCTIONALIZATION", "0")
    x.split([1, 2], 1)


def test_the_gradient_of_elu_is_right_and_reported():
    x = torch.tensor([-1.0]).to("xla").requires_grad_()
    with pytest.warns(DeviceWarning, match="gradient of this activation"):
        nn.functional.elu(x).backward()
    nn.functional.elu(x * 1, inplace=True).backward()
    assert x.grad.item() == pytest.approx(2 / torch.e)


def test_a_trace_refuses_a_tensor_that_the_model_makes_on_the_cpu():
    table = nn.Embedding(3, 2)
    with pytest.raises(RuntimeError, match=r"not an XLA tensor: torch\.LongTensor"):
        torch_neuronx.trace(lambda x: table(torch.arange(3)) + x, torch.ones(2))
    positions = torch.arange(3)
    traced = torch_neuronx.trace(lambda x: table(positions[:2]) + x, torch.ones(2))
    assert torch.equal(traced(torch.zeros(2)), table.weight[:2])


def test_a_trace_warns_of_an_operator_that_torch_xla_leaves_to_the_cpu():
    with pytest.warns(DeviceWarning, match="aten::logaddexp may not be traced"):
        torch_neuronx.trace(lambda x: x.logaddexp(x), torch.ones(2))


def test_threads_can_read_and_train_while_a_step_donates_buffers():
    weights, parities = [torch.zeros(4, 5).to("xla") for _ in range(2)], []

    def train(weight):
        for _ in range(40):
            weight += 2
            xm.mark_step()
            parities.append((weights[0].max() - weights[0].min()).item() % 2)

    threads = [threading.Thread(target=train, args=[weight]) for weight in weights]
    with warnings.catch_warnings(action="ignore"):  # The threads' graphs mix, as on the device.
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert parities == [0] * 80 and [weight.mean().item() for weight in weights] == [80, 80]


def test_an_output_may_be_on_the_cpu_but_not_alone_on_the_device():
    """As torch-xla 2.7 does it."""
    on_cpu, on_device = torch.ones(2), torch.ones(2, device="xla")
    torch.testing.assert_close(torch.exp(on_device, out=torch.empty(2)), on_cpu.exp())
    assert torch.add(on_cpu, on_device, out=torch.empty(2, device="xla")).tolist() == [2, 2]
    for operator in (torch.add, torch.mul):
        with pytest.raises(RuntimeError, match="not an XLA tensor"):
            operator(on_cpu, 2, out=on_device)


def test_a_packed_sequences_lengths_may_be_on_the_device():
    x, lengths = torch.arange(6.0).view(3, 2, 1).requires_grad_(), torch.tensor([3, 2])
    moved = x.detach().to("xla").requires_grad_()
    ours, theirs = (
        nn.utils.rnn.pack_padded_sequence(*pair) for pair in ((moved, lengths.to("xla")), (x, lengths))
    )
    for packed in (ours, theirs):
        packed.data.square().sum().backward()
    assert ours.data.tolist() == theirs.data.tolist() and moved.grad.tolist() == x.grad.tolist()
    assert ours.batch_sizes.is_cpu and ours.batch_sizes.tolist() == [2, 2, 1]


def test_another_device_index_is_refused_in_a_worker(monkeypatch):
    with pytest.warns(DeviceWarning, match="xla:1 may not exist"):
        torch.ones(2, device="xla:1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="_M_range_check"):
        torch.ones(2).to("xla:1")


def test_the_input_of_a_frozen_input_weight_may_be_overwritten():
    def gradient(device):
        torch.manual_seed(0)
        layer = nn.GRU(3, 4, 2, bidirectional=True).to(device)
        layer.weight_ih_l0.requires_grad_(False), layer.weight_ih_l0_reverse.requires_grad_(False)
        x = torch.randn(2, 2, 3).to(device).requires_grad_() * 1
        y = layer(x)[0]
        x.mul_(2)
        y.sum().backward()
        return layer.weight_hh_l0.grad.cpu()

    torch.testing.assert_close(gradient("xla"), gradient("cpu"), atol=0.03, rtol=0.03)
