"""What `byteps.torch` refuses, seen by a lone rank in this process."""

import copy
import os
import pickle

import pytest
import torch

import byteps.torch as bps
from byteps.common import BytePSBasics
from byteps.torch.cross_barrier import CrossBarrier
from byteps.torch.parallel import DistributedDataParallel

MODEL = torch.nn.Linear(2, 2)
X = torch.ones(2, 2)


def sgd():
    return torch.optim.SGD(MODEL.parameters(), 0.1)


@pytest.fixture
def alone(monkeypatch):
    place = {
        "DMLC_NUM_WORKER": "1",
        "DMLC_WORKER_ID": "0",
        "BYTEPS_LOCAL_RANK": "0",
        "BYTEPS_LOCAL_SIZE": "1",
    }
    for name, value in place.items():
        monkeypatch.setenv(name, value)
    bps.init()
    yield
    bps.shutdown()


@pytest.mark.parametrize("call", [bps.rank, bps.size, bps.local_rank, lambda: bps.push_pull(X, name="x")])
def test_before_init(call):
    with pytest.raises(ValueError, match=r"BytePS has not been initialized; use bps.init\(\)."):
        call()


REFUSALS = {
    "must specify a name": (AssertionError, lambda: bps.push_pull(X)),
    "type torch.int16 is not supported": (ValueError, lambda: bps.push_pull(X.short(), name="x")),
    "required to be contiguous": (ValueError, lambda: bps.push_pull(X.T, name="x")),
    "dense tensors only": (ValueError, lambda: bps.push_pull(X.to_sparse(), name="x")),
    "on meta are not supported": (ValueError, lambda: bps.push_pull(X.to("meta"), name="x")),
    "Expected a tensor": (ValueError, lambda: bps.push_pull([1], name="x")),
    "name must be a string": (ValueError, lambda: bps.push_pull(X, name=3)),
    "priority must be an integer": (ValueError, lambda: bps.push_pull(X, name="x", priority=2**70)),
    "'x' had 4 values of float32": (ValueError, lambda: [bps.push_pull(x, name="x") for x in (X, X[0])]),
    "has been cleared": (ValueError, lambda: bps.poll(-1)),
    "invalid params of type": (ValueError, lambda: bps.broadcast_parameters(MODEL.parameters(), 0)),
    "root_rank must be a rank": (ValueError, lambda: bps.broadcast_object(0, root_rank=1)),
    "LBFGS": (ValueError, lambda: bps.broadcast_optimizer_state(torch.optim.LBFGS(MODEL.parameters()), 0)),
    "sequence of tuples": (ValueError, lambda: bps.DistributedOptimizer(sgd(), MODEL.parameters())),
    "duplicates: w": (
        ValueError,
        lambda: bps.DistributedOptimizer(sgd(), [("w", MODEL.weight), ("w", MODEL.bias)]),
    ),
    "1 or more": (ValueError, lambda: bps.DistributedOptimizer(sgd(), backward_passes_per_step=0)),
    "has no 'kk'": (ValueError, lambda: bps.DistributedOptimizer(sgd(), compression_params={"kk": 1})),
    "topk needs k": (ValueError, lambda: bps.Compression.topk(-1)),
    "exactly one device": (AssertionError, lambda: DistributedDataParallel(MODEL, device_ids=[0, 1])),
    "SGD, Adam and RMSprop": (
        ValueError,
        lambda: CrossBarrier(MODEL, torch.optim.Adagrad(MODEL.parameters())),
    ),
    "still running": (ValueError, lambda: bps.resume(1, 1, 0)),
}


@pytest.mark.parametrize("text", REFUSALS)
def test_an_invalid_call_leaves_the_job_running(alone, text):
    error, call = REFUSALS[text]
    with pytest.raises(error, match=text):
        call()
    assert torch.equal(bps.push_pull(X, name="after"), X)


def test_a_wrapped_optimizer_keeps_its_class(alone):
    inner, steps = sgd(), []
    optimizer = bps.DistributedOptimizer(inner, MODEL.named_parameters())
    assert isinstance(optimizer, torch.optim.SGD) and type(optimizer).__name__ == "SGD"
    assert optimizer.param_groups is inner.param_groups
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups is inner.param_groups and optimizer.state is inner.state
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    optimizer.step()
    assert steps == [1]


def test_a_wrapped_module_can_be_copied(alone):
    wrapped = DistributedDataParallel(MODEL, device_ids=[0])
    for other in (copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        assert torch.equal(other(X), MODEL(X)) and other.module is not MODEL


def test_trivial_calls_and_their_results(alone):
    assert bps.declare("x") == 0 and bps.synchronize(-1) is None
    assert BytePSBasics().get_pushpull_speed() == (0, -5.0) and BytePSBasics().size() == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_knows_its_rank_but_cannot_send(alone):
    if not (child := os.fork()):
        try:
            bps.push_pull(X, name="x")
        except RuntimeError as error:
            os._exit(7 + bps.rank() if "forked" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
