import copy
import threading

import pytest
import torch
from torch import nn

from inference.support import Parent, accumulator, booked, close, executions, loaded, mlp, saved, traced
from localneuron.errors import NotBuiltError
from localneuron.host import xla
from localneuron.host.program import HostProgram
from localneuron.runtime import faults
from localneuron.status import NrtError
from torch_neuronx import DataParallel, dynamic_batch


def nested(x, others):
    return {"sum": x + others[0], "product": x * others[1]}, [x.sum(1)], (x > 0.5,)


def nested_inputs(size):
    return torch.rand(size, 3), [torch.rand(size, 3), torch.rand(size, 1)]


@pytest.mark.parametrize("separate", [False, True])
def test_dynamic_batching_runs_as_few_chunks_as_cover_the_batch(separate):
    model = mlp()
    trace = traced(model, torch.rand(3, 4), inline_weights_to_neff=not separate)
    assert dynamic_batch(trace) is trace
    for size, chunks in {0: 0, 1: 1, 3: 1, 4: 2, 9: 3, 11: 4}.items():
        x = torch.rand(4, size).T
        close(trace(x), model(x))
        assert sum(executions(lambda: trace(x))) == chunks  # noqa: B023


def test_dynamic_batching_of_nested_inputs_and_outputs():
    trace, inputs = dynamic_batch(traced(nested, nested_inputs(2))), nested_inputs(5)
    close(trace(*inputs), nested(*inputs))


def test_padding_is_never_out_of_range():
    table = nn.Embedding(3, 2)

    def lookup(ids):
        return table(ids - 1)

    ids = torch.tensor([1, 2, 3])
    close(dynamic_batch(traced(lookup, ids[:2]))(ids), lookup(ids))


@pytest.mark.parametrize(
    "shapes, text",
    [
        ([(2, 7, 5), (2, 3, 5)], "input #0: received 2 7 5, expected 2 3 5"),
        ([(3, 3, 5), (3, 15)], "input #1: received 3 15, expected 2 3 5"),
        ([(), (2, 3, 5)], "input #0: received , expected 2 3 5"),
        ([(2, 3, 5), (3, 3, 5)], "Inconsistent batch sizes"),
    ],
)
def test_dynamic_batching_refuses_other_differences(shapes, text):
    trace = dynamic_batch(traced(torch.add, (torch.rand(2, 3, 5), torch.rand(2, 3, 5))))
    with pytest.raises(ValueError, match=text):
        trace(*map(torch.rand, shapes))


def test_models_that_cannot_be_batched():
    with pytest.raises(ValueError, match="Inconsistent batch sizes"):
        dynamic_batch(traced(torch.add, (torch.rand(1, 2), torch.rand(3, 2))))
    with pytest.raises(ValueError, match="dimension 0 of output #0"):
        dynamic_batch(traced(torch.sum, torch.rand(2, 2)))
    model, aliases = accumulator(4)
    for enable in (dynamic_batch, DataParallel):
        with pytest.raises(NotBuiltError, match="with state"):
            enable(traced(model, torch.rand(4), input_output_aliases=aliases))


def test_data_parallel_defaults():
    model = mlp()
    parallel = DataParallel(traced(model, torch.rand(1, 4)))
    assert (parallel.device_ids, parallel.num_workers, parallel.dim) == ([0, 1, 2, 3], 8, 0)
    assert executions(lambda: parallel(torch.rand(8, 4))) == [2, 2, 2, 2]
    for size in range(7):
        x = torch.rand(size, 4)
        close(parallel(x), model(x))


@pytest.mark.parametrize("device_ids", [[3, 1], ["nc:1", "nc:3"], ("nc:3", 1)])
def test_each_replica_is_booked_on_its_core(device_ids, without_collector):
    trace = traced(mlp(), torch.rand(1, 4), inline_weights_to_neff=False)
    size = booked()[0]
    parallel = DataParallel(trace, device_ids)
    assert booked() == [0, size, 0, size]
    assert executions(lambda: parallel(torch.rand(4, 4))) == [0, 2, 0, 2]  # noqa: F821
    del parallel, trace
    assert booked() == [0, 0, 0, 0]


@pytest.mark.parametrize("device_ids", [[4], [-1], ["nc:4"], ["cuda:0"], [1.5], [], "nc:0", 1])
def test_bad_device_ids(device_ids):
    with pytest.raises(ValueError, match="Invalid device"):
        DataParallel(traced(mlp(), torch.rand(1, 4)), device_ids)


def test_data_parallel_needs_a_traced_model():
    with pytest.raises(ValueError, match="compiled for Neuron"):
        DataParallel(mlp())


def test_without_dynamic_batching_each_share_must_be_the_traced_size():
    model, x = mlp(), torch.rand(4, 4)
    trace = traced(model, x[:1])
    parallel = DataParallel(trace, [0, 1])
    parallel.disable_dynamic_batching()
    for each in (parallel, DataParallel(dynamic_batch(trace), [0, 1], set_dynamic_batching=False)):
        close(each(x[:2]), model(x[:2]))
        with pytest.raises(RuntimeError, match="received 2 4, expected 1 4") as error:
            each(x)
        assert __file__ in str(error.value)
    parallel.split_size = 1
    close(parallel(x), model(x))


def test_split_size_decides_the_chunks():
    parallel, x = DataParallel(traced(mlp(), torch.rand(4, 4)), [0, 1]), torch.rand(8, 4)
    assert sum(executions(lambda: parallel(x))) == 2
    assert sum(executions(lambda: parallel(x[:4]))) == 1
    parallel.split_size = 3
    assert sum(executions(lambda: parallel(x))) == 3
    parallel.split_size = 0
    with pytest.raises(ValueError, match="split_size"):
        parallel(x)


def test_another_dim_gives_each_core_a_slice():
    x = torch.rand(1, 2, 6)
    parallel = DataParallel(traced(lambda x: x - x.mean(2, keepdim=True), x[..., :3]), [0, 1], dim=2)
    expected = torch.cat([half - half.mean(2, keepdim=True) for half in x.chunk(2, 2)], 2)
    for each in (parallel, loaded(saved(parallel)), copy.deepcopy(parallel)):
        close(each(x), expected)
        with pytest.raises(RuntimeError, match="Incorrect tensor shape"):
            each(torch.rand(1, 2, 8))
    with pytest.raises(ValueError, match="cannot split the inputs on dim 2"):
        parallel(torch.rand(2, 6))


@pytest.mark.parametrize("dynamic, size", [(True, 7), (False, 4)])
def test_nested_values_are_split_and_joined(dynamic, size):
    parallel, inputs = DataParallel(traced(nested, nested_inputs(2)), [0, 1], 0, dynamic), nested_inputs(size)
    for each in (parallel, loaded(saved(parallel))):
        close(each(*inputs), nested(*inputs))
        with pytest.raises(RuntimeError, match="Inconsistent batch sizes"):
            each(inputs[0][:2], inputs[1])


def test_scalars_go_to_every_core_and_come_back_from_each():
    x, scale = torch.rand(4, 3), torch.tensor(3.0)
    parallel = DataParallel(traced(lambda x, scale: (x * scale).sum(), (x[:2], scale)), [0, 1])
    for each in (parallel, torch.jit.script(parallel)):
        close(each(x, scale), (x * scale).view(2, -1).sum(1))


def test_a_module_that_holds_a_traced_model():
    model, x = mlp(), torch.rand(5, 4)
    close(DataParallel(Parent(traced(model, x[:2])))(x=x), model(x) + 1)


@pytest.mark.parametrize("execution", [1, 2, 4])
def test_a_failed_chunk_fails_the_call_and_not_the_next(execution, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_THREADS", "2")
    model, x = mlp(), torch.rand(4, 4)
    parallel = DataParallel(traced(model, x[:1]))
    with faults.inject("sram", execution=execution), pytest.raises(NrtError, match="Uncorrectable"):
        parallel(x)
    close(parallel(x), model(x))


def test_32_replicas_share_one_executable_and_few_threads(monkeypatch):
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "trn1.32xlarge")
    monkeypatch.setenv("LOCALNEURON_THREADS", "2")
    monkeypatch.delenv("NEURON_RT_NUM_CORES")
    model, x = mlp(), torch.rand(64, 4)
    trace, threads = traced(model, x[:1]), threading.active_count()
    monkeypatch.setattr(xla, "Executable", None)
    monkeypatch.setattr(HostProgram, "prepare", None)
    parallel = DataParallel(trace)
    close(parallel(x), model(x))
    assert executions(lambda: parallel(x)) == [2] * 32
    assert threading.active_count() <= threads + 1
