"""Each failure gives the device's error, then the user's line, the cause and a fix."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_neuronx


def failure(kind, action, *arguments, **keywords):
    with pytest.raises(kind) as caught:
        action(*arguments, **keywords)
    message = str(caught.value)
    assert "src/localneuron" not in message
    return message


def assert_explained(message, device_text, line, *more):
    positions = [
        message.find(part) for part in (device_text, "The device would refuse", line, "cause:", "fix:")
    ]
    assert min(positions) >= 0 and message.find(line, positions[1]) < positions[3], message
    assert positions[0] < positions[1] and all(word in message for word in more), message


@pytest.fixture(scope="module")
def added():
    return torch_neuronx.trace(torch.add, (torch.ones(2, 3), torch.ones(3)))


def test_a_wrong_shape(added):
    message = failure(RuntimeError, lambda: added(torch.ones(2, 3), torch.ones(1, 3)))
    assert_explained(
        message, "Incorrect tensor shape at input #1: received 1 3, expected 3", "lambda: added("
    )
    assert "operation failed in the TorchScript interpreter" in message
    assert added(torch.ones(2, 3), torch.ones(3)).eq(2).all()


def test_a_wrong_dtype(added):
    message = failure(RuntimeError, lambda: added(torch.ones(2, 3).double(), torch.ones(3)))
    assert_explained(message, "input #0: received torch.float64, expected torch.float32", "lambda: added(")


def test_a_wrong_count(added):
    x = torch.ones(2, 3)
    assert "argument_2" in failure(RuntimeError, added, x)
    assert "forward() expected at most 3 argument(s)" in failure(RuntimeError, added, x, x, x)
    listed = torch_neuronx.trace(lambda items: items[0] + items[1], ([x, x],))
    assert "traced with 2" in failure(Exception, listed, [x, x, x])


@pytest.mark.parametrize("example", [(torch.ones(2), 3), (torch.ones(2), None), (["text"],)])
def test_an_input_that_is_no_tensor(example):
    assert "cannot be traced" in failure(RuntimeError, torch_neuronx.trace, lambda *_: None, example)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.sort()[0], ["aten::sort", "topk"]),
        (lambda x: x.argsort(), ["aten::sort"]),
        (lambda x: torch.fft.rfft(x).abs(), ["aten::_fft_r2c"]),
        (lambda x: torch.view_as_real(torch.view_as_complex(x.view(-1, 2)) * 2), ["complex"]),
        (lambda x: torch.polar(x, x).real, ["complex"]),
        (lambda x: x.to(torch.complex64), ["complex"]),
        (lambda x: x.masked_select(x > 0), ["aten::masked_select", "torch.where"]),
        (lambda x: x[x > 0], ["depend on data", "torch.where"]),
        (lambda x: x.nonzero(), ["aten::nonzero"]),
        (lambda x: x.unique(), ["depend on data"]),
    ],
)
def test_a_refused_operator(function, words):
    message = failure(RuntimeError, torch_neuronx.trace, function, torch.ones(4))
    line = f"test_errors.py:{function.__code__.co_firstlineno}"
    assert_explained(message, "neuronx-cc failed with 70", line, *words)


def test_a_refusal_names_the_module_and_every_line(tmp_path):
    class Ranking(nn.Module):
        def forward(self, x):
            ranked = x.sort()[0]
            return torch.fft.fft(ranked).real

    (tmp_path / "graph.neff").write_text("of an earlier trace")
    model = nn.Sequential(nn.ReLU(), Ranking())
    message = failure(RuntimeError, torch_neuronx.trace, model, torch.ones(4), compiler_workdir=tmp_path)
    assert (
        "in module 1" in message and "ranked = x.sort()[0]" in message and "also:  aten::_fft_r2c" in message
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["command.txt", "model"]


def test_a_refused_operator_that_nothing_needs_is_harmless():
    x = torch.randn(4)
    assert torch.equal(torch_neuronx.trace(lambda a: (a.sort(), -a)[1], x)(x), -x)


def test_an_unknown_operator_is_not_blamed_on_the_device():
    library = torch.library.Library("example", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CPU")
    message = failure(
        NotImplementedError, torch_neuronx.trace, lambda x: torch.ops.example.twice(x), torch.ones(2)
    )
    assert "example::twice" in message and "cannot do this yet" in message and "would refuse" not in message


def test_the_users_own_mistake_is_pytorchs_error():
    message = failure(RuntimeError, torch_neuronx.trace, lambda x: x @ x, torch.ones(2, 3))
    assert "localneuron" not in message and "3" in message


@pytest.mark.parametrize(
    "flags", ["--auto-cast=fast", ["--target", "gpu"], "--no-such-flag", "stray", "--logfile 'a"]
)
def test_a_bad_flag_fails_before_anything_runs(flags, tmp_path):
    keywords = {"compiler_args": flags, "compiler_workdir": tmp_path / "work"}
    message = failure(RuntimeError, torch_neuronx.trace, pytest.fail, torch.ones(2), **keywords)
    assert_explained(message, "neuronx-cc failed with 2", "test_errors.py")
    assert not any(tmp_path.iterdir())


def test_cpu_backend_needs_a_target():
    assert "--target" in failure(ValueError, torch_neuronx.trace, torch.neg, torch.ones(2), cpu_backend=True)


TABLE = torch.arange(400.0).view(100, 4)


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda i: F.embedding(i, TABLE), [100, -1]),
        (lambda i: TABLE.to(i.device)[i], [100, -101]),
        (lambda i: TABLE.to(i.device)[i, i], [4, -5]),
        (lambda i: TABLE.to(i.device).gather(1, i[None]), [4, -1]),
        (lambda i: torch.zeros(5, device=i.device).scatter(0, i, 1.0), [5, -1]),
        (lambda i: torch.zeros(5, device=i.device).index_add(0, i, i.float()), [5]),
    ],
)
def test_an_index_out_of_range_fails_the_execution(function, bad, capfd):
    good = torch.tensor([3, 0])
    traced = torch_neuronx.trace(function, good)
    for index in bad:
        message = failure(RuntimeError, traced, torch.tensor([1, index]))
        assert_explained(
            message, "out-of-bound access", f"test_errors.py:{function.__code__.co_firstlineno}", "1006"
        )
        assert "Inference completed with err: 1006" in capfd.readouterr().err
    assert torch.equal(traced(good), function(good))


def test_weights_too_large_for_a_core_warn_and_then_fail_to_load(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = nn.Linear(100_000, 100_000, device="meta")
    with pytest.warns(UserWarning, match=r"will not load: it needs 18\.6\d GiB"):
        traced = torch_neuronx.trace(model, torch.ones(100_000))
    assert "Failed to alloc DEVICE memory" in failure(RuntimeError, traced, torch.ones(100_000))


def test_a_size_that_depends_on_data_is_found_deep_in_a_model(scale):
    class Positive(nn.Module):
        def forward(self, x):
            return x.masked_select(x > 0)

    depth = 50 * scale
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth)), Positive())
    message = failure(RuntimeError, torch_neuronx.trace, model, torch.ones(1000 * scale, 8))
    assert_explained(message, "failed with 70", "x.masked_select(x > 0)", f"in module {depth}", "torch.where")
