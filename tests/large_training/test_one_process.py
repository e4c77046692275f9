"""What needs no second rank: shards, schedules, converters and the folder of checkpoints."""

import copy
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.testing import assert_close
from transformers.models.mixtral import modeling_mixtral

import neuronx_distributed as nxd
from large_training.networks import Block, Network
from localneuron.errors import DeviceError
from localneuron.libraries.nxd import sharding
from localneuron.libraries.nxd.parallel_state import recording_as
from localneuron.libraries.nxd.pipeline import schedule
from localneuron.libraries.nxd_training.optimization import Novograd
from neuronx_distributed.modules import moe
from neuronx_distributed.modules.lora import LoraConfig, get_lora_model
from neuronx_distributed.modules.qkv_linear import GQAQKVColumnParallelLinear
from neuronx_distributed.parallel_layers import ColumnParallelLinear, parallel_state, random
from neuronx_distributed.pipeline import NxDPPModel
from neuronx_distributed.pipeline.trace import TorchTracerWrapper
from neuronx_distributed.scripts import checkpoint_converter
from neuronx_distributed.utils.activation_checkpoint import apply_activation_checkpointing
from neuronx_distributed.utils.adamw_fp32_optim_params import AdamW_FP32OptimParams
from neuronx_distributed_training.utils.model_utils import get_param_groups_by_weight_decay


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setenv("NXD_CPU_MODE", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    yield
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def test_one_seed_gives_one_model_at_any_degree():
    whole, models = Network(is_parallel=False).state_dict(), []
    for rank in range(4):
        with recording_as(rank, 4):
            models.append(Network())
    with recording_as(0, 4), torch.device("meta"):
        empty = Network()
    for rank, model in enumerate(models):
        assert_close(sharding.shard_state_dict(empty, whole, rank, 4), model.state_dict())
    assert_close(sharding.merge_state_dicts(empty, [model.state_dict() for model in models]), whole)


@pytest.mark.parametrize(
    ("instance", "heads"), [("trn1.32xlarge", [0, 1, 0, 1]), ("trn2.48xlarge", [0, 0, 1, 1])]
)
def test_replicated_kv_heads_have_the_chips_order(monkeypatch, instance, heads):
    monkeypatch.setenv("LOCALNEURON_INSTANCE", instance)
    with recording_as(0, 4):
        layer = GQAQKVColumnParallelLinear(1, [4, 2], bias=False, kv_size_multiplier=2)
    whole = {"weight_qkv": torch.tensor([9, 9, 9, 9, 0, 1, 0, 1])[:, None]}
    shards = [sharding.shard_state_dict(layer, whole, rank, 4) for rank in range(4)]
    assert [shard["weight_qkv"][1].item() for shard in shards] == heads
    assert_close(sharding.merge_state_dicts(layer, shards), whole)


def test_illegal_degrees_are_named_with_the_legal_ones(alone):
    with recording_as(0, 4), pytest.raises(AssertionError, match=r"(?s)6 is not divisible by 4.*1, 2, 3, 6"):
        ColumnParallelLinear(4, 6)
    parallel_state.destroy_model_parallel()
    with pytest.raises(RuntimeError, match=r"(?s)invalid implied data parallel degree.*one of 1,"):
        parallel_state.initialize_model_parallel(2)
    with pytest.raises(AssertionError, match="initialize_model_parallel"):
        ColumnParallelLinear(4, 6)


@pytest.mark.parametrize("ranks", range(1, 7))
def test_schedules_fill_the_pipeline_and_bound_its_memory(ranks):
    for chunks, microbatches in ((1, 1), (1, 5), (1, 12), (2, ranks), (3, 2 * ranks), (2, 5 * ranks)):
        rounds = schedule.rounds(ranks, chunks, microbatches, True)
        assert len({task for tasks in rounds for task in tasks}) == 2 * ranks * chunks * microbatches
        assert len(rounds) == 2 * (chunks * microbatches + ranks - 1)  # Megatron's bubble.
    held = 0
    for task in (task for tasks in schedule.rounds(ranks, 1, 12, True) for task in tasks if task.stage == 0):
        held += -1 if task.is_backward else 1
        assert held <= ranks


def test_a_model_that_branches_on_values_cannot_be_traced(alone):
    class Branching(Network):
        def forward(self, input_ids, labels):
            return super().forward(input_ids, labels) if input_ids.sum() else None

    with pytest.raises(RuntimeError, match=r"(?s)Branching cannot be traced.*leaf_module_cls"):
        NxDPPModel(Branching(), Block)
    with pytest.raises(ValueError, match="1 stages need 0 different cuts"):
        NxDPPModel(Network(), Block, pipeline_cuts=["layers.1"])


def test_a_tracer_of_ones_own_chooses_leaves(alone):
    class Branching(nn.Module):
        def forward(self, x):
            return x.sum() if x.sum() > 0 else -x.sum()

    class Choosing(TorchTracerWrapper):
        def is_leaf_module(self, m, module_qualified_name):
            return isinstance(m, Branching) or super().is_leaf_module(m, module_qualified_name)

    class Rewriting(Choosing):
        def create_proxy(self): ...

    model, x = nn.Sequential(nn.Linear(2, 2), Branching()).eval(), torch.ones(1, 2)
    model.config = "the whole model's"
    pipeline = NxDPPModel(model, nn.Linear, tracer_cls=Choosing)
    assert_close(pipeline.run_train(input=x), model(x))
    assert model.training and pipeline.config == model.config
    with pytest.raises(NotImplementedError, match="overrides create_proxy"):
        NxDPPModel(model, nn.Linear, tracer_cls=Rewriting)


def test_recomputation_repeats_a_ranks_own_dropout(alone):
    class Noisy(nn.Module):
        def forward(self, x):
            with random.get_xla_rng_tracker().fork():
                return nn.functional.dropout(x * x)

    random.model_parallel_xla_manual_seed(0)
    apply_activation_checkpointing(model := nn.Sequential(Noisy()))
    y = model(x := torch.ones(64, requires_grad=True))
    y.sum().backward()
    assert_close(x.grad, 2 * y)


def test_adapters_on_plain_layers_merge_into_the_same_model():
    torch.manual_seed(0)
    config = LoraConfig(lora_rank=2, target_modules=["0", "1"], bias="lora_only", use_rslora=True)
    plain, ids = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 4), nn.Linear(4, 2)), torch.arange(5)
    model = get_lora_model(copy.deepcopy(plain), config)
    assert_close(model(ids), before := plain(ids))
    model(ids).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert [key for key in model.state_dict() if "lora_" not in key] == ["1.bias"]
    config.merge_lora = True
    plain.load_state_dict(model.state_dict())
    assert_close(plain(ids), model(ids))
    assert plain(ids).sum() < before.sum() - 0.1


def test_adapters_on_convolutions_merge_into_the_same_model():
    torch.manual_seed(0)
    config = LoraConfig(lora_rank=2, target_modules=["0", "1"], merge_lora=True)
    plain = nn.Sequential(nn.Conv2d(2, 3, (3, 2), 2, 1), transformers.pytorch_utils.Conv1D(4, 4))
    model, x = get_lora_model(copy.deepcopy(plain), config), torch.randn(2, 2, 6, 6)
    assert_close(model(x), before := plain(x))
    model(x).sin().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    plain.load_state_dict(model.state_dict())
    assert_close(plain(x), model(x))
    assert not torch.allclose(plain(x), before)
    with pytest.raises(ValueError, match=r"Target module Conv1d.* is not supported"):
        get_lora_model(nn.Sequential(nn.Conv1d(2, 2, 1)), config)


@pytest.mark.parametrize("option", [{"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}])
def test_a_parallel_convolution_refuses_what_nxd_does(option):
    with recording_as(0, 2), pytest.raises(DeviceError, match="is not yet supported"):
        nxd.parallel_layers.layers.OutputChannelParallelConv2d(4, 4, 3, **option)


def test_a_parallel_embedding_takes_pytorchs_options():
    options, ids = {"max_norm": 0.5, "scale_grad_by_freq": True}, torch.tensor([1, 1, 3])
    with recording_as(0, 1):
        tables = [
            (torch.manual_seed(0), kind(4, 3, **options))[1]
            for kind in (nxd.parallel_layers.ParallelEmbedding, nn.Embedding)
        ]
    for table in tables:
        table(ids).square().sum().backward()
    assert_close(*([table.weight, table.weight.grad] for table in tables))


def test_novograd_normalises_each_tensors_gradient():
    weight = nn.Parameter(torch.ones(2))
    optimizer = Novograd([weight], lr=1, betas=(0.5, 0.75), eps=0)
    for gradient in ([3.0, 4.0], [0.0, 325**0.5]):  # The second moments are 25 and 100.
        weight.grad = torch.tensor(gradient)
        optimizer.step()
    assert weight.tolist() == pytest.approx([1 - 0.6 - 0.3, 1 - 0.8 - 0.4 - 325**0.5 / 10])


def test_a_subclass_converts_a_model_with_other_names(tmp_path):
    """As NxD's example for DBRX does."""

    class Converter(checkpoint_converter.CheckpointConverterBase):
        layer_name_pattern = r"^(transformer\.blocks\.\d+)"

        def pre_process_full_state_before_tp_conversion(self, state_dict, args):
            return {
                key.replace("w2", "expert_mlps.mlp_op.down_proj.weight"): x for key, x in state_dict.items()
            }

        def post_process_full_state_after_tp_conversion(self, state_dict, args):
            return {
                key.replace("expert_mlps.mlp_op.down_proj.weight", "w2"): x for key, x in state_dict.items()
            }

    sizes = {"d_model": 4, "n_heads": 2, "n_layers": 2, "vocab_size": 6, "attn_config": {"kv_n_heads": 2}}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "dbrx", "ffn_config": {"ffn_hidden_size": 8}} | sizes)
    )
    whole = {f"transformer.blocks.{i}.w2": torch.randn(4, 8, 4) for i in (0, 1)} | {
        "transformer.wte.weight": torch.randn(6, 4)
    }
    torch.save(whole, tmp_path / "whole")
    for way, source, target in (("from", "whole", "parts"), ("to", "parts", "again")):
        words = f"--convert_{way}_full_state --tp_size=2 --pp_size=2 --ep_size=2".split()
        folders = [
            f"--input_dir={tmp_path / source}",
            f"--output_dir={tmp_path / target}",
            f"--config={tmp_path}",
        ]
        Converter().run(Converter().get_arg_parser().parse_args(words + folders))
    own = torch.load(tmp_path / "parts/model/dp_rank_00_ep_rank_01_tp_rank_01_pp_rank_00.pt")
    assert_close(
        list(own.values()), [whole["transformer.blocks.0.w2"][2:, 4:], whole["transformer.wte.weight"][3:]]
    )
    assert_close(torch.load(tmp_path / "again/checkpoint.pt"), whole)


def test_adamw_keeps_fp32_moments_for_bf16_weights():
    ours, theirs = nn.Parameter(torch.ones(3, dtype=torch.bfloat16)), nn.Parameter(torch.ones(3))
    optimizer, oracle = AdamW_FP32OptimParams([ours], 0.1), torch.optim.Adam([theirs], 0.1, eps=1e-6)
    for gradient in torch.tensor([[1, -2, 3], [0.5, 4, -1]]):
        ours.grad, theirs.grad = gradient.bfloat16(), gradient
        optimizer.step(), oracle.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert_close(optimizer.state[ours]["exp_avg_sq"], oracle.state[theirs]["exp_avg_sq"])
    assert_close(ours, theirs.bfloat16())


def saved(folder, tag, value, **options):
    nxd.save_checkpoint(folder, tag, {"weight": torch.tensor(value)}, user_content=value, **options)


def loaded(folder, tag=None):
    value = nxd.load_checkpoint(folder, tag, model := {})
    assert model["weight"] == value
    return value


class Killed(BaseException):
    pass


@pytest.mark.parametrize("tag", ["old", "new"])
def test_a_save_that_dies_at_any_rename_leaves_a_whole_checkpoint(alone, tmp_path, monkeypatch, tag):
    found = []
    while not found or found[-1] != "ended":
        saved(folder := tmp_path / str(len(found)), "old", 1)
        allowed = iter(range(len(found)))

        def mortal(rename, allowed=allowed):
            def call(*args):
                if next(allowed, None) is None:
                    raise Killed
                return rename(*args)

            return call

        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            try:
                saved(folder, tag, 2, num_kept_ckpts=1)
                found.append("ended")
            except Killed:
                found.append(loaded(folder))
        saved(folder, tag, 3, num_kept_ckpts=1)
        assert loaded(folder) == 3 and os.listdir(folder) == [tag]
    assert found[:-1] == sorted(found[:-1]) and set(found) == {1, 2, "ended"}


def test_missing_and_damaged_checkpoints_are_named(alone, tmp_path):
    assert not nxd.has_checkpoint(tmp_path)
    for value, tag in enumerate("cba"):
        saved(tmp_path, tag, value, num_kept_ckpts=2)
    with pytest.raises(FileNotFoundError, match="whole checkpoints are b, a"):
        loaded(tmp_path, "c")
    (tmp_path / "a" / "done").unlink()  # As NxD's own save leaves it when killed.
    assert loaded(tmp_path) == 1
    with pytest.raises(RuntimeError, match="is incomplete"):
        loaded(tmp_path, "a")
    os.truncate(next(tmp_path.glob("b/model/*.pt")), 100)
    with pytest.raises(ValueError, match="Cannot read the checkpoint file"):
        loaded(tmp_path)


def test_a_trial_run_replaces_no_checkpoint(alone, tmp_path, monkeypatch):
    saved(tmp_path, "real", 1)
    with monkeypatch.context() as patch, pytest.warns(match="No checkpoint is written"):
        patch.setenv("NXD_CPU_MODE", "0")
        patch.setenv("NEURON_EXTRACT_GRAPHS_ONLY", "1")
        saved(tmp_path, "zeros", 0, num_kept_ckpts=1)
    assert loaded(tmp_path) == 1


def convert(direction, source, target, options):
    words = [f"--convert_{direction}_full_state", f"--input_dir={source}", f"--output_dir={target}"]
    checkpoint_converter.main([*words, "--config=start", *options.split()])


@pytest.mark.parametrize(
    "options",
    [
        "--tp_size 2 --pp_size 2 --qkv_linear False",
        "--tp_size 4 --kv_size_multiplier 2 --qkv_linear True --fuse_qkv False --save_xser True",
        "--tp_size 4 --kv_size_multiplier 2 --qkv_linear True --hw_backend trn2 --virtual_pp_size 2",
    ],
)
def test_a_conversion_round_trip_changes_nothing(workplace, options):
    convert("from", "start", "sharded", options)
    convert("to", "sharded", "whole", options)
    assert_close(torch.load("whole/checkpoint.pt"), workplace[0].state_dict(), rtol=0, atol=0)


def test_the_converter_replaces_only_its_own_files(workplace, capsys):
    for degree in (2, 1):
        convert("from", "start", ".", f"--tp_size {degree}")
    assert os.listdir("model") == ["dp_rank_00_tp_rank_00_pp_rank_00.pt"] and Path("llama.yaml").exists()
    Path("model/notes.txt").touch()
    for direction, source, target, words in (
        ("from", "start", ".", "notes.txt"),
        ("to", ".", "start", "another model"),
    ):
        with pytest.raises(SystemExit):
            convert(direction, source, target, "")
        assert words in capsys.readouterr().err


def test_the_converter_names_a_mismatch(workplace, capsys):
    convert("from", "start", "sharded", "--tp_size 2")
    shutil.copytree("sharded", "short")
    Path("short/model/dp_rank_00_tp_rank_00_pp_rank_00.pt").unlink()
    config = json.loads(Path("start/config.json").read_text())
    for source, options, change, words in (
        ("sharded", "--tp_size 4", {}, "it has --tp_size 2"),
        ("short", "", {}, "lacks short/model/dp_rank_00_tp_rank_00"),
        ("sharded", "", {"intermediate_size": 64}, "down_proj.weight has shape [16, 11]"),
    ):
        Path("start/config.json").write_text(json.dumps(config | change))
        with pytest.raises(SystemExit):
            convert("to", source, "whole", options)
        assert words in capsys.readouterr().err


def test_a_pipeline_takes_the_mask_method_of_transformers_4(alone):
    class Older(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PretrainedConfig())
            self.layer = nn.Linear(2, 2)

        def _update_causal_mask(self, mask, x):
            return (1 - mask) * torch.finfo(x.dtype).min

        def forward(self, x, mask):
            return (self.layer(x) + self._update_causal_mask(mask, x)).softmax(-1)[0, 0]

    model, inputs = Older(), {"x": torch.randn(1, 2), "mask": torch.tensor([[1, 0]])}
    assert NxDPPModel(model, nn.Linear).run_train(**inputs) == 1


def test_parameters_are_grouped_by_decay():
    model = nn.Linear(2, 2)
    decaying, others = get_param_groups_by_weight_decay(model, ["bias"])
    assert decaying == {"params": [model.weight], "weight_decay": 0.01}
    assert others == {"params": [model.bias], "weight_decay": 0}


def test_each_replica_may_save_its_own_state(alone, tmp_path):
    nxd.parallel_layers.save({"step": 3}, tmp_path, master_dp_only=False)
    assert os.listdir(tmp_path) == ["tp_rank_00_pp_rank_00_dp_rank_00"]
    assert nxd.parallel_layers.load(tmp_path, master_dp_only=False) == {"step": 3}


def test_a_checkpoint_in_parts_describes_its_tensors_as_nxd_needs(alone, tmp_path):
    nxd.save_checkpoint(str(tmp_path), "one", nn.Linear(3, 2, bias=False), use_xser=True)
    described = torch.load(tmp_path / "one/model/dp_rank_00_tp_rank_00_pp_rank_00.pt.info.pt")
    assert described == {0: {"dtype": torch.float32, "shape": (2, 3), "expert_model_parallel": False}}


def test_zero_one_warns_that_the_device_clips_at_one(alone, recwarn):
    config = nxd.neuronx_distributed_config(optimizer_config={"zero_one_enabled": True, "max_grad_norm": 0.5})
    model = nn.Linear(3, 2)
    optimizer = nxd.initialize_parallel_optimizer(
        config, torch.optim.SGD, model.parameters(), lr=1, max_norm=2
    )
    assert optimizer.max_norm == 2 and not recwarn
    with pytest.warns(UserWarning, match="clipped at 1 and not at 0.5"):
        nxd.initialize_parallel_optimizer(config, torch.optim.SGD, model.parameters(), lr=1)


def test_a_narrow_column_layer_warns_that_the_device_does_not_sum_its_gradient(recwarn):
    x = torch.ones(2, 4, dtype=torch.bfloat16, requires_grad=True)
    with recording_as(0, 2):
        ColumnParallelLinear(4, 4, gather_output=False, dtype=x.dtype, reduce_dtype=x.dtype)(x)
        assert not recwarn
        with pytest.warns(UserWarning, match="only one rank's gradient"):
            ColumnParallelLinear(4, 4, gather_output=False, dtype=x.dtype)(x)


def test_routers_and_their_loss_balance_the_experts():
    torch.manual_seed(0)
    router, x = moe.RouterSinkhorn(4, 1, 4), torch.randn(400, 4) * 3 + torch.tensor([9.0, 0, 0, 0])
    router.linear_router.weight.data = torch.eye(4)
    loads = [router.train(trains)(x)[2].flatten().bincount() for trains in (True, False)]
    assert loads[0].max() < 120 and loads[1][0] > 350
    expected = modeling_mixtral.load_balancing_loss_func((x,), 4, 2) / 2
    assert_close(moe.load_balancing_loss_func(x, 4, 2), expected)


def test_label_smoothing_is_spread_over_the_wrong_classes(alone):
    logits, labels = torch.randn(5, 4), torch.tensor([0, 3, 1, 1, 2])
    shares = torch.full((5, 4), 0.1).scatter(1, labels[:, None], 0.7)
    actual = nxd.parallel_layers.parallel_cross_entropy(logits, labels, 0.3)
    assert_close(actual, nn.functional.cross_entropy(logits, shares, reduction="none"))


@pytest.mark.parametrize("iterations", [0, 1, 30])
def test_sinkhorns_experts_get_the_tokens_of_the_scaled_matrix(alone, iterations):
    """The oracle scales rows and columns in turn, as Sinkhorn and Knopp do. NxD ignores the tolerance."""
    torch.manual_seed(0)
    router = moe.RouterSinkhorn(4, 1, 6, "sigmoid", sinkhorn_iterations=iterations, sinkhorn_tol=1e-9)
    layer, x = moe.MoE(router, moe.ExpertMLPs(4, 1, 6, 5, "silu", True, None)), torch.randn(32, 2, 6) + 1
    tokens = x.flatten(0, 1)
    logits = tokens @ router.linear_router.weight.T
    plan = logits.double().exp()
    for _ in range(iterations):
        plan = plan / plan.sum(1, True)
        plan = plan / plan.sum(0)
    chosen = plan.argmax(1)
    assert torch.equal(chosen, logits.argmax(1)) == (iterations == 0)
    up, down = (each.weight[chosen] for each in layer.expert_mlps.mlp_op.values())
    gate, value = (tokens[:, None] @ up).chunk(2, -1)
    expected = (nn.functional.silu(gate) * value @ down)[:, 0] * logits.sigmoid().gather(1, chosen[:, None])
    assert_close(actual := layer(x)[0].flatten(0, 1), expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), [*layer.parameters()]) for y in (actual, expected)))
