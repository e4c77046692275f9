"""Tensors and paths that are legal but rare, in a trace and on the lazy device."""

import logging
import math
import os
import runpy

import pytest
import torch

import torch_neuronx
from support import EXACT, command

GRID = torch.arange(24.0).reshape(4, 6)
PAIRS = {
    "empty": lambda: (torch.ones(0, 3), torch.ones(0, 3)),
    "scalar": lambda: (torch.tensor(2.5), torch.tensor(-1.0)),
    "strided": lambda: (GRID.clone().T[1::2], GRID[0, :4].clone().expand(3, 4)),
    "the same twice": lambda: (GRID.clone(),) * 2,
    "overlapping": lambda: ((grid := GRID.clone())[1:], grid[:-1]),
    "not finite": lambda: (torch.tensor([math.nan, math.inf, -math.inf, -0.0]), torch.full((4,), math.inf)),
    "unaligned": lambda: (torch.arange(70, dtype=torch.int8)[1:66], torch.ones(68, dtype=torch.int8)[3:]),
    "lazily negated": lambda: (torch.complex(GRID, GRID).conj().imag, GRID.clone()),
    "forty dimensions": lambda: (GRID.clone().view(4, *[1] * 38, 6), GRID[0].clone()),
    "fp64": lambda: (GRID.double(), GRID.double() / 4),
    "the ends of int32": lambda: (torch.tensor([2**31 - 1, -(2**31)]), torch.tensor([1, -1])),
}

pytestmark = pytest.mark.filterwarnings("ignore::localneuron.errors.DeviceWarning")


def mixed(x, y):
    return x - y, torch.maximum(x, y), x


def in_a_trace(x, y):
    examples = (torch.zeros(each.shape, dtype=each.dtype) for each in (x, y))
    return torch_neuronx.trace(mixed, tuple(examples), compiler_args=EXACT)(x, y)


def on_the_lazy_device(x, y):
    return tuple(result.cpu() for result in mixed(x.to("xla"), y.to("xla")))


@pytest.mark.parametrize("run", [in_a_trace, on_the_lazy_device])
@pytest.mark.parametrize("kind", PAIRS)
def test_an_odd_tensor_gives_the_cpus_answer_and_stays_intact(kind, run):
    results = run(*(inputs := PAIRS[kind]()))
    torch.testing.assert_close(results, mixed(*PAIRS[kind]()), rtol=0, atol=0, equal_nan=True)
    for result in results:
        result.zero_()
    torch.testing.assert_close(inputs, PAIRS[kind](), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "name", ["a b é $(touch ran) 'q\" \\ %s\n", os.fsdecode(b"latin-\xe9")], ids=["marks", "bytes"]
)
def test_any_characters_may_name_the_script_and_its_folders(name, tmp_path, monkeypatch, request):
    # xdist cannot pass on a log line that quotes such a name.
    logging.disable()
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / name).mkdir()
    monkeypatch.setenv("NEURON_COMPILE_CACHE_URL", str(folder / "cache"))
    (folder / "model.py").write_text("def lookup(table, ids):\n    return table[ids]\n")
    lookup, ids = runpy.run_path(str(folder / "model.py"))["lookup"], torch.tensor([3, len(name) % 2])

    traced = torch_neuronx.trace(lookup, (GRID, ids), compiler_workdir=folder / "work")
    assert torch.equal(traced(GRID, ids), GRID[ids])
    assert torch.equal(lookup(GRID.to("xla"), ids.to("xla")).cpu(), GRID[ids])
    with pytest.raises(RuntimeError, match=r"(?s)out-of-bound access.*model\.py:2"):
        traced(GRID, ids + 4)
    assert command("neuron-packager", "info", folder / "work/graph.neff").returncode == 0
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("layout", ["transposed", "stepped", "repeated"])
def test_a_large_product_keeps_each_nan_and_infinity_to_its_row(layout, scale):
    torch.manual_seed(0)
    rows, layer = 301 * scale, torch.nn.Linear(67, 131).requires_grad_(False)
    x = {
        "transposed": torch.randn(67, rows).T,
        "stepped": torch.randn(rows, 134)[:, ::2],
        "repeated": torch.randn(rows, 1),
    }[layout]
    x[5::50, 0], x[rows - 1, -1] = math.nan, math.inf
    before = (x := x.expand(rows, 67)).clone()
    traced = torch_neuronx.trace(layer, torch.zeros(rows, 67), compiler_args=EXACT)
    torch.testing.assert_close(traced(x), layer(x), equal_nan=True)
    torch.testing.assert_close(x, before, rtol=0, atol=0, equal_nan=True)
