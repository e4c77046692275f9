"""A world of one: its collectives, its process group, its launchers and ZeRO-1."""

import copy
import io
import pickle
import textwrap

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
from support import command
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel as FSDP
from torch_xla.distributed.xla_backend import ProcessGroupXla
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer
from xla_api.common import assert_same_parameters, executions

VALUES = [[1.0, 2.0], [3.0, 4.0]]


@pytest.fixture
def x():
    return torch.tensor(VALUES).to("xla")


def test_collectives_of_one_worker_give_new_tensors_of_the_same_values(x):
    results = [
        xm.all_reduce(xm.REDUCE_SUM, x, scale=0.5, groups=[[0]]),
        xm.all_gather(x, dim=1),
        xm.all_gather([x], output=[torch.empty_like(x)], pin_layout=False)[0],
        xm.reduce_scatter("sum", x / 2, scale=2, scatter_dim=0, shard_count=1),
        xm.all_to_all(x, 0, 1, 1),
        xm.collective_permute(x, [[0, 0]]),
    ]
    x.zero_()
    xm.mark_step()
    assert [result.tolist() for result in results] == [VALUES] * 6
    assert xm.all_reduce("max", [x])[0] is x and xm.all_gather(x.cpu()).is_cpu


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda x: xm.all_reduce("mean", x), ValueError, "'mean'"),
        (lambda x: xm.all_reduce("sum", x, groups=[[0, 1]]), ValueError, r"ranks \[0\] once"),
        (lambda x: xm.all_reduce("sum", x, groups=[0]), ValueError, "must be lists"),
        (lambda x: xm.all_gather(x[0, 0]), IndexError, "tensor has no dimensions"),
        (lambda x: xm.all_gather([x]), RuntimeError, "pin_layout=True is not yet supported"),
        (lambda x: xm.all_gather((x,), pin_layout=False), TypeError, "a list of Tensors"),
        (lambda x: xm.all_to_all(x, -1, 0, 1), RuntimeError, "-1 is out-of-bounds"),
        (lambda x: xm.mesh_reduce("tag", x.cpu().numpy(), list), pickle.UnpicklingError, "Weights only"),
        (lambda x: xm.xla_device_hw("xla"), RuntimeError, "Invalid device format"),
        (lambda x: nn.utils.clip_grad_norm_(x, 1, foreach=True), RuntimeError, "foreach=True"),
        (lambda x: torch_xla.manual_seed(-1), TypeError, "the seed is -1"),
        (lambda x: torch_xla.sync(reset_scope=False), TypeError, "reset_scope"),
        (lambda x: FSDP(nn.ModuleList()), RuntimeError, "must define a `forward`"),
        (lambda x: FSDP(nn.Linear(1, 1).half()), TypeError, "only fp32 parameters"),
        (lambda x: xm.all_gather(x.cpu(), pin_layout=False), RuntimeError, "not an XLA tensor"),
        (lambda x: xm.all_gather(x, dim=2), IndexError, "out of range"),
        (lambda x: xm.reduce_scatter("sum", x, 1, 0, 2), ValueError, "shard_count"),
        (lambda x: xm.collective_broadcast([x], 1), ValueError, "root_ordinal"),
        (lambda x: xm.rendezvous("tag", "text"), TypeError, "must be bytes"),
        (lambda x: xm.rendezvous("tag", replicas=[1]), ValueError, "Only global rendezvous"),
        (lambda x: xmp.spawn(print, nprocs=8), ValueError, r"Unsupported nprocs \(8\)"),
        (lambda x: xmp.spawn(print), RuntimeError, "Runtime is already initialized"),
    ],
)
@pytest.mark.filterwarnings("ignore:Neuron 2.24 does not support FSDP")
def test_bad_arguments_are_named(x, call, kind, text):
    with pytest.raises(kind, match=text):
        call(x)


def test_a_rendezvous_marks_a_step(x):
    doubled = x * 2
    assert xm.rendezvous("tag", b"mine") == [b"mine"] and executions() == 1
    (gathered,) = xm.mesh_reduce("tag", {"doubled": doubled}, list)
    assert gathered["doubled"].is_cpu and gathered["doubled"][1, 1] == 8


def test_optimizer_step_marks_a_step_only_with_a_barrier(x):
    x.requires_grad_().grad = torch.ones(2, 2).to("xla")
    optimizer = torch.optim.SGD([x], lr=0.5)
    assert xm.optimizer_step(optimizer, optimizer_args={"closure": lambda: 7}) == 7 and executions() == 0
    xm.optimizer_step(optimizer, barrier=True)
    assert executions() == 1 and x[0].tolist() == [0.0, 1.0]


@pytest.fixture
def process_group():
    dist.init_process_group("xla", init_method="xla://")
    yield
    dist.destroy_process_group()


def test_the_process_group_serves_torch_distributed(x, process_group):
    assert isinstance(dist.group.WORLD, ProcessGroupXla) and dist.get_backend() == "xla"
    outputs = [torch.zeros_like(x) for _ in range(5)]
    assert dist.all_reduce(x, async_op=True).wait()
    dist.broadcast(x, 0)
    dist.all_gather(outputs[:1], x)
    dist.all_gather(outputs[1:2], x, async_op=True).wait()
    dist.reduce_scatter(outputs[2], [x])
    dist.reduce_scatter_single(outputs[3], x, dist.ReduceOp.MAX)
    dist.all_to_all_single(outputs[4], x)
    dist.barrier()
    assert executions() == 0
    xm.mark_step()
    assert [output.tolist() for output in outputs] == [VALUES] * 5
    group = dist.new_group([0], pg_options={"xla_pg_options": {"mesh": [[0]]}})
    assert group._mesh == [[0]] and dist.get_world_size(group) == 1


def test_the_process_group_lacks_what_the_devices_does(x, process_group):
    with pytest.raises(ValueError, match="Invalid reduce op"):
        dist.all_reduce(x, dist.ReduceOp.AVG)
    with pytest.raises(NotImplementedError, match="has no reduce"):
        dist.reduce(x, 0)
    with pytest.raises(RuntimeError, match="output with shape"):
        dist.all_gather_single(x.clone(), x)
    with pytest.raises(AssertionError, match="split_sizes"):
        dist.all_to_all_single(x.clone(), x, [2], [2])
    with pytest.raises(TypeError, match="use_local_synchronization"):
        dist.new_group([0], use_local_synchronization=True)


SCRIPT = """
    import os, torch, torch.distributed as dist
    import torch_xla, torch_xla.core.xla_model as xm, torch_xla.distributed.xla_backend
    import torch_xla.distributed.xla_multiprocessing as xmp

    def work(index, parent, model):
        dist.init_process_group("xla", **({} if "RANK" in os.environ else {"init_method": "xla://"}))
        model = model.to(torch_xla.device())
        model(torch.ones(1, 2).to("xla")).sum().backward()
        xm.optimizer_step(torch.optim.SGD(model.parameters(), lr=0.5), barrier=True)
        xm.master_print("RESULT", index, dist.get_world_size(), os.getpid() == parent, model.weight.tolist())
        raise KeyError("from the worker")

    if __name__ == "__main__":
        model = torch.nn.Linear(2, 1)
        torch.nn.init.ones_(model.weight)
        try:
            torch_xla.launch(work, (os.getpid(), xmp.MpModelWrapper(model)))
        except KeyError as error:
            print("CAUGHT", error)
"""


@pytest.mark.parametrize(
    ("launcher", "is_same_process"),
    [(["python"], False), (["torchrun", "--nproc_per_node=1", "--local-addr=127.0.0.1"], True)],
)
def test_a_job_of_one_worker_is_launched(launcher, is_same_process, tmp_path):
    (tmp_path / "job.py").write_text(textwrap.dedent(SCRIPT))
    result = command(*launcher, "job.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert f"RESULT 0 1 {is_same_process} [[0.5, 0.5]]\n" in result.stdout
    assert "CAUGHT 'from the worker'" in result.stdout


def steps(model, optimizer, batches, clip=None):
    for batch in batches:
        optimizer.zero_grad()
        for half in batch.to(model.weight.device, model.weight.dtype).chunk(2):
            model(half).square().sum().backward()
        norm = clip and nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.5
        xm.mark_step()
    return norm


@pytest.mark.parametrize("options", [{}, {"use_grad_acc_hook": True, "save_master_weights": True}])
def test_zero_1_is_the_wrapped_optimizer_with_clipping_and_resumes(options):
    reference, batches = nn.Linear(4, 3), torch.randn(4, 6, 4)
    model = copy.deepcopy(reference).to("xla")
    norm = steps(reference, torch.optim.SGD(reference.parameters(), 0.3, 0.9), batches, clip=1.0)

    def zero(model, **more):
        return ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, lr=0.3, momentum=0.9, **options, **more
        )

    optimizer, stream = zero(model), io.BytesIO()
    steps(model, optimizer, batches[:2])
    xm.save([model.state_dict(), optimizer.state_dict()], stream)
    model = nn.Linear(4, 3).to("xla")
    optimizer = zero(model, lazy_init=True)
    for owner, state in zip((model, optimizer), torch.load(io.BytesIO(stream.getvalue())), strict=True):
        owner.load_state_dict(state)
    steps(model, optimizer, batches[2:])
    assert_same_parameters(model, reference)
    torch.testing.assert_close(optimizer.grad_norm.cpu(), norm)


def test_zero_1_keeps_updates_that_bf16_would_lose():
    weight = torch.ones(1, dtype=torch.bfloat16).to("xla").requires_grad_()
    optimizer = ZeroRedundancyOptimizer([weight], torch.optim.SGD, grad_clipping=False, lr=2**-10)
    weight.grad = -torch.ones_like(weight)
    for _ in range(16):
        optimizer.step()
        xm.mark_step()
    assert weight.item() == 1 + 2**-6
