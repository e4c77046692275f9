"""The debug and utility modules, and the layers that need no second rank."""

import copy
import logging
import os
import sys
import threading

import pytest
import torch
from torch import nn

import torch_xla.core.xla_model as xm
import torch_xla.debug.model_comparator as mc
import torch_xla.utils.utils as xu
from torch_xla._internal.neuron_utils import remap_visible_cores
from torch_xla.debug.graph_saver import save_tensors_graph
from torch_xla.distributed.data_parallel import DataParallel
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
from torch_xla.distributed.fsdp.utils import apply_xla_patch_to_nn_linear
from torch_xla.experimental.deprecation import deprecated
from torch_xla.utils.checkpoint_tagger import CheckpointTagger
from torch_xla.utils.keyd_queue import KeydQueue, Queue
from xla_api.common import assert_same_parameters, executions


def test_the_comparator_names_the_elements_that_differ_between_runs(tmp_path):
    for run, last in (("cpu", 4.0), ("xla", 4.5)):
        mc.configure(str(tmp_path / run))
        mc.save("same", torch.ones(2).to(run))
        mc.save("hidden", torch.tensor([[1.0, 2.0], [3.0, last]]).to(run), step=3)
    mc.configure(None)
    expected = 'Changes in saved tensor "hidden" with id=0 at step=3\n  [1, 1]: 4.0 vs. 4.5\terror=0.5\n'
    assert mc.compare(tmp_path / "cpu", tmp_path / "xla") == expected
    assert mc.compare(tmp_path / "cpu", tmp_path / "xla", atol=1) == ""


def test_a_pending_graph_is_shown_and_not_executed(tmp_path, monkeypatch):
    y = torch.ones(2).to("xla").tanh()
    monkeypatch.setenv("SAVE_GRAPH_FMT", "hlo")
    save_tensors_graph(tmp_path, "y", [y])
    assert "f32[2]{0} tanh(f32[2]{0} %" in (tmp_path / f"y-{threading.get_ident()}-0.hlo").read_text()
    assert "stablehlo.tanh" in xm.get_stablehlo() and executions() == 0
    xm.mark_step()
    assert executions() == 1


def test_data_parallel_trains_a_copy_as_a_plain_loop_does():
    def loop(model, batches, device, context):
        optimizer = context.getattr_or("optimizer", lambda: torch.optim.SGD(model.parameters(), 0.1, 0.9))
        for x, y in batches:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        return device

    model, batches = nn.Linear(3, 3), list(xu.FnDataGenerator(torch.sin, 4, torch.randn, [3], count=2))
    parallel = DataParallel(model)
    assert parallel(loop, batches) == parallel(loop, batches) == [xm.xla_device()]
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    loop(model, batches * 2, "cpu", type("Context", (), {"getattr_or": lambda *_: optimizer})())
    assert_same_parameters(parallel.models[0], model)


def test_a_patched_linear_layer_has_pytorchs_gradients():
    plain, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2, bias=False)), torch.randn(2, 5, 3)
    patched = apply_xla_patch_to_nn_linear(copy.deepcopy(plain).to("xla"))
    outputs = plain(x), patched(x.to("xla"))
    for output in outputs:
        output.square().sum().backward()
    assert "XLAPatchedLinear" in outputs[1].grad_fn.name()
    xm.mark_step()
    torch.testing.assert_close(*([p.grad.cpu() for p in each.parameters()] for each in (patched, plain)))


@pytest.mark.filterwarnings("ignore:Neuron 2.24 does not support FSDP")
def test_fsdp_resets_a_module_from_the_meta_device():
    expected = nn.Linear(3, 2)(torch.ones(3))
    torch.manual_seed(0)
    model = XlaFullyShardedDataParallel(nn.Linear(3, 2, device="meta"))
    torch.testing.assert_close(model(torch.ones(3).to("xla")).cpu(), expected)


def test_a_data_wrapper_says_which_tensors_move():
    class Pair(xu.DataWrapper):
        def __init__(self, moved, kept):
            self.moved, self.kept = moved, kept

        def get_tensors(self):
            return [self.moved]

        def from_tensors(self, tensors):
            return Pair(tensors[0], self.kept)

    pair = xm.send_cpu_data_to_device(Pair(torch.ones(1), torch.ones(1)), xm.xla_device())
    assert pair.moved.is_xla and pair.kept.is_cpu


def test_small_helpers(monkeypatch):
    monkeypatch.setenv("FLAG", "true")
    folder, printed = xu.TmpFolder(), []
    path = folder.name
    assert os.path.isdir(path) and xu.check_env_flag("FLAG") and not xu.check_env_flag("UNSET_FLAG")
    del folder
    assert not os.path.exists(path) and xu.timed(lambda: 7, "took ", printed.append) == 7
    assert printed[0].startswith("took ") and xu.parallel_work(2, pow, [2, 3], [2, 2]) == [4, 9]
    assert xu.shape([[1, 2]] * 3) == [3, 2] and xu.flatten_nested_tuple([1, (2, [3])]) == (1, 2, 3)
    with pytest.raises(RuntimeError, match="sharing a view"):
        xm.check_view_sharing([x := torch.ones(2), x[1:]])


def test_a_deprecated_name_logs_once(caplog):
    old = deprecated(sys.modules["math"], abs, "magnitude")
    with caplog.at_level(logging.WARNING):
        assert (old(-1), old(-2)) == (1, 2)
    assert caplog.messages == ["math.magnitude is deprecated. Use builtins.abs instead."]


def test_a_checkpoint_is_removed_when_its_last_tag_moves_on():
    removed = []
    tagger = CheckpointTagger.load_from_json('{"best": "a", "last": "a"}', removed.append)
    tagger.tag("last", "b")
    assert not removed
    tagger.tag("best", "b")
    assert removed == ["a"] and tagger.tags == {"best": "b", "last": "b"}


def test_queues_keep_order_and_let_an_awaited_key_past_the_limit():
    queue, keyed = Queue(1), KeydQueue(1)

    def write():
        for item in "abc":
            queue.put(item)
        queue.close_write()
        keyed.put("first", 1), keyed.put("second", 2)

    threading.Thread(target=write, daemon=True).start()
    assert list(iter(queue.get, None)) == list("abc") and (keyed.get("second"), keyed.get("first")) == (2, 1)


def test_a_worker_gets_its_place_among_the_visible_cores(monkeypatch):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "1,4-5")
    with pytest.raises(ValueError, match="none for worker 0 of 2"):
        remap_visible_cores(0, 2)
    remap_visible_cores(1, 3)
    assert os.environ["NEURON_RT_VISIBLE_CORES"] == "4"
