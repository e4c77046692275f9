"""On Inf1, dynamic batching cuts each sub-graph's own inputs, among them what the CPU has computed."""

import io

import pytest
import torch
from torch import nn

import torch_neuron
from localneuron.errors import DeviceWarning


class Encoder(nn.Module):
    def __init__(self, expands):
        super().__init__()
        self.words, self.places, self.out = nn.Embedding(9, 4), nn.Embedding(3, 4), nn.Linear(4, 2)
        self.expands = expands

    def forward(self, ids):
        positions = torch.arange(ids.size(1))[None]
        places = self.places(positions.expand_as(ids) if self.expands else positions)
        return self.out(self.words(ids) + 2 * places).relu()


def assert_right(traced, model, rows):
    ids = torch.randint(9, (rows, 3))
    torch.testing.assert_close(traced(ids), model(ids), atol=0.15, rtol=0.05)


@pytest.mark.filterwarnings("ignore::localneuron.errors.DeviceWarning")
@pytest.mark.parametrize("rows", [1, 2])
def test_position_embeddings_allow_only_the_traced_batch(rows):
    model = Encoder(expands=False).eval()
    traced = torch_neuron.trace(model, torch.randint(9, (rows, 3)), dynamic_batch_size=True)
    torch.jit.save(traced, file := io.BytesIO())
    for each in (traced, torch.jit.load(io.BytesIO(file.getvalue()))):
        assert_right(each, model, rows)
        with pytest.raises(RuntimeError, match="Inconsistent batch sizes found on inputs"):
            each(torch.randint(9, (4, 3)))
    assert_right(torch_neuron.DataParallel(traced, [0, 1]), model, 2 * rows)


@pytest.mark.filterwarnings("error::localneuron.errors.DeviceWarning")
@pytest.mark.parametrize("rows", [1, 2])
def test_positions_with_a_row_for_each_sample_allow_any_batch(rows):
    model = Encoder(expands=True).eval()
    assert_right(torch_neuron.trace(model, torch.randint(9, (rows, 3)), dynamic_batch_size=True), model, 5)


def test_a_sum_over_the_batch_warns_and_fails_only_at_another_size():
    with pytest.warns(DeviceWarning, match="takes no other batch size"):
        traced = torch_neuron.trace(lambda x: x.relu().sum(0), torch.ones(2, 3), dynamic_batch_size=True)
    assert traced(torch.ones(2, 3)).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="batch in dimension 0 of output #0"):
        traced(torch.ones(4, 3))


def test_the_flag_that_saturates_infinities_is_built():
    def product(x):
        return (x @ torch.zeros(2, 2)) + 1

    x = torch.tensor([[torch.inf, 1]])
    traced = torch_neuron.trace(product, x, compiler_args=["--enable-saturate-infinity"])
    assert product(x).isnan().all() and traced(x).tolist() == [[1, 1]]
