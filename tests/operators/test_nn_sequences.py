"""Recurrent layers, attention, bags of embeddings and losses."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import torch_neuronx
from against_eager import assert_matches_eager, randomized, relative_error, trace_silently
from localneuron.errors import DeviceWarning


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


RECURRENT = {
    "lstm": lambda: nn.LSTM(5, 6),
    "lstm, deep": lambda: nn.LSTM(5, 6, 2, bidirectional=True, batch_first=True, dropout=0.5),
    "lstm, projected": lambda: nn.LSTM(5, 6, 2, bidirectional=True, proj_size=3),
    "lstm, projected, no bias": lambda: nn.LSTM(5, 6, bias=False, proj_size=3),
    "gru": lambda: nn.GRU(5, 6, 2, bidirectional=True),
    "gru, no bias": lambda: nn.GRU(5, 6, bias=False, batch_first=True),
    "tanh": lambda: nn.RNN(5, 6, 2),
    "relu": lambda: nn.RNN(5, 6, nonlinearity="relu", bidirectional=True),
}


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer.eval(), call

    def forward(self, *inputs):
        return self.call(self.layer, *inputs)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("make", RECURRENT.values(), ids=RECURRENT)
def test_recurrent_layer(make):
    def twice_and_unbatched(layer, x):
        output, state = layer(x)
        return output, layer(x, state), layer(x[0])

    assert_matches_eager(Calling(make(), twice_and_unbatched), torch.randn(7, 3, 5))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layer_in_bf16(kind):
    assert_matches_eager(kind(5, 6, 2).bfloat16().eval(), torch.randn(7, 3, 5).bfloat16(), tolerance=2e-2)


def test_the_default_cast_reaches_the_matmul_inside_the_loop():
    layer, x = nn.RNN(8, 8, bias=False), torch.randn(3, 4, 8)

    def product(a, b):
        return a.bfloat16().float() @ b.detach().bfloat16().float().T

    hidden = torch.zeros(4, 8)
    for step in x:
        hidden = torch.tanh(product(step, layer.weight_ih_l0) + product(hidden, layer.weight_hh_l0))
    assert relative_error(trace_silently(layer, x, compiler_args=None)(x)[1][0], hidden) < 1e-5


def test_a_longer_sequence_makes_no_larger_graph(tmp_path):
    sizes = []
    for length in (4, 100):
        torch_neuronx.trace(nn.LSTM(5, 6), torch.randn(length, 1, 5), compiler_workdir=tmp_path / str(length))
        sizes.append((tmp_path / str(length) / "model" / "graph.hlo").stat().st_size)
    assert sizes[1] < 1.1 * sizes[0]


def test_a_recurrent_layer_still_has_gradients():
    layer, x = nn.LSTM(5, 6).to("xla"), torch.randn(4, 2, 5)
    assert layer(x.to("xla"))[0].grad_fn is not None


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cell(kind):
    assert_matches_eager(Calling(kind(5, 6), lambda cell, x: cell(x[1], cell(x[0]))), torch.randn(2, 3, 5))


def packed(layer, x, lengths=(3, 7, 5)):
    output, state = layer(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return rnn.pad_packed_sequence(output, batch_first=True, padding_value=-1, total_length=8), state


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_of_constant_lengths(kind):
    assert_matches_eager(Calling(kind(5, 6, 2, bidirectional=True), packed), torch.randn(3, 8, 5))


def test_packing_by_lengths_that_are_an_input_warns():
    model = Calling(nn.GRU(5, 6), lambda layer, x, lengths: packed(layer, x, lengths.cpu()))
    with pytest.warns(DeviceWarning) as caught:
        torch_neuronx.trace(model, (torch.randn(3, 8, 5), torch.tensor([3, 7, 5])))
    assert "value was read during tracing" in str(caught[0].message)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_scaled_dot_product_attention(dtype, tolerance):
    def attended(q, k, v, bias, mask):
        attend = F.scaled_dot_product_attention
        return (
            attend(q, k, v),
            attend(q, k, v, mask),
            attend(q, k, v, bias, scale=0.3),
            attend(q, k, v, is_causal=True),
            attend(q, k[:, :2], v[:, :2], enable_gqa=True),
            attend(q[0, 0], k[0, 0], v[0, 0]),
        )

    mask = torch.rand(2, 1, 5, 7) < 0.6
    mask[0, 0, 0] = False
    floats = (torch.randn(shape).to(dtype) for shape in ((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 3), (5, 7)))
    assert_matches_eager(attended, *floats, mask, tolerance=tolerance)


def padding_masks():
    """None of the example is padding, and some of the later input is."""
    return torch.zeros(2, 6, dtype=torch.bool), torch.arange(6) >= torch.tensor([[4], [6]])


@pytest.mark.parametrize("options", [{}, {"add_bias_kv": True, "add_zero_attn": True}], ids=str)
def test_multihead_attention(options):
    def attended(layer, x, padding):
        return layer(x, x, x, padding), layer(x[:, :3], x, x, padding, need_weights=False)[0]

    model = Calling(randomized(nn.MultiheadAttention(8, 2, batch_first=True, **options)), attended)
    (full, padded), x = padding_masks(), torch.randn(2, 6, 8)
    assert_matches_eager(model, x, padded, example=(torch.randn_like(x), full))


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer(norm_first):
    def translated(layer, source, target, padding):
        causal = layer.generate_square_subsequent_mask(4, target.device)
        return layer(source, target, None, causal, None, padding, None, padding)

    model = Calling(
        randomized(nn.Transformer(8, 2, 2, 2, 16, batch_first=True, norm_first=norm_first)), translated
    )
    (full, padded), source, target = padding_masks(), torch.randn(2, 6, 8), torch.randn(2, 4, 8)
    assert_matches_eager(model, source, target, padded, example=(-source, -target, full))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_follows_new_offsets(mode):
    def bags(weight, indices, offsets):
        return (
            F.embedding_bag(indices, weight, offsets, mode=mode),
            F.embedding_bag(indices, weight, offsets, mode=mode, include_last_offset=True, padding_idx=2),
            F.embedding_bag(indices.view(4, 5), weight, mode=mode),
        )

    weight, indices = torch.randn(6, 3), torch.randint(6, (20,))
    example = weight, indices.flip(0), torch.tensor([0, 5, 10, 15, 20])
    assert_matches_eager(bags, weight, indices, torch.tensor([0, 0, 1, 18, 20]), example=example)


def test_embeddings_with_a_largest_norm():
    layer, indices = nn.Embedding(6, 3, max_norm=1.5), torch.randint(6, (2, 5))
    traced = trace_silently(layer, torch.zeros_like(indices))
    torch.testing.assert_close(traced(indices), copy.deepcopy(layer)(indices))


def test_ctc_loss_follows_new_lengths():
    def losses(scores, targets, frames, lengths):
        scores = scores.log_softmax(2)
        return (
            F.ctc_loss(scores, targets, frames, lengths, reduction="none"),
            F.ctc_loss(scores, targets, frames, lengths, zero_infinity=True),
            F.ctc_loss(
                scores, targets.flatten()[:7] - 1, (9, 8, 9, 2), (2, 3, 1, 1), blank=4, reduction="sum"
            ),
        )

    scores, targets = torch.randn(9, 4, 5), torch.tensor([[1, 1, 2], [3, 4, 3], [2, 2, 2], [4, 1, 1]])
    example = scores, targets.flip(0), torch.full((4,), 9), torch.full((4,), 3)
    inputs = scores, targets, torch.tensor([9, 5, 4, 3]), torch.tensor([3, 2, 3, 0])
    assert losses(*inputs)[0][2] == math.inf
    assert_matches_eager(losses, *inputs, example=example)


def test_cross_entropy_follows_new_ignored_labels():
    def losses(scores, weight, labels):
        return F.cross_entropy(scores, labels, weight), F.cross_entropy(scores, labels, label_smoothing=0.1)

    scores, weight, labels = torch.randn(2, 5, 4), torch.rand(5), torch.randint(5, (2, 4))
    ignoring = labels.masked_fill(torch.eye(2, 4, dtype=torch.bool), -100)
    assert_matches_eager(losses, scores, weight, ignoring, example=(scores, weight, labels))
