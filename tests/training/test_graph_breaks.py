"""After a CPU fallback the device repeats what led up to it, and the host must get the same values sooner."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_xla
import torch_xla.debug.metrics as met
from localneuron.errors import DeviceError
from localneuron.frontends import products
from localneuron.graph import ops
from localneuron.simulations import current_simulation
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
    computed = []

    class Counting(products.HostProgram):
        def __init__(self, checked, *args, **kwargs):
            super().__init__(checked, *args, **kwargs)
            self.products = [node for node in checked.graph.nodes if node.op in ops.MATRIX]

        def run(self, *args):
            computed.extend(self.products)
            return super().run(*args)

    monkeypatch.setattr(products, "HostProgram", Counting)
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
    assert len(computed) == 3 * 2 * (3 * 3 - 1)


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


def test_a_loop_that_marks_no_step_holds_and_builds_no_more_with_each_pass(monkeypatch):
    built, build = [], products.HostProgram
    monkeypatch.setattr(products, "HostProgram", lambda *a, **k: built.append(1) or build(*a, **k))
    weight, arrays = torch.randn(5, 5), []
    moved = weight.to("xla").requires_grad_()
    for x in torch.randn(12, 7, 5):
        hidden, expected = (x.to("xla") @ moved).tanh(), (x @ weight).tanh()
        torch.testing.assert_close((torch.exp2(hidden * 2) + hidden).cpu(), 4**expected + expected)
        arrays += map(weakref.ref, current_simulation().cache(products.Products)._kept.values())
    assert len(built) == 2 and len(arrays) >= 12
    assert len({id(x()) for x in arrays if x() is not None}) <= 2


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
