"""Checks that every rank of one job makes in turn. Each that passes leaves a file of its name."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from networks import Block, Network, batch, reference
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import neuronx_distributed as nxd
import torch_xla
import torch_xla.debug.metrics as met
from localneuron import errors
from localneuron.libraries.nxd.random import ParallelDropout
from neuronx_distributed import parallel_layers
from neuronx_distributed.kernels.ring_attention_kernel import nki_ring_attn_func
from neuronx_distributed.modules import moe
from neuronx_distributed.modules.lora import LoraConfig
from neuronx_distributed.modules.qkv_linear import GQAQKVColumnParallelLinear
from neuronx_distributed.optimizer import convert_zero_checkpoints
from neuronx_distributed.parallel_layers import ColumnParallelLinear, ParallelEmbedding, RowParallelLinear
from neuronx_distributed.parallel_layers import parallel_state as state
from neuronx_distributed.parallel_layers.grads import allreduce_sequence_parallel_gradients
from neuronx_distributed.parallel_layers.layers import (
    InputChannelParallelConv2d,
    OutputChannelParallelConv2d,
    create_local_weight,
)
from neuronx_distributed.parallel_layers.pad import pad_model
from neuronx_distributed.pipeline import NxDPPModel
from neuronx_distributed.utils import cpu_mode, get_device, mark_step

CLOSE = {"rtol": 2e-4, "atol": 2e-5}


def configured(tensor=1, pipeline=1, chunks=1, zero=False, **more):
    state.destroy_model_parallel()
    stages = {
        "transformer_layer_cls": Block,
        "num_microbatches": 4,
        "virtual_pipeline_size": chunks,
        "auto_partition": True,
        "autowrap_modules": [parallel_layers.mappings],
        "output_loss_value_spec": (True, False),
    }
    clipping = {"zero_one_enabled": zero, "max_grad_norm": 0.25}
    return nxd.neuronx_distributed_config(tensor, pipeline, stages, clipping, sequence_parallel=True, **more)


def prepared(config):
    model = nxd.initialize_parallel_model(config, Network)
    return model, nxd.initialize_parallel_optimizer(
        config, torch.optim.AdamW, model.parameters(), lr=0.01, eps=1e-4
    )


def everyones(value):
    return torch_xla.core.xla_model.mesh_reduce("values", value, list) if not cpu_mode() else gathered(value)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def step(model, optimizer, number):
    """The whole job's loss, and the gradient norm."""
    rank, size = state.get_data_parallel_rank(), state.get_data_parallel_size()
    loss = model.run_train(
        **{name: x.chunk(size)[rank].to(get_device()) for name, x in batch(number).items()}
    )
    optimizer.step()
    optimizer.zero_grad()
    mark_step()
    is_last = state.get_pipeline_model_parallel_rank() == state.get_pipeline_model_parallel_size() - 1
    assert (loss is not None) == is_last
    losses = [each for each in everyones(loss.item() if is_last else None) if each is not None]
    return sum(losses) / len(losses), optimizer.grad_norm.item()


def follows_one_process(folder, **degrees):
    """Also after it is saved, and loaded into a new model and optimizer."""
    config = configured(**degrees)
    model, optimizer = prepared(config)
    history = [step(model, optimizer, number) for number in range(2)]
    nxd.save_checkpoint(
        folder, "two", model, optimizer, user_content={"step": 2}, use_xser=degrees.get("zero")
    )
    model, optimizer = prepared(config)
    assert nxd.load_checkpoint(folder, model=model, optimizer=optimizer) == {"step": 2}
    history += [step(model, optimizer, number) for number in range(2, 4)]
    assert_close(history, reference(4)[0], **CLOSE)
    return model, optimizer


def tensor_and_sequence(folder):
    model, _ = follows_one_process(folder, tensor=2, activation_checkpoint_config="full")
    weight = model.get_parameter("layers.0.up.weight")
    assert (len(weight), weight.tensor_model_parallel, weight.partition_dim, weight.partition_stride) == (
        16,
        True,
        0,
        2,
    )
    with pytest.raises(ValueError, match="degrees 2 and 1, and the job has 1 and 1"):
        nxd.load_checkpoint(folder, model=prepared(configured())[0])


def one_forward_one_backward(folder):
    model, optimizer = follows_one_process(folder, pipeline=2)
    held = {name.split(".")[1] for name, _ in model.named_parameters() if name.startswith("layers")}
    assert held == [{"0", "1"}, {"2", "3"}][state.get_pipeline_model_parallel_rank()]
    compiled = met.metric_data("CompileTime")
    step(model, optimizer, 4)
    assert cpu_mode() or met.metric_data("CompileTime")[0] == compiled[0]
    with pytest.raises(ValueError, match="cannot be split into 4 microbatches"):
        model.run_train(**{name: x[:3] for name, x in batch(0).items()})


def interleaved(folder):
    model, _ = follows_one_process(
        folder, pipeline=2, chunks=2, zero=True, activation_checkpoint_config=Block
    )
    held = {name.split(".")[1] for name, _ in model.named_parameters() if name.startswith("layers")}
    assert held == [{"0", "2"}, {"1", "3"}][state.get_pipeline_model_parallel_rank()]


def zero_one(folder):
    """Its state then moves to a job of one replica."""
    _, optimizer = follows_one_process(folder, zero=True)
    assert len(optimizer.state_dict()["base_state"][0]["exp_avg"]) == 12 // dist.get_world_size()
    if dist.get_rank() == 0:
        convert_zero_checkpoints.main(
            [f"--input_dir={folder}/two", f"--output_dir={folder}/full", "--convert_to_full"]
        )
        words = [
            f"--input_dir={folder}/full",
            f"--output_dir={folder}/three",
            "--convert_to_sharded",
            "--dp_size=5",
        ]
        convert_zero_checkpoints.main(words)
        parts = [
            torch.load(path)["base_state"][0]["exp_avg"] for path in sorted(folder.glob("three/optim/*.pt"))
        ]
        whole = torch.load(folder / "full/optim/full_tp_rank_00_pp_rank_00.pt")["base_state"][0]["exp_avg"]
        assert_close(torch.cat(parts), functional.pad(whole, (0, 0, 0, 3)))
        words[1:] = (
            f"--output_dir={folder}/again",
            "--convert_to_sharded",
            f"--dp_size={dist.get_world_size()}",
        )
        convert_zero_checkpoints.main(words)
    everyones(None)
    model, optimizer = prepared(configured(zero=True))
    with pytest.raises(ValueError, match="has 5 replicas"):
        nxd.load_checkpoint(folder, "three", optimizer=optimizer)
    nxd.load_checkpoint(folder, "again", model, optimizer)
    assert_close([step(model, optimizer, number) for number in (2, 3)], reference(4)[0][2:], **CLOSE)


def all_three(folder):
    follows_one_process(folder, tensor=2, pipeline=2, zero=True)


def four_interleaved_stages(folder):
    state.destroy_model_parallel()
    state.initialize_model_parallel(1, 4)
    plain, options = Network(False, 8), {"auto_partition": True, "broadcast_and_average_loss": True}
    model = NxDPPModel(Network(layers=8), Block, 8, 2, **options)
    for number in range(2):  # Gradients accumulate.
        expected = plain(**batch(number))[0]
        expected.backward()
        assert_close(model.run_train(**batch(number)), expected, **CLOSE)
    for name, weight in model.local_named_parameters():
        assert_close(weight.grad.cpu(), plain.get_parameter(name).grad, **CLOSE)


def split_context(folder):
    """Each rank has half of the tokens, and the step averages their gradients."""
    config = configured(context_parallel_size=2)
    plain, model = ((torch.manual_seed(0), nn.Embedding(12, 3))[1] for _ in "ab")
    model = nxd.initialize_parallel_model(config, lambda: model)
    config["optimizer_config"]["grad_clipping"] = False
    optimizer = nxd.initialize_parallel_optimizer(config, torch.optim.SGD, model.parameters(), lr=1)
    own = nxd.utils.batch_utils.get_batch_on_this_context_parallel_rank(batch(0))["input_ids"]
    model(own.to(get_device())).square().mean().backward()
    optimizer.step()
    plain(batch(0)["input_ids"]).square().mean().backward()
    assert own.shape == (8, 2) and state.get_data_parallel_size() == 1
    assert_close(model.weight.cpu(), plain.weight - plain.weight.grad, **CLOSE)


def whole_gradients(parallel, plain):
    """Each rank's gradients are its shards of those of the plain module, whose parameters lie in order."""
    mark_step()
    for own, whole in zip(parallel.parameters(), plain, strict=True):
        expected = whole.grad
        if getattr(own, "tensor_model_parallel", False):
            dim = own.partition_dim
            expected = create_local_weight(expected, dim, own.shape[dim], own.partition_stride)
        assert_close(own.grad.cpu(), expected, **CLOSE)


def mixed_token_by_token(x, router, up, down, capacity):
    shares, chosen = (x @ router.T).softmax(-1).topk(2)
    rows, taken = [], [0] * 4
    for token, its_shares, its_experts in zip(x, shares, chosen.tolist(), strict=True):
        rows.append(0 * token)
        for expert in its_experts:
            taken[expert] += 1
        kept = [pair for pair in zip(its_shares, its_experts, strict=True) if taken[pair[1]] <= capacity]
        total = sum(share for share, _ in kept)  # NxD normalizes after it has dropped tokens.
        for share, expert in kept:
            gate, value = (token @ up[expert]).chunk(2)
            rows[-1] = rows[-1] + share / total * (functional.silu(gate) * value) @ down[expert]
    return torch.stack(rows)


def experts(folder):
    """With all the tokens, and with a split sequence and experts that drop some."""

    def made(degree, is_split, factor):
        state.destroy_model_parallel()
        state.initialize_model_parallel(degree)
        torch.manual_seed(0)
        mlps = moe.ExpertMLPs(4, 2, 3, 6, "silu", True, factor, normalize_top_k_affinities=True)
        return moe.MoE(moe.RouterTopK(4, 2, 3, is_split), mlps, None, is_split, return_router_logits=True)

    for is_split, factor, capacity in ((False, None, 8), (True, 0.75, 3)):
        weights, layer = list(made(1, False, factor).parameters()), made(2, is_split, factor)
        parallel_layers.move_model_to_device(layer, get_device())
        x = torch.randn(4, 2, 3, requires_grad=True)
        expected = mixed_token_by_token(x.flatten(0, 1), *weights, capacity).view(x.shape)
        rows = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2) if is_split else slice(None)
        own = x.detach()[rows].to(get_device()).requires_grad_()
        result, logits = layer(own)
        torch.autograd.backward([expected.sin().sum(), result.sin().sum()])
        allreduce_sequence_parallel_gradients(torch.optim.SGD(layer.parameters()))
        whole_gradients(layer, weights)
        assert_close([result.cpu(), own.grad.cpu()], [expected[rows], x.grad[rows]], **CLOSE)
        assert logits.shape == (8, 4)


class Mixed(nn.Module):
    """A dense layer, and then experts that drop some tokens."""

    def __init__(self, factor=0.75, shuffled=1):
        super().__init__()
        torch.manual_seed(0)
        self.dense, self.is_split = nn.Linear(3, 3), state.get_tensor_model_parallel_size() > 1
        mlps = moe.ExpertMLPs(4, 2, 3, 6, "silu", True, factor, normalize_top_k_affinities=True)
        options = {"token_shuffle_group_size": shuffled, "token_shuffle_seed": 5}
        self.mixture = moe.MoE(moe.RouterTopK(4, 2, 3), mlps, None, self.is_split, **options)

    def forward(self, x):
        x = self.dense(x)
        if not self.is_split:
            return self.mixture(x)[0].sin().mean()
        (y,) = self.mixture(parallel_layers.mappings.scatter_to_sequence_parallel_region(x))
        return parallel_layers.mappings.gather_from_sequence_parallel_region(y, 0, False).sin().mean()


def tokens_of(replica, number):
    return torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(10 * number + replica))


def mixed_reference(replicas, steps):
    """Each step's gradient norm in one process, and then the weights."""
    configured()
    weights, norms = list(Mixed().parameters()), []
    optimizer = torch.optim.SGD(weights, 1, 0.5)
    for number in range(steps):
        for replica in range(replicas):
            x = functional.linear(tokens_of(replica, number), *weights[:2]).flatten(0, 1)
            (mixed_token_by_token(x, *weights[2:], 3).sin().mean() / replicas).backward()
        norms.append(nn.utils.clip_grad_norm_(weights, 0.02).item())
        optimizer.step(), optimizer.zero_grad()
    return norms, weights


def mixed_job(tensor=1, zero=True, degree=2):
    config = configured(tensor, zero=zero, expert_parallel_size=degree)
    config["optimizer_config"]["max_grad_norm"] = 0.02
    model = nxd.initialize_parallel_model(config, Mixed)
    options = {"lr": 1, "momentum": 0.5} | ({"max_norm": 0.02} if zero else {})
    return model, nxd.initialize_parallel_optimizer(config, torch.optim.SGD, model.parameters(), **options)


def mixed_step(model, optimizer, number):
    model.run_train(tokens_of(state.get_data_parallel_rank(), number).to(get_device()))
    optimizer.step(), optimizer.zero_grad(), mark_step()
    return optimizer.grad_norm.item()


def has_own_part_of(model, weights):
    for own, whole in zip(model.parameters(), weights, strict=True):
        if getattr(own, "expert_model_parallel", False):
            dim, whole = own.partition_dim, whole.chunk(2)[state.get_expert_model_parallel_rank()]
            whole = create_local_weight(whole, dim, own.shape[dim], own.partition_stride)
        assert_close(own.cpu(), whole, **CLOSE)


def expert_parallel(folder, tensor=1):
    """Each rank holds half of the experts, and the job follows one process across a checkpoint."""
    norms, weights = mixed_reference(dist.get_world_size() // tensor, 3)
    for zero, tag in ((False, "plain"), (True, "zero")):
        job = mixed_job(tensor, zero)
        found = [mixed_step(*job, number) for number in range(2)]
        nxd.save_checkpoint(folder, tag, *job, use_xser=not zero)
        nxd.load_checkpoint(folder, tag, *(job := mixed_job(tensor, zero)))
        assert_close([*found, mixed_step(*job, 2)], norms, **CLOSE)
        has_own_part_of(job[0], weights)
    assert (folder / "zero/model/dp_rank_00_ep_rank_01_tp_rank_00_pp_rank_00.pt").exists()
    if dist.get_rank() == 0:  # Merged and sharded again, the state is what it was.
        convert = convert_zero_checkpoints.main
        convert([f"--input_dir={folder}/zero", f"--output_dir={folder}/full", "--convert_to_full"])
        size = f"--dp_size={state.get_data_parallel_size()}"
        convert([f"--input_dir={folder}/full", f"--output_dir={folder}/again", "--convert_to_sharded", size])
    everyones(None)
    nxd.load_checkpoint(folder, "again", *job)
    mixed_step(*job, 2), has_own_part_of(job[0], weights)
    with pytest.warns(errors.DeviceWarning, match="lacks most of the experts"):
        parallel_layers.save({"model": job[0].state_dict()}, folder / "untagged")
    parallel_layers.load(folder / "untagged", fresh := mixed_job(tensor)[0])
    has_own_part_of(fresh, weights)
    with pytest.raises(NotImplementedError, match="not supported without capacity factor"):
        Mixed(2).to(get_device())(tokens_of(0, 0).to(get_device()))
    with pytest.raises(ValueError, match="expert-parallel degree of 2, and the job has 1"):
        nxd.load_checkpoint(folder, "zero", mixed_job(tensor, degree=1)[0])
    with pytest.raises(RuntimeError, match="not divisible by expert_model_parallel_size"):
        configured(expert_parallel_size=3)


def experts_and_tensors(folder):
    expert_parallel(folder, tensor=2)


def stored_experts(folder):
    """The golden checkpoint is what `expert_parallel` saves on two ranks."""
    norms, weights = mixed_reference(2, 3)
    nxd.load_checkpoint(
        Path(__file__).parents[1] / "golden/nxd_checkpoint_3_experts", None, *(job := mixed_job())
    )
    assert_close(mixed_step(*job, 2), norms[2], **CLOSE)
    has_own_part_of(job[0], weights)


def shuffled_tokens(folder):
    """The experts drop the last of the tokens that each rank is dealt, and all tokens find their way back."""
    configured()
    weights, layer = list(Mixed().mixture.parameters()), Mixed(shuffled=2).mixture
    parallel_layers.move_model_to_device(layer, get_device())
    own = tokens_of(dist.get_rank(), 0).to(get_device()).requires_grad_()
    (result,) = layer(own)
    result.sin().sum().backward(), mark_step()
    orders = everyones(layer.shuffle_permutation.tolist())
    x, expected = (
        torch.stack([tokens_of(rank, 0).flatten(0, 1) for rank in range(2)]).requires_grad_(),
        torch.zeros(2, 8, 3),
    )
    for holder in range(2):
        dealt = [0] * 4 + [1] * 4, [token for order in orders for token in order[4 * holder :][:4]]
        expected[dealt] = mixed_token_by_token(x[dealt], *weights, 3)
    expected.sin().sum().backward()
    assert orders[0] != sorted(orders[0])
    assert_close(
        [result.cpu().view(8, 3), own.grad.cpu().view(8, 3)],
        [expected[dist.get_rank()], x.grad[dist.get_rank()]],
        **CLOSE,
    )


def own_sharding_groups(folder):
    """Gradients are averaged, and clipped, within each group alone."""
    configured()
    size = dist.get_world_size() // 2
    weight = nn.Parameter(torch.zeros(4, device=get_device()))
    groups = [list(range(size)), list(range(size, 2 * size))]
    optimizer = nxd.optimizer.NeuronZero1Optimizer(
        [weight], torch.optim.SGD, lr=1, max_norm=99, sharding_groups=groups
    )
    (weight.sum() * (dist.get_rank() + 1)).backward()
    optimizer.step(), mark_step()
    mean = 1 + sum(groups[dist.get_rank() // size]) / size
    assert weight.tolist() == [-mean] * 4 and optimizer.grad_norm.item() == pytest.approx(2 * mean)


def resharded_on_load(folder):
    """`use_zero1_dcp` loads the state of five replicas."""
    job = prepared(configured(zero=True))
    step(*job, 0)
    with pytest.raises(AssertionError, match="only use DCP for async"):
        nxd.save_checkpoint(folder, "one", *job, use_zero1_dcp=True)
    nxd.save_checkpoint(folder, "one", *job, async_save=True, use_zero1_dcp=True)
    if dist.get_rank() == 0:
        folders = f"--input_dir={folder}/one", f"--output_dir={folder}/five"
        convert_zero_checkpoints.main([*folders, "--convert_to_sharded", "--dp_size=5"])
    everyones(None)
    with pytest.warns(errors.DeviceWarning, match="NxD cannot load"):
        nxd.load_checkpoint(folder, "five", *(job := prepared(configured(zero=True))), use_zero1_dcp=True)
    assert_close([step(*job, number) for number in (1, 2)], reference(3)[0][1:], **CLOSE)


def sequence_first_embedding(folder):
    state.destroy_model_parallel()
    state.initialize_model_parallel(2)
    torch.manual_seed(0)
    table, ids = ParallelEmbedding(8, 3, sequence_parallel_enabled=True), torch.arange(8).view(2, 4)
    torch.manual_seed(0)
    expected = nn.Embedding(8, 3)(ids).transpose(0, 1).chunk(2)[dist.get_rank()]
    assert_close(table(ids), expected)


def convolutions(folder):
    state.destroy_model_parallel()
    state.initialize_model_parallel(2)
    torch.manual_seed(0)
    plain = nn.Sequential(
        nn.Conv2d(2, 4, 3, 2, 1), nn.Conv2d(4, 2, (1, 2)), nn.Conv2d(2, 2, 1), nn.Conv2d(2, 3, 1)
    )
    torch.manual_seed(0)
    parallel = nn.Sequential(
        OutputChannelParallelConv2d(2, 4, 3, 2, 1, gather_output=False),
        InputChannelParallelConv2d(4, 2, (1, 2), input_is_parallel=True),
        OutputChannelParallelConv2d(2, 2, 1),
        InputChannelParallelConv2d(2, 3, 1),
    )
    assert parallel[2].bias.shape == (1,)  # As in NxD's checkpoints, although the layer gathers.
    parallel.load_state_dict(parallel.state_dict() | {"2.bias": plain[2].bias})
    parallel_layers.move_model_to_device(parallel, get_device())
    x = torch.randn(2, 2, 5, 5)
    expected, result = plain(x), parallel(x.to(get_device()))
    torch.autograd.backward([expected.sin().sum(), result.sin().sum()])
    whole_gradients(parallel, plain.parameters())
    assert_close(result.cpu(), expected, **CLOSE)


def ring_attention(folder):
    configured(context_parallel_size=2)
    torch.manual_seed(0)
    whole, rank = torch.randn(3, 1, 1, 2048, 3, requires_grad=True), dist.get_rank()
    own = whole.detach().chunk(2, 3)[rank].to(get_device()).requires_grad_()
    expected = functional.scaled_dot_product_attention(*whole, is_causal=True)
    ring = state.get_context_model_parallel_src_tgt_pairs()
    with pytest.raises(NotImplementedError, match="multiples of 1K, got 3"):
        nki_ring_attn_func(*own.mT, rank, ring)
    result = nki_ring_attn_func(*own, rank, ring)
    torch.autograd.backward([expected.sin().sum(), result.sin().sum()])
    mark_step()
    assert_close(
        [result.cpu(), own.grad.cpu()], [expected.chunk(2, 2)[rank], whole.grad.chunk(2, 3)[rank]], **CLOSE
    )


def layers(folder):
    state.destroy_model_parallel()
    state.initialize_model_parallel(2)
    ids, models = torch.tensor([[0, 6, 3], [2, 2, 5]]), []
    for make in (
        lambda: [nn.Embedding(7, 5), nn.Linear(5, 9), nn.Linear(9, 6)],
        lambda: [
            ParallelEmbedding(7, 5, pad=True),
            ColumnParallelLinear(5, 9, pad=True),
            RowParallelLinear(9, 6, pad=True),
        ],
    ):
        torch.manual_seed(1)
        models.append(nn.Sequential(*make()))
    plain, parallel = models
    parallel_layers.move_model_to_device(parallel, get_device())
    with pytest.raises(RuntimeError, match="only supported for inference"):
        parallel(ids.to(get_device()))
    parallel.eval()
    expected = functional.cross_entropy(plain(ids).mT, ids % 6)
    logits = parallel_layers.scatter_to_tensor_model_parallel_region(parallel(ids.to(get_device())))
    loss = parallel_layers.parallel_cross_entropy(logits, (ids % 6).to(get_device())).mean()
    with pytest.warns(UserWarning, match="each tensor-parallel rank another loss"):
        smoothed = parallel_layers.parallel_cross_entropy(logits, (ids % 6).to(get_device()), 0.2).mean()
    own = plain(ids).log_softmax(-1).chunk(2, -1)[dist.get_rank()].mean()
    assert_close(
        smoothed.cpu(), 0.7 * expected - 0.3 * own, **CLOSE
    )  # 0.2 times 3 / 2, for 3 classes on a rank.
    torch.autograd.backward([expected, loss])
    norms = [parallel_layers.clip_grad_norm(parallel.parameters(), 9, order) for order in (2, "inf")]
    mark_step()
    assert_close(loss.cpu(), expected, **CLOSE)
    assert_close(
        [x.cpu() for x in norms], [nn.utils.clip_grad_norm_(plain.parameters(), 9, n) for n in (2, "inf")]
    )

    parallel_layers.save({"model": parallel.state_dict(), "epoch": 3}, folder)
    parallel_layers.save({"model": parallel.state_dict(), "epoch": 4}, folder)
    assert parallel_layers.load(folder, parallel)["epoch"] == 4
    plain[2].reset_parameters()
    torch.save({"model": plain.state_dict()}, file := folder / f"whole{dist.get_rank()}.pt")
    parallel_layers.load(file, parallel, sharded=False)
    assert_close(parallel(ids.to(get_device())).cpu(), plain(ids), **CLOSE)

    torch.manual_seed(2)
    pair = nn.Sequential(
        ColumnParallelLinear(4, 6, gather_output=False), RowParallelLinear(6, 4, input_is_parallel=True)
    )
    torch.manual_seed(2)
    x, plain = torch.ones(1, 4), nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4))
    assert len(pad_model(pair, 2, n_heads=3)[0].weight) == 4
    assert_close(pair.to(get_device())(x.to(get_device())).cpu(), plain(x), **CLOSE)


def unsummed_sequence(folder):
    model, optimizer = prepared(configured(tensor=2) | {"sequence_parallel": False})
    with pytest.warns(UserWarning, match="sequence-parallel parameters are not summed"):
        step(model, optimizer, 0)


def dropout(folder):
    """Ranks share the mask of a tensor that they all hold, and each draws its own for one that is split."""
    configured(tensor=2)
    parallel_layers.random.model_parallel_xla_manual_seed(5)
    x = torch.ones(400, device=get_device())
    whole, split = (everyones(ParallelDropout(0.25, is_split)(x).cpu()) for is_split in (False, True))
    assert torch.equal(*whole) and not torch.equal(*split)
    assert float((split[0] == 0).float().mean()) == pytest.approx(0.25, abs=0.08)


def changed_shapes(folder):
    model, optimizer = prepared(configured(pipeline=2))
    step(model, optimizer, 0)
    with errors.witnessing() as notices:
        model.run_train(**{name: torch.cat([x, x]) for name, x in batch(0).items()})
    assert {each.kind for each in notices} == (set() if dist.get_rank() else {"device-fault"})


def copied_keys(folder):
    """Two query heads, one on each rank, read one key-value head. A norm counts both of its copies."""
    state.destroy_model_parallel()
    state.initialize_model_parallel(2)
    for is_fused in (True, False):
        torch.manual_seed(3)
        plain = [nn.Linear(4, size, bias=False) for size in (6, 3, 3)]
        torch.manual_seed(3)
        layer = GQAQKVColumnParallelLinear(4, [6, 3], False, False, kv_size_multiplier=2, fuse_qkv=is_fused)
        parallel_layers.move_model_to_device(layer, get_device())
        x = torch.rand(2, 4, requires_grad=True)
        own = x.detach().to(get_device()).requires_grad_()
        q, k, v = (each(x) for each in plain)
        (q.view(2, 2, 3) * (k * v.exp())[:, None]).sum().backward()
        q, k, v = layer(own)
        (q * k * v.exp()).sum().backward()
        norm = parallel_layers.clip_grad_norm(layer.parameters(), 1e9)
        mark_step()
        assert_close(own.grad.cpu(), x.grad, **CLOSE)
        assert_close(norm.cpu(), torch.cat([each.weight.grad for each in plain + plain[1:]]).norm(), **CLOSE)


def low_rank(folder):
    """Its merged weights give the adapted model's loss, and so does its adapter when loaded again."""
    adapter = LoraConfig(lora_rank=2, target_modules=["up", "down"])
    model, optimizer = prepared(configured(tensor=2, lora_config=adapter))
    inputs = {name: x.to(get_device()) for name, x in batch(0).items()}
    first, _ = [step(model, optimizer, 0)[0] for _ in range(2)]
    trained = model.run_eval(**inputs).item()
    assert first == pytest.approx(reference(1)[0][0][0], rel=1e-4) and trained < first - 1e-3
    nxd.save_checkpoint(checkpoint_dir_str=folder, tag="adapter", model=model)
    assert all("lora_" in key for key in torch.load(next(folder.glob("adapter/model/*.pt"))))
    adapter.save_lora_base = adapter.merge_lora = True
    nxd.save_checkpoint(folder, "merged", model)
    merged, _ = prepared(configured(tensor=2))
    nxd.load_checkpoint(folder, "merged", merged)
    saved = LoraConfig(load_lora_from_ckpt=True, lora_save_dir=folder, lora_load_tag="adapter")
    again, _ = prepared(configured(tensor=2, lora_config=saved))
    assert [each.run_eval(**inputs).item() for each in (merged, again)] == pytest.approx(
        [trained] * 2, rel=1e-4
    )


def hugging_face(folder):
    import transformers

    state.destroy_model_parallel()
    state.initialize_model_parallel(1, 2)
    sizes = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    llama = transformers.LlamaConfig(intermediate_size=8, **sizes)
    gpt2 = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes)
    for config, cut in ((llama, "model.layers.0"), (gpt2, "transformer.h.0")):
        plain, whole = (
            (torch.manual_seed(0), transformers.AutoModelForCausalLM.from_config(config))[1] for _ in "ab"
        )
        ids = batch(0)["input_ids"]
        inputs = {
            "input_ids": ids,
            "attention_mask": (ids > 0).long().sort(descending=True)[0],
            "labels": ids,
        }
        options = {
            "pipeline_cuts": [cut],
            "input_names": list(inputs),
            "output_loss_value_spec": (True, False),
        }
        model = NxDPPModel(whole, type(whole.get_submodule(cut)), 2, return_mb_loss=True, **options)
        model.move_model_to_device()
        losses = model.run_train(**inputs)
        expected = [plain(**{name: x.chunk(2)[i] for name, x in inputs.items()})[0] for i in range(2)]
        (sum(expected) / 2).backward()
        assert_close(losses, expected if state.get_pipeline_model_parallel_rank() else None, **CLOSE)
        for name, weight in model.local_named_parameters():
            assert_close(weight.grad.cpu(), plain.get_parameter(name).grad, **CLOSE)


def lightning(folder):
    import lightning.pytorch as pl

    from neuronx_distributed import lightning as neuron

    class Module(neuron.NeuronLTModule):
        def get_param_groups_by_weight_decay(self):
            return self.model.parameters()

        def training_step(self, inputs, index):
            loss = self.model(**batch_on_device(self.global_step))[0]
            loss.backward()
            for action in (
                self.optimizers().step,
                self.optimizers().zero_grad,
                self.lr_schedulers().step,
                mark_step,
            ):
                action()
            losses.append(loss.item())
            self.log_dict({"loss": losses[-1], "global_step": float(self.global_step)})

    def batch_on_device(number):
        return {name: x.to(get_device()) for name, x in batch(number).items()}

    losses, config = [], configured(tensor=2, zero=True)
    for steps, resumed in ((2, None), (4, folder / "step=2.ckpt")):
        saver = pl.callbacks.ModelCheckpoint(
            folder, "{step}", "global_step", mode="max", every_n_train_steps=1
        )
        trainer = pl.Trainer(
            strategy=neuron.NeuronXLAStrategy(config),
            plugins=[neuron.NeuronXLAPrecisionPlugin()],
            callbacks=[neuron.NeuronTQDMProgressBar(), saver],
            logger=neuron.NeuronTensorBoardLogger(folder / "logs"),
            max_steps=steps,
            log_every_n_steps=1,
        )
        constant = torch.optim.lr_scheduler.LambdaLR
        options = {"opt_kwargs": {"lr": 0.01, "eps": 1e-4}, "scheduler_args": (lambda _: 1,)}
        module = Module(Network, config, torch.optim.AdamW, constant, **options)
        trainer.fit(module, torch.utils.data.DataLoader(range(9)), ckpt_path=resumed)
    assert_close(losses, [loss for loss, _ in reference(4)[0]], **CLOSE)
    everyones(None)
    assert sorted(path.stem for path in folder.glob("*.ckpt")) == ["step=2", "step=4"] and list(
        folder.rglob("events.*")
    )


def work(rank, folder, names):
    dist.init_process_group("gloo" if cpu_mode() else "xla", "xla://")
    for name in names:
        globals()[name](folder / name)
        (folder / f"{name}.{rank}.passed").touch()


if __name__ == "__main__":
    if "hugging_face" in sys.argv:  # Once, before the fork.
        from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401
    torch_xla.launch(work, (Path(sys.argv[1]), sys.argv[2:]), start_method="fork")
