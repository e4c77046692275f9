"""Where graphs are cut: steps, closures and loaders."""

import threading
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch

import torch_neuronx
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.debug.profiler as xp
import torch_xla.distributed.parallel_loader as pl
import torch_xla.utils.utils as xu
from localneuron import errors
from support import command
from torch_xla.experimental import callback
from xla_api.common import executions


def pending(value=1.0):
    return torch.full((3,), value).to("xla") * 2


def test_closures_run_once_and_in_order_after_the_step():
    seen = []
    xm.add_step_closure(lambda x: seen.append(x.tolist()), args=(pending(1.0),))
    xm.add_step_closure(lambda x: seen.append(x.tolist()), args=(pending(2.0),))
    assert not seen
    xm.mark_step()
    xm.mark_step()
    assert seen == [[2.0] * 3, [4.0] * 3]
    assert executions() == 1


def test_a_closure_may_mark_a_step_and_queue_another():
    seen = []

    def first():
        xm.mark_step()
        xm.add_step_closure(seen.append, ("later",))

    xm.add_step_closure(first)
    xm.add_step_closure(seen.append, ("second",))
    xm.mark_step()
    assert seen == ["second"]
    xm.mark_step()
    assert seen == ["second", "later"]


def test_asynchronous_closures_keep_their_order_and_do_not_hold_up_the_loop():
    seen, may_start, has_ended = [], threading.Event(), threading.Event()
    xm.add_step_closure(may_start.wait, (60,), run_async=True)
    for value in (1.0, 2.0, 3.0):
        xm.add_step_closure(lambda x: seen.append(x.tolist()[0]), (pending(value),), run_async=True)
        xm.mark_step()
    xm.add_step_closure(has_ended.set, run_async=True)
    xm.mark_step()
    assert not seen
    may_start.set()
    assert has_ended.wait(60) and seen == [2.0, 4.0, 6.0]


def test_the_error_of_an_asynchronous_closure_reaches_the_loop():
    has_ended = threading.Event()
    xm.add_step_closure(lambda: 1 / 0, run_async=True)
    xm.add_step_closure(has_ended.set, run_async=True)
    with pytest.raises(ZeroDivisionError):
        xm.mark_step()
        has_ended.wait(60)
        xm.mark_step()


FINAL_SAVE = """
import atexit, multiprocessing, time
import torch, torch_xla.core.xla_model as xm

def train(path):
    xm.add_step_closure(xm.save, (torch.ones(2).to("xla") + 1, path), run_async=True)
    xm.mark_step()

log = open("log", "w")
atexit.register(log.write, "handlers ran")
for path in ("saved.pt", "absent/lost.pt"):
    worker = multiprocessing.get_context("fork").Process(target=train, args=(path,))
    worker.start()
    worker.join()
    print(worker.exitcode, flush=True)
xm.add_step_closure(time.sleep, (0.3,), run_async=True)
train("absent/last.pt")
"""


def test_a_last_asynchronous_closure_that_fails_gives_a_failing_status(tmp_path):
    result = command("python", "-c", FINAL_SAVE, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "0\n1\n"), result.stderr
    assert "lost.pt" in result.stderr and "last.pt" in result.stderr
    assert torch.load(tmp_path / "saved.pt").tolist() == [2, 2]
    assert (tmp_path / "log").read_text() == "handlers ran"


def test_a_trace_marks_no_step_and_runs_no_closure():
    def function(x):
        xm.mark_step()
        return x + torch.ones(3, device=xm.xla_device())

    seen = []
    xm.add_step_closure(seen.append, (1,))
    traced = torch_neuronx.trace(function, torch.zeros(3))
    assert not seen and met.counter_value("MarkStep") is None
    assert traced(torch.ones(3)).tolist() == [2.0] * 3


def test_compile_gives_each_call_a_graph_of_its_own():
    x = pending()
    y = torch_xla.compile(lambda x: x + 3)(x)
    assert executions() == 2
    with torch_xla.step():
        z = y + 3
    with xp.StepTrace("step", step_num=1), xp.Trace("part"):
        z = z + 3
    xp.set_tracer_marked_step(False)
    assert z.tolist() == [11.0] * 3 and executions() == 4


def test_a_full_graph_may_not_be_cut():
    cutting = torch_xla.compile(lambda x: (x + 3).tolist(), full_graph=True)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="Unexpected execution"):
            cutting(pending())
    assert pending().tolist() == [2.0] * 3


def test_unlazy_computes_only_what_it_is_given():
    x, y, z = pending(), pending(), pending()
    xm.unlazy([x, y])
    assert x.tolist() == y.tolist() and executions() == 1
    assert "stablehlo.multiply" in torch_xla._XLAC._get_xla_tensors_text([z]) and executions() == 1
    assert z.tolist() == x.tolist() and executions() == 2


@pytest.mark.parametrize(("per_execution", "expected"), [(1, [0, 1, 2, 3, 4]), (2, [0, 1, 1, 2, 2])])
def test_a_loader_marks_the_steps(per_execution, expected):
    batches = xu.SampleGenerator(torch.ones(3), 5)
    loader = pl.MpDeviceLoader(batches, xm.xla_device(), batches_per_execution=per_execution)
    total, before_each = torch.zeros(3).to("xla"), []
    for batch in loader:
        before_each.append(executions())
        total += batch
    assert before_each == expected
    assert total.tolist() == [5.0] * 3 and executions() == expected[-1] + 1
    assert len(loader) == len(list(loader)) == 5


Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Example:
    pixels: torch.Tensor
    name: str


def test_a_loader_moves_every_tensor_of_a_batch_and_leaves_the_original():
    x = torch.ones(2)
    batch = OrderedDict(pair=Pair(x, 3), example=Example(x, "cat"), encoded=UserDict(ids=[x + 1, None]))
    batch["itself"] = batch
    (moved,) = pl.ParallelLoader([batch], ["xla"]).per_device_loader("xla")
    # The real torch-xla gives plain dictionaries and lists too.
    assert type(moved) is dict and moved["itself"] is moved and type(moved["pair"]) is list
    assert moved["pair"][0].is_xla and moved["pair"][1] == 3
    assert moved["example"].pixels is moved["pair"][0] and moved["example"].name == "cat"
    assert moved["encoded"]["ids"][0].is_xla and moved["encoded"]["ids"][0].tolist() == [2.0, 2.0]
    assert batch["pair"].left.is_cpu and batch["example"].pixels.is_cpu and batch["encoded"]["ids"][0].is_cpu


def test_a_bare_tensor_is_sent_in_a_list():
    (sent,) = xm.send_cpu_data_to_device(torch.ones(2), xm.xla_device())
    assert sent.is_xla


def test_an_arena_converts_its_leaves_in_one_call():
    calls = []
    arena = xm.ToXlaTensorArena(lambda xs: calls.append(xs) or [-x for x in xs], lambda x: type(x) is int)
    assert arena.transform({"a": [1, (2, "b")], "c": {3}}) == {"a": [-1, [-2, "b"]], "c": {-3}}
    assert calls == [[1, 2, 3]]


def test_bad_loader_arguments_are_named():
    with pytest.raises(ValueError, match="batches_per_execution"):
        pl.ParallelLoader([], ["xla"], batches_per_execution=0)
    with pytest.raises(ValueError, match="Not an XLA device: cpu"):
        pl.ParallelLoader([], ["cpu"])
    with pytest.raises(NotImplementedError, match="SPMD"):
        pl.ParallelLoader([], ["xla"], input_sharding=object())
    with pytest.raises(NotImplementedError, match="SPMD"):
        xm.send_cpu_data_to_device([torch.ones(1)], "xla", input_sharding=object())


def test_a_loader_has_no_dataset_until_a_library_gives_it_one():
    loader = pl.MpDeviceLoader(torch.utils.data.DataLoader([1]), xm.xla_device())
    with errors.witnessing() as notices:
        assert not hasattr(loader, "dataset") and not notices
    loader.dataset = loader._loader.dataset
    assert loader.dataset == [1]


def test_a_loader_leaves_the_step_to_a_step_trace():
    xp.set_tracer_marked_step(False)
    for _ in pl.MpDeviceLoader([torch.ones(1)] * 3, xm.xla_device()):
        with xp.StepTrace("step"):
            pass
    assert met.counter_value("MarkStep") == 1 + 3 + 1


def test_a_block_that_raises_still_ends_its_step():
    with pytest.raises(KeyError), torch_xla.step():
        raise KeyError
    assert met.counter_value("MarkStep") == 2


def test_a_callback_hears_of_a_tensor_that_a_step_has_taken():
    x, seen = pending(), []
    with pytest.raises(RuntimeError, match="not DeviceData"):
        callback.on_ready_event(x)
    torch_xla.sync()
    callback.on_ready_callback(x, seen.append)
    assert callback.on_ready_event(x).wait(60) and seen[0] is x
