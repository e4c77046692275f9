"""A frozen module is still a traced model, with all of its settings."""

import copy
import io

import pytest
import torch
from torch import nn

import torch_neuronx
from localneuron.frontends.torch.tracing.operators import bindings_in
from support import EXACT
from torch_neuronx import experimental

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")
X, BATCH = torch.ones(2, 4), torch.rand(5, 4)
FREEZERS = [
    torch.jit.freeze,
    torch.jit.optimize_for_inference,
    lambda x: torch.jit.freeze(torch.jit.script(nn.Sequential(nn.Identity(), x).eval())),
    lambda x: torch.jit.optimize_for_inference(torch.jit.trace(nn.Sequential(x).eval(), X)),
]


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("freeze", FREEZERS)
def test_settings_survive(freeze):
    model = nn.Linear(4, 3)
    traced = torch_neuronx.dynamic_batch(torch_neuronx.trace(model, X, compiler_args=EXACT))
    frozen = freeze(traced)
    with experimental.neuron_cores_context(2, 1):
        loaded = reloaded(frozen)
    assert [core.index for core in bindings_in(loaded)[0].model.cores] == [2]
    for each in (frozen, loaded, copy.deepcopy(frozen), reloaded(loaded)):
        torch.testing.assert_close(each(BATCH), model(BATCH))
    torch_neuronx.lazy_load(frozen)
    assert not bindings_in(reloaded(frozen))[0].model.cores


@pytest.mark.parametrize("freeze", FREEZERS[:2])
def test_a_frozen_module_can_still_be_configured(freeze):
    old, new = nn.Linear(4, 3), nn.Linear(4, 3)
    frozen = freeze(torch_neuronx.trace(old, X, compiler_args=EXACT, inline_weights_to_neff=False))
    for each in (reloaded(frozen), frozen):
        torch_neuronx.replace_weights(each, new)
        torch.testing.assert_close(torch_neuronx.DataParallel(each)(BATCH), new(BATCH))


def test_buckets_keep_their_shared_state():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Parameter(torch.zeros(1), requires_grad=False)

        def forward(self, x):
            return self.total + x.sum()

    def choose(tensors: list[torch.Tensor]):
        return tensors, torch.tensor([tensors[0].size(0) - 1])

    config = torch_neuronx.BucketModelConfig(lambda: choose, shared_state_buffer=[torch.zeros(1)])
    made = torch_neuronx.bucket_model_trace(
        lambda: (model := Total(), {model.total: 0}), [torch.ones(1), torch.ones(2)], config
    )
    loaded = reloaded(torch.jit.freeze(made))
    assert [loaded(torch.ones(size)).item() for size in (1, 2, 1)] == [1, 3, 4]
    assert len({binding.loader for binding in bindings_in(loaded)}) == 1
