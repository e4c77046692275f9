"""Write saved models and a work folder: `python tests/golden/make_traced.py FOLDER`.

The committed files stand for what users have on disk, so they are never written again. A new format gets a
new folder beside them.
"""

import os
import runpy
import sys
import zipfile
from pathlib import Path

import torch
from torch import nn

import torch_neuronx


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)
        self.linear.load_state_dict(
            {"weight": torch.tensor([[1.0, 2, 3], [-4, 0.5, 1.001]]), "bias": torch.tensor([0.25, -1])}
        )

    def forward(self, x):
        return self.linear(x)


class Lookup(nn.Module):
    """Nested inputs and outputs, several types, a convolution and a gather."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(10.0).reshape(5, 2))
        self.register_buffer("kernel", torch.tensor([[[1.0, -2]]]))

    def forward(self, signal, pair):
        filtered = nn.functional.conv1d(signal, self.kernel)
        return {"filtered": filtered, "rows": self.table[pair[0]].bfloat16()}, [pair[0] * pair[1]]


class Ranked(Affine):
    def forward(self, x):
        return torch.sort(self.linear(x)).values * 2


class Total(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.total = nn.Parameter(torch.zeros(size), requires_grad=False)

    def forward(self, x):
        return self.total + x


def make_total(size):
    model = Total(size)
    return model, {model.total: 0}


def choose_bucket(tensors: list[torch.Tensor]):
    length = tensors[0].size(0)
    bucket = (length - 1) // 2
    return [torch.cat([tensors[0], torch.zeros(2 * bucket + 2 - length)])], torch.tensor([bucket])


def state_of_bucket(shapes: list[list[list[int]]], states: list[torch.Tensor], index: torch.Tensor):
    return [states[0][: shapes[int(index)][0][0]]]


def modules(folder):
    def affine(**keywords):
        return torch_neuronx.trace(Affine(), torch.zeros(2, 3), **keywords)

    yield "plain", affine(compiler_workdir=folder / "work")
    pair = torch.zeros(2, dtype=torch.long), torch.zeros(2, dtype=torch.int32)
    yield "nested", torch_neuronx.trace(Lookup(), (torch.zeros(1, 1, 4), pair))
    yield "separated", affine(inline_weights_to_neff=False)
    yield "dynamic", torch_neuronx.dynamic_batch(affine())
    yield "parallel", torch_neuronx.DataParallel(affine(), [0, 1], set_dynamic_batching=False)

    torch_neuronx.lazy_load(deferred := affine())
    torch_neuronx.async_load(deferred)
    yield "deferred", deferred

    config = torch_neuronx.PartitionerConfig()
    yield "partitioned", torch_neuronx.trace(Ranked(), torch.zeros(2, 3), partitioner_config=config)

    model, aliases = make_total(2)
    stateful = torch_neuronx.trace(model, torch.zeros(2), input_output_aliases=aliases)
    stateful(torch.tensor([1.0, 2]))
    yield "state", stateful

    config = torch_neuronx.BucketModelConfig(
        lambda: torch.jit.script(choose_bucket),
        shared_state_buffer=[torch.ones(4)],
        shared_state_buffer_preprocessor=lambda: torch.jit.script(state_of_bucket),
        func_kwargs=[{"size": 2}, {"size": 4}],
    )
    yield "buckets", torch_neuronx.bucket_model_trace(make_total, [torch.zeros(2), torch.zeros(4)], config)


def drop_stack_traces(path):
    """The CPU's partitions note where PyTorch is installed, in optional members."""
    with zipfile.ZipFile(path) as archive:
        members = [(member, archive.read(member)) for member in archive.infolist()]
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in members:
            if not member.filename.endswith("partitioner.py.debug_pkl"):
                archive.writestr(member, content)


def main(folder):
    folder.mkdir(parents=True)
    for name, module in modules(folder):
        torch.jit.save(module, folder / f"{name}.pt")
    drop_stack_traces(folder / "partitioned.pt")


if __name__ == "__main__":
    # Graphs record their source file, so run under a name that has no folder in it.
    target, script = Path(sys.argv[1]).resolve(), Path(__file__)
    os.chdir(script.parent)
    runpy.run_path(script.name, run_name="golden")["main"](target)
