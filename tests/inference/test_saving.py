"""Each feature is kept by a copy, and by a file that another process loads, alone or inside a parent."""

import copy
import gc

import pytest
import torch
from torch import nn

import torch_neuronx
from inference.support import Sorter, accumulating_buckets, accumulator, close, mlp, run_python, traced
from localneuron.simulations import current_simulation

LOADER = """
import pathlib, sys, torch, torch_neuronx
from localneuron.simulations import current_simulation

for path in sorted(pathlib.Path(sys.argv[1]).glob("*.pt")):
    current_simulation().cores.release()
    model = torch.jit.load(path)
    was_loaded = bool(current_simulation().cores.held)
    inputs = torch.load(path.with_suffix(".inputs"))
    torch.save((was_loaded, [model(x) for x in inputs]), path.with_suffix(".outputs"))
"""


class Holder(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, x):
        return self.child(x)


def stateless(module, model, *sizes):
    inputs = [torch.randn(size, 4) for size in sizes]
    return module, inputs, [model(x) for x in inputs]


def dynamic():
    model = mlp()
    return stateless(torch_neuronx.dynamic_batch(traced(model, torch.rand(2, 4))), model, 1, 5)


def parallel():
    model = mlp()
    return stateless(torch_neuronx.DataParallel(traced(model, torch.rand(2, 4))), model, 3, 9)


def parallel_with_fixed_batches():
    model = mlp()
    return stateless(torch_neuronx.DataParallel(traced(model, torch.rand(2, 4)), [1, 3], 0, False), model, 4)


def replaced():
    model, trace = mlp(), traced(mlp(), torch.rand(2, 4), inline_weights_to_neff=False)
    torch_neuronx.replace_weights(trace, model)
    return stateless(trace, model, 2)


def partitioned():
    model, config = Sorter(), torch_neuronx.PartitionerConfig()
    return stateless(traced(model, torch.rand(2, 4), partitioner_config=config), model, 2)


def lazy():
    trace = traced(model := mlp(), torch.rand(2, 4))
    torch_neuronx.lazy_load(trace)
    return stateless(trace, model, 2)


def in_background():
    trace = traced(model := mlp(), torch.rand(2, 4))
    torch_neuronx.async_load(trace)
    return stateless(trace, model, 2)


def stateful():
    model, aliases = accumulator(4)
    trace, x = traced(model, torch.zeros(4), input_output_aliases=aliases), torch.rand(4)
    trace(x)
    return trace, [x, x], [(x * 4, x * 2), (x * 6, x * 3)]


def buckets():
    short, long = torch.tensor([2.0, 2, 2, 1]), torch.tensor([3.0, 3, 3, 2, 2, 1, 1, 1])
    return accumulating_buckets(), [torch.ones(3), torch.ones(5)], [(short * 2, short), (long * 2, long)]


FEATURES = dynamic, parallel, parallel_with_fixed_batches, replaced, partitioned, lazy, in_background
FORMS = {
    "alone": lambda module, x: module,
    "scripted": lambda module, x: torch.jit.script(Holder(module)),
    "traced": lambda module, x: torch.jit.trace(Holder(module), torch.zeros_like(x), check_trace=False),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_features_survive_copying_and_saving(tmp_path):
    expected = {}
    for feature in (*FEATURES, stateful, buckets):
        original, inputs, outputs = feature()
        for form, wrap in FORMS.items():
            name = f"{feature.__name__}-{form}"
            module = wrap(copy.deepcopy(original), inputs[0])
            torch.jit.save(module, tmp_path / f"{name}.pt")
            torch.save(inputs, tmp_path / f"{name}.inputs")
            twin, expected[name] = copy.deepcopy(module), (feature is not lazy, outputs)
            del module
            close({name: [twin(x) for x in inputs]}, {name: outputs})
    current_simulation().cores.release()
    run_python(LOADER, tmp_path)
    close({name: torch.load(tmp_path / f"{name}.outputs") for name in expected}, expected)


def test_a_copy_of_a_partitioned_model_outlives_the_original():
    original, [x], [expected] = partitioned()
    twin = copy.deepcopy(original)
    del original
    gc.collect()
    close(twin(x), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_parent_drops_no_rows_of_a_larger_batch():
    module, [x], _ = parallel_with_fixed_batches()
    with pytest.raises(RuntimeError, match="Expected 2 elements in a list but found 4"):
        torch.jit.trace(Holder(module), x)(x.repeat(2, 1))
