import copy
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from torch import nn

import torch_neuronx
from inference.support import WAIT_SECONDS, Parent, booked, close, cores_of_calls, loaded, mlp, saved, traced
from localneuron.simulations import current_simulation
from localneuron.status import NrtError, Status
from torch_neuronx import experimental

X = torch.linspace(-1, 1, 8).view(2, 4)


@pytest.fixture
def data():
    return saved(traced(mlp(), X))


def test_loads_go_round_robin_and_refill_a_freed_core(data):
    models = [loaded(data) for _ in range(6)]
    assert [cores_of_calls(model, X)[0] for model in models] == [0, 1, 2, 3, 0, 1]
    del models[3]
    assert cores_of_calls(loaded(data), X) == [3]


def test_dropping_a_module_frees_its_memory(data, without_collector):
    model = loaded(data)
    twin = copy.deepcopy(model)
    size = booked()[0]
    assert size > 0 and booked() == [size, size, 0, 0]
    with pytest.raises(RuntimeError, match="Incorrect tensor shape"):
        model(X[:1])
    del model
    assert booked() == [0, size, 0, 0]
    del twin
    assert booked() == [0, 0, 0, 0]


def test_set_neuron_cores_moves_and_replicates(data):
    model = loaded(data)
    size = booked()[0]
    experimental.set_neuron_cores(model, start_nc=2, nc_count=2)
    assert cores_of_calls(model, X, calls=3) == [2, 3, 2]
    assert booked() == [0, 0, size, size]
    experimental.set_multicore(model)
    assert cores_of_calls(model, X, calls=5) == [0, 1, 2, 3, 0]
    assert torch_neuronx.move_trace_to_device(model, 1) is None
    assert booked() == [0, size, 0, 0]


def test_indices_count_from_the_first_visible_core(data, monkeypatch):
    current_simulation().cores.release()
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "4-5")
    model = loaded(data)
    torch_neuronx.move_trace_to_device(model, 1)
    assert [core.id for core in current_simulation().cores.held if core.models] == [5]


@pytest.mark.parametrize("wrap", [lambda m: m, torch.jit.script, lambda m: torch.jit.trace(m, X)])
def test_placement_reaches_nested_models(data, wrap):
    parent = wrap(Parent(loaded(data)))
    experimental.set_neuron_cores(parent, 3)
    assert cores_of_calls(parent, X) == [3]


def test_placing_a_plain_module_takes_no_core():
    experimental.set_multicore(mlp())
    assert not current_simulation().cores.held


def test_contexts_place_only_what_is_loaded_within_them(data):
    before = loaded(data)
    with experimental.neuron_cores_context(start_nc=2, nc_count=2):
        with experimental.multicore_context():
            everywhere = loaded(data)
        pair = loaded(data)
        assert cores_of_calls(before, X, calls=2) == [0, 0]
    assert cores_of_calls(pair, X, calls=3) == [2, 3, 2]
    assert cores_of_calls(everywhere, X, calls=4) == [0, 1, 2, 3]
    assert cores_of_calls(loaded(data), X, calls=2) == [1, 1]


@pytest.mark.parametrize("start, count", [(0, 0), (0, 5), (3, 2), (4, -1), (-2, 1), (0, -2)])
def test_a_bad_placement_is_a_value_error_and_moves_nothing(data, start, count):
    model = loaded(data)
    with pytest.raises(ValueError, match="this process has 4 NeuronCores"):
        experimental.set_neuron_cores(model, start, count)
    with (
        pytest.raises(ValueError, match=f"nc_count={count}"),
        experimental.neuron_cores_context(start, count),
    ):
        pass
    assert cores_of_calls(model, X) == [0]


@pytest.mark.parametrize("device_id", [-1, 4])
def test_moving_to_no_such_core(data, device_id):
    with pytest.raises(ValueError, match=f"device_id={device_id}"):
        torch_neuronx.move_trace_to_device(loaded(data), device_id)


def test_a_context_without_a_runtime_is_a_runtime_error(monkeypatch):
    monkeypatch.setenv("NEURON_RT_NUM_CORES", "13")
    with pytest.raises(RuntimeError, match="Could not open the nd6"), experimental.multicore_context():
        pass


def test_the_runtime_class(data):
    current_simulation().cores.release()
    runtime = torch.classes.neuron.Runtime()
    runtime.initialize()
    assert len(current_simulation().cores.held) == 4
    runtime.set_default_neuron_cores(2, 1)
    first, second = loaded(data), loaded(data)
    assert cores_of_calls(first, X) == cores_of_calls(second, X) == [2]
    expected = first(X)

    runtime.unsafe_close()
    for use in (lambda: first(X), lambda: loaded(data)):
        with pytest.raises(NrtError) as error:
            use()
        assert error.value.status == Status.CLOSED
    assert not current_simulation().cores.held
    runtime.initialize()
    close(first(X), expected)


@pytest.mark.parametrize("in_background", [False, True])
def test_a_lazy_model_takes_cores_at_its_first_call(in_background):
    model = mlp()
    trace = traced(model, X)
    torch_neuronx.lazy_load(trace)
    torch_neuronx.async_load(trace, in_background)
    with experimental.neuron_cores_context(3):
        current_simulation().cores.release()
        lazy = loaded(saved(trace))
    assert not current_simulation().cores.held
    close(lazy(X), model(X))
    assert cores_of_calls(lazy, X) == [3]

    current_simulation().cores.release()
    parallel = torch_neuronx.DataParallel(loaded(saved(trace)), [1, 2])
    assert [size > 0 for size in booked()] == [False, True, True, False]
    close(parallel(X), model(X))

    torch_neuronx.lazy_load(trace, enable_lazy_load=False)
    current_simulation().cores.release()
    eager = loaded(saved(trace))
    assert current_simulation().cores.held
    close(eager(X), model(X))


def test_a_background_load_fails_at_the_call(monkeypatch):
    model = mlp()
    trace = traced(model, X)
    torch_neuronx.async_load(trace)
    current_simulation().cores.release()
    monkeypatch.setenv("NEURON_RT_NUM_CORES", "13")
    waiting = loaded(saved(trace))
    with pytest.raises(NrtError, match="Could not open"):
        waiting(X)
    monkeypatch.setenv("NEURON_RT_NUM_CORES", "1")
    close(waiting(X), model(X))


def _weightless(gibibytes, **keywords):
    model = nn.Sequential(*(nn.Linear(2**14, 2**14, bias=False, device="meta") for _ in range(gibibytes)))
    return traced(model, torch.zeros(1, 2**14), **keywords)


def test_a_model_too_large_for_a_core_gets_the_memory_report(capfd):
    model = _weightless(17, inline_weights_to_neff=False)
    capfd.readouterr()
    with pytest.raises(NrtError, match=r"Failed to alloc DEVICE memory: \d{11}") as error:
        model(torch.zeros(1, 2**16))
    assert error.value.status == Status.RESOURCE
    assert "ND 0 HBM 0" in capfd.readouterr().err
    assert booked() == [0, 0, 0, 0]


def test_a_move_that_does_not_fit_books_nothing():
    first, second = _weightless(9), _weightless(9)
    with pytest.raises(NrtError, match="Failed to alloc DEVICE memory"):
        experimental.set_neuron_cores(first, 0, 2)
    assert [size >> 30 for size in booked()] == [0, 9, 0, 0]
    del second
    experimental.set_neuron_cores(first, 0, 2)
    assert [size >> 30 for size in booked()] == [9, 9, 0, 0]


@pytest.mark.parametrize(
    "instance_type, flags, text",
    [
        ("inf2.24xlarge", "--target trn2", "NEFF arch: v3, instance arch: v2"),
        ("trn2.48xlarge", "--target trn2 --logical-nc-config 1", "size mismatch: runtime 2, NEFF 1"),
    ],
)
def test_a_neff_for_another_chip_is_refused_at_load(instance_type, flags, text, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_INSTANCE", instance_type)
    data = saved(torch_neuronx.trace(mlp(), X, compiler_args=flags, cpu_backend=True))
    with pytest.raises(NrtError, match=text) as error:
        loaded(data)
    assert error.value.status == Status.INVALID


def test_models_on_one_core_take_turns_while_another_core_goes_on():
    model, x = mlp(), torch.rand(1, 4)
    waiting, elsewhere = traced(model, x), traced(model, x)
    first = current_simulation().acquire_cores()[0]
    with ThreadPoolExecutor(2) as pool:
        with first.turn:  # As during another model's execution.
            blocked = pool.submit(waiting, x)
            close(pool.submit(elsewhere, x).result(WAIT_SECONDS), model(x))
            assert not wait([blocked], timeout=0.1).done
        close(blocked.result(WAIT_SECONDS), model(x))
