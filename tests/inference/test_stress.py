import gc
import os
import tracemalloc

import pytest
import torch
from torch import nn

import torch_neuronx
from inference.support import booked, loaded, mlp, run_python, saved, traced

SHARING = """
import copy, itertools, os, signal, threading, torch, torch_neuronx
from concurrent.futures import ThreadPoolExecutor
from inference.support import accumulator, traced
from localneuron.errors import HostError
from torch_neuronx.experimental import set_neuron_cores

shared = {"model": traced(lambda x: x * 2, torch.zeros(1, 64))}
parallel = torch_neuronx.DataParallel(traced(lambda x: x * 2, torch.zeros(1, 64)))
model, aliases = accumulator(1)
counter = traced(model, torch.zeros(1), input_output_aliases=aliases)
finished = threading.Event()

def call(thread):
    for turn in itertools.count(1):
        x = torch.full((1, 64), 1000.0 * turn + thread)
        assert torch.equal(shared["model"](x), x * 2)
        assert torch.equal(parallel(x.repeat(3, 1)), x.repeat(3, 1) * 2)
        counter(torch.ones(1))
        if finished.is_set():
            return turn

def child():
    signal.alarm(60)
    refused = 0
    for module, x in ((shared["model"], (1, 64)), (parallel, (4, 64)), (counter, (1,))):
        for use in (lambda: module(torch.zeros(x)), lambda: set_neuron_cores(module, 0)):
            try:
                use()
            except HostError as error:
                refused += "was forked" in str(error)
    os._exit(refused)

with ThreadPoolExecutor(16) as pool:
    callers = [pool.submit(call, thread) for thread in range(16)]
    try:
        for turn in range(12):
            for module in (shared["model"], parallel, counter):
                set_neuron_cores(module, turn % 3, 1 + turn % 2)
            if turn % 4 == 0:
                shared["model"] = copy.deepcopy(shared["model"])
                pid = os.fork() or child()
                print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        finished.set()
    calls = sum(caller.result() for caller in callers)
print(int(counter(torch.zeros(1))[1]) == calls)
"""

PRELOADING = """
import os, sys, torch, torch_neuronx

model = torch.jit.load(sys.argv[1])
if pid := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
print(model(torch.ones(2)).tolist())
"""


def test_threads_share_models_that_are_moved_dropped_and_forked():
    assert run_python(SHARING).split() == ["6", "6", "6", "True"]


def test_a_lazy_model_can_be_read_before_a_fork(tmp_path):
    trace = traced(lambda x: x * 3, torch.ones(2))
    torch_neuronx.lazy_load(trace)
    trace.save(tmp_path / "lazy.pt")
    assert run_python(PRELOADING, tmp_path / "lazy.pt").strip() == "[3.0, 3.0]"


@pytest.mark.exhaustive
def test_loads_and_unloads_leave_nothing_behind():
    x = torch.ones(1, 4)
    # The second is large enough to be kept in a file.
    files = [saved(traced(model, x)) for model in (mlp(), nn.Linear(4, 2**16))]

    def use(times):
        for _ in range(times):
            for data in files:
                loaded(data)(x)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(os.listdir("/proc/self/fd"))

    tracemalloc.start()
    try:
        before, after = use(3), use(15)
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 30 * 4096 and after[1] <= before[1]
    assert booked() == [0, 0, 0, 0]
