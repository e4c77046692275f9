import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_neuronx
from inference.support import (
    EXACT,
    accumulating_buckets,
    accumulator,
    booked,
    close,
    cores_of_calls,
    loaded,
    pad_to_bucket,
    saved,
    traced,
)
from localneuron.device.ledger import Category
from localneuron.errors import DeviceError, DeviceWarning
from torch_neuronx import BucketModelConfig, bucket_model_trace

ONES = torch.ones(4)


def stateful():
    model, aliases = accumulator(4)
    return model, traced(model, ONES, input_output_aliases=aliases)


def test_state_persists_and_each_copy_has_its_own():
    model, trace = stateful()
    trace(ONES)
    copies = [copy.deepcopy(trace), loaded(saved(trace)), trace]
    torch_neuronx.move_trace_to_device(trace, 3)
    for each in copies:
        close(each(ONES)[1], ONES * 2)
    assert not model.total.any()


def test_state_can_be_set_through_parameters():
    _, trace = stateful()
    [state] = trace.parameters()
    state.copy_(ONES * 7)
    close(trace(ONES)[1], ONES * 8)
    close(state, ONES * 8)


def test_state_that_was_loaded_in_inference_mode():
    with torch.inference_mode():
        trace = loaded(saved(stateful()[1]))
        trace(ONES)
    close(trace(ONES)[1], ONES * 2)


def test_threads_lose_no_update():
    _, trace = stateful()
    with ThreadPoolExecutor(8) as pool:
        totals = pool.map(lambda _: int(trace(ONES)[1][0]), range(200))
        assert sorted(totals) == list(range(1, 201))


def test_a_refused_call_leaves_the_state():
    _, trace = stateful()
    with pytest.raises(DeviceError):
        trace(torch.ones(5))
    close(trace(ONES)[1], ONES)


def kernel():
    return torch.jit.script(pad_to_bucket)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 3)

    def forward(self, ids, mask):
        return {"sum": (self.table(ids) * mask[..., None]).sum(1)}


def masked_inputs(length, batch=1):
    return torch.randint(10, (batch, length)), torch.ones(batch, length)


def test_buckets_take_every_length_up_to_the_largest(tmp_path):
    model, examples = Masked(), [masked_inputs(4), masked_inputs(8)]
    trace = bucket_model_trace(lambda: (model, {}), examples, BucketModelConfig(kernel), tmp_path, EXACT)
    for length in range(1, 9):
        inputs = masked_inputs(length)
        close(trace(*inputs), model(*inputs))
    with pytest.raises(DeviceError, match="chose bucket 2, and there are 2"):
        trace(*masked_inputs(9))
    assert sorted(path.parent.name for path in tmp_path.glob("*/graph.neff")) == ["bucket_0", "bucket_1"]
    inputs = masked_inputs(6, batch=5)
    close(torch_neuronx.DataParallel(trace)(*inputs), model(*inputs))


def test_buckets_write_to_one_state():
    trace, total = accumulating_buckets(), torch.ones(8)
    for length, bucket in ((3, 4), (7, 8), (4, 4), (8, 8)):
        x = torch.rand(length)
        total[:length] += x
        close(trace(x)[0], total[:bucket] * 2)


def test_buckets_stay_on_one_core_and_book_their_state_once(without_collector):
    data = saved(accumulating_buckets())
    first, second = loaded(data), loaded(data)
    assert cores_of_calls(second, ONES) == cores_of_calls(second, torch.ones(8)) == [1]
    # The state, then an input and an output for each bucket, all of four-byte elements.
    size = 4 * (8 + 2 * 4 + 2 * 8)
    assert booked(Category.TENSORS) == [size, size, 0, 0]
    torch_neuronx.experimental.set_neuron_cores(second, 2, 2)
    del first
    assert booked(Category.TENSORS) == [0, 0, size, size]
    assert booked()[:2] == [0, 0]


def test_without_a_shared_buffer_each_bucket_has_its_own_state():
    trace = accumulating_buckets(shared_state_buffer=None)
    trace(ONES)
    close(trace(torch.ones(8))[1], torch.ones(8))
    close(trace(ONES)[1], ONES * 2)


def test_without_a_preprocessor_each_bucket_gets_the_whole_state():
    def make(size):
        model, aliases = accumulator(size)
        return lambda x: model(x.sum()), aliases

    config = BucketModelConfig(kernel, shared_state_buffer=[torch.zeros(2)], func_kwargs={"size": 2})
    trace = bucket_model_trace(make, [ONES, torch.ones(8)], config)
    trace(torch.ones(3))
    close(trace(torch.ones(7))[1], torch.full((2,), 10.0))


def copies_of_state(shapes: list[list[list[int]]], states: list[torch.Tensor], index: torch.Tensor):
    return [states[0][: shapes[int(index)][0][0]].clone()]


def test_a_preprocessor_that_copies_is_warned_of():
    with pytest.warns(DeviceWarning, match="will be lost"):
        accumulating_buckets(shared_state_buffer_preprocessor=lambda: torch.jit.script(copies_of_state))


@pytest.mark.parametrize(
    "changes, text",
    [
        ({"func_kwargs": [{"size": 4}]}, "1 entries for 2 buckets"),
        ({"shared_state_buffer_preprocessor": None}, "bucket 0 has the state"),
        ({"shared_state_buffer": [torch.ones(8).half()]}, "torch.float16"),
    ],
)
def test_bad_configurations(changes, text):
    with pytest.raises(ValueError, match=text):
        accumulating_buckets(**changes)


@pytest.mark.parametrize(
    "func, examples, text",
    [
        (nn.ReLU(), [ONES], "returns a model and its input_output_aliases"),
        (nn.ReLU, [ONES], "returns a model and its input_output_aliases"),
        (lambda: (nn.ReLU(), {}), ONES, "must be a list"),
        (lambda: (lambda x: x.split(4), {}), [ONES, torch.ones(8)], "buckets 0 and 1 differ"),
    ],
)
def test_bad_models(func, examples, text):
    with pytest.raises(ValueError, match=text):
        bucket_model_trace(func, examples, BucketModelConfig(kernel))


class Beams(nn.Module):
    """Reorders its cache by assigning to the list that holds it, as beam search is often written."""

    def __init__(self, count):
        super().__init__()
        self.cache = nn.ParameterList(nn.Parameter(torch.zeros(3, 2), False) for _ in range(count))

    def forward(self, order):
        for index in range(len(self.cache)):
            self.cache[index] = self.cache[index].gather(0, order[:, None].expand(3, 2))
        return [order + 1] + [state + torch.ones(2, device="xla") for state in self.cache]


def test_a_cache_of_many_tensors_is_filled_in_order_and_reordered():
    model, order = Beams(12), torch.tensor([2, 0, 0])
    aliases = {state: index for index, state in enumerate(model.cache, 1)}
    step = loaded(saved(traced(model, order, input_output_aliases=aliases)))
    start = torch.rand(12, 3, 2)
    for state, value in zip(step.parameters(), start, strict=True):
        state.copy_(value)
    step(order)
    close(torch.stack(step(order)[1:]), start[:, order][:, order] + 2)
    assert all(state is original for state, original in zip(model.cache, aliases, strict=True))
