"""Small models, and ways to see what the instance does with them."""

import io
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

import torch_neuronx
from localneuron.device import ledger
from localneuron.runtime import faults
from localneuron.simulations import current_simulation

EXACT = "--auto-cast=none"
WAIT_SECONDS = 300


def mlp(width=4):
    return nn.Sequential(nn.Linear(width, 8), nn.ReLU(), nn.Linear(8, 3)).eval()


def traced(model, example, **keywords):
    return torch_neuronx.trace(model, example, compiler_args=EXACT, **keywords)


def saved(module):
    torch.jit.save(module, buffer := io.BytesIO())
    return buffer.getvalue()


def loaded(data):
    return torch.jit.load(io.BytesIO(data))


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def executions(call):
    """How many executions each of this process's cores runs during `call`."""
    with ExitStack() as stack:
        never = 10**9
        counters = [
            stack.enter_context(faults.inject("hbm", execution=never, core=c.id))
            for c in current_simulation().acquire_cores()
        ]
        call()
    return [counter.seen for counter in counters]


def cores_of_calls(module, *inputs, calls=1):
    return [executions(lambda: module(*inputs)).index(1) for _ in range(calls)]


def booked(category=None):
    """The bytes on each of this process's cores, beyond the fixed amount."""
    usages = [ledger.usage(core) for core in current_simulation().acquire_cores()]
    return [
        usage[category] if category else sum(usage.values()) - ledger.FIXED_CODE_BYTES for usage in usages
    ]


def run_python(code, *arguments, cwd=None, **environment):
    tests = str(Path(__file__).parents[1])
    path = os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=WAIT_SECONDS,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


class Parent(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, x):
        return self.child(x) + 1


class Accumulator(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.total = nn.Parameter(torch.zeros(size), requires_grad=False)

    def forward(self, x):
        total = self.total + x
        return total * 2, total


class Sorter(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, x):
        return torch.log_softmax(self.second(torch.sort(self.first(x).relu())[0]), 1)


def pad_to_bucket(tensors: list[torch.Tensor]):
    length = tensors[0].size(-1)
    bucket = (length - 1) // 4
    return [nn.functional.pad(x, [0, 4 * bucket + 4 - length]) for x in tensors], torch.tensor([bucket])


def first_elements(shapes: list[list[list[int]]], states: list[torch.Tensor], index: torch.Tensor):
    return [states[0][: shapes[int(index)][0][0]]]


def accumulator(size):
    model = Accumulator(size)
    return model, {model.total: 1}


def accumulating_buckets(**changes):
    """Buckets of 4 and 8 elements, which add their input to the start of one total."""
    keywords = {
        "shared_state_buffer": [torch.ones(8)],
        "shared_state_buffer_preprocessor": lambda: torch.jit.script(first_elements),
        "func_kwargs": [{"size": 4}, {"size": 8}],
    }
    config = torch_neuronx.BucketModelConfig(lambda: torch.jit.script(pad_to_bucket), **keywords | changes)
    return torch_neuronx.bucket_model_trace(accumulator, [torch.zeros(4), torch.zeros(8)], config)
