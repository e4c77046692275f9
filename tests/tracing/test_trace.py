"""`torch_neuronx.trace`, against eager PyTorch."""

import collections
import copy
import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_neuronx
from support import EXACT, python


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def trace(func, inputs, **keywords):
    return torch_neuronx.trace(func, inputs, compiler_args=EXACT, **keywords)


def reloaded(module):
    stream = io.BytesIO()
    torch.jit.save(module, stream)
    stream.seek(0)
    return torch.jit.load(stream)


def mlp():
    return nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 3)).eval()


def test_a_saved_model_runs_and_saves_again_in_a_new_process(tmp_path):
    model, x = nn.Sequential(nn.Linear(700, 600), nn.ReLU()).eval(), torch.randn(4, 700)
    traced = torch_neuronx.trace(model, torch.zeros(4, 700))
    assert isinstance(traced, torch.jit.ScriptModule)
    torch.jit.save(traced, tmp_path / "first.pt")
    torch.save(x, tmp_path / "x.pt")
    code = """
        import torch, torch_neuronx
        model = torch.jit.load("first.pt")
        torch.save(model(torch.load("x.pt")), "y.pt")
        model.save("second.pt")
    """
    python(code, cwd=tmp_path)
    assert torch.equal(torch.load(tmp_path / "y.pt"), traced(x))
    assert torch.equal(torch.jit.load(tmp_path / "second.pt")(x), traced(x))


def test_structures_survive_saving():
    Pair = collections.namedtuple("Pair", "left right")

    key = 'a "key"\n\\ é'

    def function(x, pair, items, named):
        nested = ((x + 1, pair[1]), [items[0] * items[1], x], ())
        return {key: named["b"] - named["a"], "first": pair[0]}, nested, Pair(x, x + 2.5)

    def inputs():
        a, b, c, d, e, f, g = torch.randn(7, 3)
        return a, (b, c), [d, e], {"a": f, "b": g}

    fresh = inputs()
    expected = function(*fresh)
    actual = reloaded(trace(function, inputs()))(*fresh)
    torch.testing.assert_close(actual, expected)
    assert list(actual[0]) == list(expected[0])
    assert [type(part) for part in actual[1]] == [tuple, list, tuple]


def test_a_list_is_one_argument_unless_the_function_wants_its_items():
    x, y = torch.randn(2, 3)
    assert torch.equal(trace(lambda items: items[0] - items[1], [x, y])([x, y]), x - y)
    assert torch.equal(trace(lambda a, b: a - b, [x, y])(x, y), x - y)


def test_the_module_is_left_as_it_was_even_after_a_failure():
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
            self.second.weight = self.first.weight
            self.register_buffer("calls", torch.zeros(()))
            self.table, self.history, self.fails = None, [], False

        def forward(self, x):
            self.calls += 1
            self.table = torch.arange(4, device=x.device) if self.table is None else self.table
            self.history.append(x)
            assert not self.fails
            return self.second(self.first(x)) + self.table

    model, x = Caching(), torch.randn(2, 4)
    weight, expected = model.first.weight, copy.deepcopy(model)(x)
    torch.testing.assert_close(trace(model, x)(x), expected)
    model.fails = True
    with pytest.raises(AssertionError):
        trace(model, x)
    model.fails = False
    assert model.first.weight is model.second.weight is weight
    assert (model.calls.item(), model.table, model.history) == (0, None, [])
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("inline", [True, False])
def test_later_changes_to_the_module_do_not_reach_the_trace(inline):
    model, x = mlp(), torch.randn(2, 6)
    expected, traced = model(x).detach(), trace(model, x, inline_weights_to_neff=inline)
    nn.init.zeros_(model[0].weight)
    torch.testing.assert_close(traced(x), expected)


@pytest.mark.parametrize(
    "dress",
    [
        lambda m: m.forward,
        lambda m: lambda x: m(x),
        torch.jit.script,
        lambda m: torch.jit.trace(m, torch.ones(2, 6)),
    ],
    ids=["method", "closure", "scripted", "jit-traced"],
)
def test_a_module_can_be_given_in_any_form(dress):
    model, x = mlp(), torch.randn(2, 6)
    torch.testing.assert_close(trace(dress(model), torch.zeros(2, 6))(x), model(x))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_any_grad_mode_will_do(mode):
    with mode():
        model, x = mlp(), torch.randn(2, 6, requires_grad=True)
        actual = reloaded(trace(model, x))(x)
        torch.testing.assert_close(actual, model(x))
    assert not actual.requires_grad


def test_a_trace_nests_copies_and_freezes():
    class Parent(nn.Module):
        def __init__(self, child):
            super().__init__()
            self.child = child

        def forward(self, x):
            return self.child(x * 2).sort()[0]

    model, x = mlp(), torch.randn(2, 6)
    parent, expected = Parent(trace(model, x)).eval(), Parent(model)(x)
    scripted = torch.jit.script(parent)
    for form in (scripted, torch.jit.trace(parent, torch.ones(2, 6)), torch.jit.freeze(scripted)):
        torch.testing.assert_close(reloaded(form)(x), expected)
    torch.testing.assert_close(copy.deepcopy(parent)(x), expected)


def test_threads_get_their_own_answers():
    model, inputs = mlp(), torch.randn(400, 2, 6)
    traced = trace(model, inputs[0])
    with ThreadPoolExecutor(16) as pool:
        torch.testing.assert_close(torch.stack(list(pool.map(traced, inputs))), model(inputs))


def test_threads_can_trace_at_once():
    x = torch.randn(2, 6)
    models = [mlp() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for traced, model in zip(pool.map(lambda m: trace(m, x), models), models, strict=True):
            torch.testing.assert_close(traced(x), model(x))


def test_libraries_see_that_they_are_traced():
    def function(x):
        return x + 1 if torch.jit.is_tracing() and x.device.type == "xla" else x - 1

    assert trace(function, torch.zeros(()))(torch.zeros(())).item() == 1
    assert not torch.jit.is_tracing()


def test_is_tracing_is_false_for_code_that_takes_sizes_for_tensors():
    def half(x):
        return torch.ceil(x.shape[0] / 2).int() if torch.jit.is_tracing() else (x.shape[0] + 1) // 2

    def function(x):
        return x[: half(x)] + torch.jit.is_tracing()

    assert trace(function, torch.zeros(3))(torch.arange(3.0)).tolist() == [1, 2]
    with pytest.raises(AttributeError, match="no_such_method"):
        trace(lambda x: (torch.jit.is_tracing(), x.no_such_method()), torch.zeros(3))


def test_is_tracing_is_false_for_code_that_refuses_to_be_traced():
    layer = torch.nn.Linear(3, 2, bias=False)

    def is_tracing():
        return torch.jit.is_tracing()

    def function(x):
        if is_tracing():
            raise ValueError("This cannot be traced without a mask")
        return torch.func.functional_call(layer, {"weight": x.new_ones(2, 3)}, x)

    assert trace(function, torch.zeros(3))(torch.arange(3.0)).tolist() == [3, 3]


def test_a_value_read_while_tracing_is_frozen_with_a_warning_at_its_line():
    def function(x):
        doubled = x * 2
        return doubled + 1 if doubled.sum() > 0 else doubled - 1

    with pytest.warns(UserWarning, match=r"(?s)read during tracing.*if doubled\.sum\(\) > 0") as caught:
        traced = trace(function, torch.ones(2))
    assert caught[0].filename == __file__
    assert traced(torch.tensor([-5.0, 0.0])).tolist() == [-9, 1]


def test_reading_a_constant_is_harmless():
    def function(x):
        positions = torch.arange(5, device=x.device)
        return x[: int(positions.max())] * positions[positions % 2 == 0].sum()

    x = torch.randn(6)
    with warnings.catch_warnings(action="error", category=UserWarning):
        torch.testing.assert_close(trace(function, torch.zeros(6))(x), function(x))


def test_an_unused_input_warns_and_is_still_passed():
    x, y = torch.ones(2), torch.ones(3, dtype=torch.int64)
    with pytest.warns(UserWarning, match=r"^Received an input tensor that was unused.*index=1.*\[3\].*int64"):
        traced = trace(lambda a, b: a * 2, (x, y))
    assert traced(x, y).tolist() == [2, 2]


def test_extra_positional_arguments_warn_and_are_matched(tmp_path):
    with pytest.warns(UserWarning, match="compiler_workdir"):
        torch_neuronx.trace(torch.neg, torch.ones(2), {}, tmp_path / "a b $(c) é")
    assert (tmp_path / "a b $(c) é" / "graph.neff").is_file()


def test_tracing_needs_no_core(tmp_path):
    code = """
        import os, subprocess, sys, torch, torch_neuronx
        hold = "from localneuron import nrt; nrt.nrt_init(); print(flush=True); input()"
        x = torch.ones(2)
        for_later = torch_neuronx.trace(torch.neg, x, compiler_args="--target inf2", cpu_backend=True)
        holder = subprocess.Popen([sys.executable, "-c", hold], stdin=-1, stdout=-1)
        assert holder.stdout.readline()
        traced = torch_neuronx.trace(torch.neg, x)
        traced.save("model.pt")
        try:
            traced(x)
        except RuntimeError as error:
            print(f"PID {holder.pid}" in str(error))
        holder.communicate(b"\\n")
        print(traced(x).tolist(), for_later(x).tolist())
    """
    assert python(code, cwd=tmp_path).splitlines()[-2:] == ["True", "[-1.0, -1.0] [-1.0, -1.0]"]


def test_a_very_long_graph_needs_no_recursion():
    def function(x):
        for _ in range(3000):
            x = x + 1
        return x

    assert trace(function, torch.zeros(2))(torch.ones(2)).tolist() == [3001, 3001]


class TestOddTensors:
    @pytest.mark.parametrize(
        "make",
        [
            lambda: torch.randn(5, 4).T,
            lambda: torch.randn(8, 10)[::2, ::2],
            lambda: torch.randn(21)[1:].view(4, 5),
            lambda: torch.randn(5).expand(4, 5),
            lambda: torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 1e38]).repeat(4, 1),
            lambda: torch.randn(4, 5, dtype=torch.complex64).conj().imag,
            lambda: torch.randn(1, 7, 1).permute(2, 1, 0),
            lambda: torch.randn(()),
            lambda: torch.randn(0, 5),
        ],
        ids="transposed strided unaligned expanded non-finite negated unit-strides scalar empty".split(),
    )
    def test_they_give_the_cpus_answer(self, make):
        def function(x):
            return x * 2, x.sum(), x

        x = make()
        torch.testing.assert_close(trace(function, make())(x), function(x), equal_nan=True)

    @pytest.mark.parametrize("dtype", "bool uint8 int8 int16 int32 int64 float16 bfloat16 float64".split())
    def test_every_type_passes_through(self, dtype):
        x = torch.arange(6).to(getattr(torch, dtype))
        torch.testing.assert_close(trace(lambda a: a.flip(0) * a, x)(x), x.flip(0) * x)

    def test_inputs_stay_intact_and_outputs_are_their_own(self):
        def function(x, y):
            x.add_(1)
            return x, y, y, torch.ones(64, device=x.device)

        x = torch.zeros(64)
        traced = trace(function, (x, x))
        outputs = traced(x, x)
        assert [output[0].item() for output in outputs] == [1, 0, 0, 1]
        for index, output in enumerate(outputs):
            output.fill_(10 + index)
        assert [output[0].item() for output in outputs] == [10, 11, 12, 13]
        assert not x.any()
        assert [output[0].item() for output in traced(x, x)] == [1, 0, 0, 1]

    def test_one_example_given_twice_makes_two_inputs(self):
        x = torch.ones(2)
        assert trace(torch.sub, (x, x))(x * 5, x).tolist() == [4, 4]


@pytest.mark.filterwarnings("ignore:XLA_USE_BF16 will be deprecated")
def test_xla_use_bf16_rounds_a_traced_models_values(monkeypatch):
    monkeypatch.setenv("XLA_USE_BF16", "1")
    monkeypatch.setenv("NEURON_RT_STOCHASTIC_ROUNDING_EN", "0")
    x = torch.rand(64)
    actual = torch_neuronx.trace(torch.square, torch.zeros(64))(x)
    torch.testing.assert_close(actual, x.bfloat16().square().float(), rtol=0, atol=0)
