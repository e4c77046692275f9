"""After a CPU fallback the device repeats what led up to it, and the host must get the same values sooner."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_xla
import torch_xla.debug.metrics as met
from localneuron.errors import DeviceError
from localneuron.frontends import products
from localneuron.graph import ops
from support import EXACT

pytestmark = pytest.mark.filterwarnings("ignore::localneuron.errors.DeviceWarning")


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)
    torch.manual_seed(0)
    torch_xla.sync()


class Pyramid(nn.Module):
    """Bicubic resizing falls back in both passes, and bilinear resizing in the backward one."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, 2), nn.Linear(10, 4)

    def forward(self, x):
        fine = self.first(x).relu()
        coarse = self.second(fine)
        resized = (functional.interpolate(coarse, 10, mode=mode) for mode in ("bicubic", "bilinear"))
        return self.last(sum(resized) + fine).square().mean()


@pytest.mark.parametrize("interpreted", ["0", "5"])
def test_training_through_fallbacks_matches_eager_and_computes_each_product_once(interpreted, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_INTERPRETED_STEPS", interpreted)
    built, build = [], products.HostProgram
    monkeypatch.setattr(
        products, "HostProgram", lambda x, *a, **k: built.append(x.graph) or build(x, *a, **k)
    )
    eager = Pyramid()
    moved = copy.deepcopy(eager).to("xla")
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (eager, moved)]
    for _ in range(3):
        met.clear_all()
        # Two passes a step, whose products must not be mixed up. Each case has graphs of its own.
        batches = torch.randn(2, 2 + int(interpreted), 3, 12, 12)
        for model, optimizer, device in zip((eager, moved), optimizers, ("cpu", "xla"), strict=True):
            optimizer.zero_grad()
            for batch in batches:
                model(batch.to(device)).backward()
            optimizer.step()
        torch_xla.sync()
        assert met.metric_data("ExecuteTime")[0] >= 5
        torch.testing.assert_close(moved.state_dict(), eager.state_dict(), check_device=False)
    # Each layer has a product and two gradients, but for the first, whose input needs none.
    assert sum(node.op in ops.MATRIX for graph in built for node in graph.nodes) == 2 * (3 * 3 - 1)


def test_a_product_of_a_weight_that_changed_within_the_step_is_computed_anew():
    def run(device):
        weight = torch.arange(9.0).view(3, 3).to(device).requires_grad_()
        before = torch.exp2(weight @ weight / 50)
        with torch.no_grad():
            weight.mul_(-2)
        return before, torch.exp2(weight @ weight / 50), weight @ weight

    actual = run("xla")
    torch_xla.sync()
    torch.testing.assert_close(actual, run("cpu"), check_device=False)


def test_an_index_out_of_range_still_fails_the_graph_of_a_fallback():
    table = torch.ones(4, 3).to("xla").requires_grad_()
    with pytest.raises(DeviceError, match="out-of-bound"):
        torch.exp2(functional.embedding(torch.tensor([1, 9]).to("xla"), table) @ table.T)


def test_a_cycle_that_holds_a_device_tensor_is_collected_between_steps():
    class Holder:
        pass

    usual, x = gc.get_threshold()[0], torch.ones(4).to("xla")
    met.clear_all()
    for _ in range(steps := 30):
        for _ in range(100):
            holder = Holder()
            holder.itself, holder.tensor = holder, x.clone()
        x += 1
        torch_xla.sync()
        assert gc.get_threshold()[0] == usual
    assert met.counter_value("DestroyXlaTensor") > 50 * steps
