"""Models and modules that users write from NxD's parts."""

import copy
import pkgutil
import warnings

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama as hf_llama

import neuronx_distributed as nxd
import torch_neuronx
from localneuron.errors import DeviceWarning
from localneuron.libraries.nxd.grid import recording_as
from neuronx_distributed.operators.argmax import argmax
from neuronx_distributed.operators.topk import topk
from neuronx_distributed.parallel_layers import parallel_state
from neuronx_distributed.parallel_layers.layers import (
    ColumnParallelLinear,
    ParallelEmbedding,
    RowParallelLinear,
)
from neuronx_distributed.parallel_layers.mappings import reduce_from_tensor_model_parallel_region
from neuronx_distributed_inference.models.config import InferenceConfig
from neuronx_distributed_inference.models.llama.modeling_llama import Llama3RotaryEmbedding, NeuronLlamaMLP
from neuronx_distributed_inference.models.mixtral.modeling_mixtral import MixtralInferenceConfig
from neuronx_distributed_inference.models.model_base import NeuronBaseForCausalLM, NeuronBaseModel
from neuronx_distributed_inference.modules import moe_v2
from neuronx_distributed_inference.modules.attention import utils as attention_utils
from neuronx_distributed_inference.modules.attention.attention_base import NeuronAttentionBase
from neuronx_distributed_inference.modules.attention.utils import RotaryEmbedding
from neuronx_distributed_inference.modules.custom_calls import CustomRMSNorm
from neuronx_distributed_inference.modules.moe import initialize_moe_module
from neuronx_distributed_inference.utils.testing import build_function, build_module, validate_accuracy
from serving.llm import PROMPT, config_of, generate, greedy, served
from support import EXACT, ROOT, relative_error
from torch_neuronx.xla_impl.ops import RmsNorm


class SetByHand(NeuronAttentionBase):
    def __init__(self, config):
        super().__init__()
        self.neuron_config, self.hidden_size, self.head_dim = config.neuron_config, config.hidden_size, 8
        self.num_attention_heads, self.num_key_value_heads = 6, 3
        self.tp_degree = parallel_state.get_tensor_model_parallel_size()
        self.init_gqa_properties()
        self.rotary_emb = RotaryEmbedding(8, base=config.rope_theta)


class Block(nn.Module):
    def __init__(self, config, is_first):
        super().__init__()
        sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3}
        self.self_attn = (
            SetByHand(config)
            if is_first
            else NeuronAttentionBase(config, rotary_emb=RotaryEmbedding(8), **sizes)
        )
        self.mlp, self.is_first = NeuronLlamaMLP(config), is_first
        self.input_layernorm, self.post_attention_layernorm = (
            CustomRMSNorm(48, config.rms_norm_eps) for _ in "12"
        )

    def forward(self, hidden_states, **keywords):
        attended = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **keywords)
        if self.is_first:
            change, present = attended
        else:
            change, present, _cos, _sin = attended
        x = hidden_states + change
        return x + self.mlp(self.post_attention_layernorm(x))[0], present


class OwnModel(NeuronBaseModel):
    def setup_attr_for_model(self, config):
        self.hidden_size = config.hidden_size

    def init_model(self, config):
        self.embed_tokens = ParallelEmbedding(config.vocab_size, 48, 0, shard_across_embedding=True, pad=True)
        self.layers = nn.ModuleList(Block(config, is_first) for is_first in (True, False))
        self.norm = CustomRMSNorm(48, eps=config.rms_norm_eps)
        self.lm_head = ColumnParallelLinear(48, config.vocab_size, bias=False, pad=True)


class OwnApplication(NeuronBaseForCausalLM):
    _model_cls = OwnModel

    @classmethod
    def get_config_cls(cls):
        return InferenceConfig

    @staticmethod
    def convert_hf_to_neuron_state_dict(state, config):
        parts = [state.pop(f"layers.1.self_attn.{letter}_proj.weight") for letter in "qkv"]
        return state | {"layers.1.self_attn.Wqkv.weight": torch.cat(parts), "rank_util.rank": torch.arange(2)}


def test_an_onboarded_model_generates(checkpoint, tmp_path):
    reference, folder = checkpoint()
    assert torch.equal(generate(served(folder, tmp_path, OwnApplication, tp_degree=2)), greedy(reference))


class OwnMixture(OwnModel):
    def init_model(self, config):
        super().init_model(config)
        for layer in self.layers:
            layer.mlp = initialize_moe_module(config, 4, 2, 48, 40, "silu")


class MixtureApplication(NeuronBaseForCausalLM):
    _model_cls = OwnMixture

    @classmethod
    def get_config_cls(cls):
        return MixtralInferenceConfig

    @staticmethod
    def convert_hf_to_neuron_state_dict(state, config):
        for layer in ("layers.0", "layers.1"):
            gate, down, up = (
                torch.stack(
                    [state.pop(f"{layer}.block_sparse_moe.experts.{e}.w{n}.weight").T for e in range(4)]
                )
                for n in "123"
            )
            state[f"{layer}.mlp.router.linear_router.weight"] = state.pop(
                f"{layer}.block_sparse_moe.gate.weight"
            )
            state[f"{layer}.mlp.expert_mlps.mlp_op.gate_up_proj.weight"] = torch.cat([gate, up], 2)
            state[f"{layer}.mlp.expert_mlps.mlp_op.down_proj.weight"] = down
        return state


def test_an_onboarded_mixture_generates(checkpoint, tmp_path):
    reference, folder = checkpoint("mixtral", rope_theta=1e4)
    assert torch.equal(generate(served(folder, tmp_path, MixtureApplication, tp_degree=2)), greedy(reference))


class QuantizedMixture(MixtureApplication):
    @staticmethod
    def convert_hf_to_neuron_state_dict(state, config):
        state = MixtureApplication.convert_hf_to_neuron_state_dict(state, config)
        for name in [name for name in state if ".mlp_op." in name]:
            state[name.replace("weight", "scale")] = scale = (
                state[name].abs().amax((0, 1), keepdim=True) / 127
            )
            state[name] = (state[name] / scale).round().to(torch.int8)
        return state


def test_an_onboarded_mixtures_experts_are_quantised_with_one_scale_for_each_channel(checkpoint, tmp_path):
    reference, folder = checkpoint("mixtral", rope_theta=1e4)
    rounded = copy.deepcopy(reference)
    for name, weight in rounded.named_parameters():
        if ".experts." in name:
            step = weight.abs().amax((0, 2), keepdim=True) / 127
            weight.data = (weight / step).round() * step
    keywords = {
        "quantization_type": "per_channel_symmetric",
        "modules_to_not_convert": ["self_attn", "lm_head"],
    }
    keywords |= {"quantized": True, "quantized_checkpoints_path": folder, "trace_tokengen_model": False}
    found = served(folder, tmp_path, QuantizedMixture, tp_degree=2, **keywords)(PROMPT).logits
    exact, plain = (relative_error(found, each(PROMPT).logits[:, -1:]) for each in (rounded, reference))
    assert exact < 1e-4 < plain


def test_the_second_mixture_follows_the_routers_options(checkpoint):
    options = {"disable_normalize_top_k_affinities": True, "router_config": {"act_fn": "sigmoid"}}
    config = config_of(checkpoint("mixtral")[1], MixtureApplication, **options)
    config, x = (
        MixtralInferenceConfig.from_json_string(config.to_json_string(), n_shared_experts=0),
        torch.randn(5, 48),
    )
    with recording_as(0, 1):
        layer = moe_v2.initialize_moe_module(config)
        found = layer(x[None])[0][0]
    router, both, down = layer.parameters()
    gate, up = (x @ both).chunk(2, -1)
    scores = (x @ router.T).sigmoid()
    gates = scores * (scores >= scores.topk(2).values[:, 1:])
    torch.testing.assert_close(found, (nn.functional.silu(gate) * up @ down * gates.T[..., None]).sum(0))


class Mlp(nn.Module):
    def __init__(self, is_parallel=True):
        super().__init__()
        self.up = ColumnParallelLinear(4, 16, gather_output=False) if is_parallel else nn.Linear(4, 16)
        self.down = RowParallelLinear(16, 3, input_is_parallel=True) if is_parallel else nn.Linear(16, 3)

    def forward(self, x):
        return self.down(self.up(x).relu())


def plain_mlp():
    torch.manual_seed(0)
    return Mlp(is_parallel=False)


def test_modules_and_functions_are_built_and_validated():
    inputs = [(torch.randn(2, 4),)]
    module = build_module(Mlp, inputs, tp_degree=2)
    validate_accuracy(module, inputs, cpu_callable=plain_mlp())
    with pytest.raises(AssertionError):
        validate_accuracy(module, inputs, expected_outputs=[torch.zeros(2, 3)])
    with pytest.raises(RuntimeError, match=r"(?s)Input shape not found.*\(2, 4\)"):
        module(torch.zeros(3, 4))
    validate_accuracy(
        build_function(lambda x: x.topk(2), inputs), inputs, cpu_callable=lambda x: tuple(x.topk(2))
    )


class SplitHead(nn.Module):
    def __init__(self, is_parallel=True):
        super().__init__()
        self.head = ColumnParallelLinear(4, 6, gather_output=False) if is_parallel else nn.Linear(4, 6)

    def forward(self, x):
        logits = self.head(RmsNorm.apply(x, x[0], 1e-6, 1))
        return argmax(logits, 1, 1), *topk(logits, 4, 1, 1), argmax(logits, 0, 1)


def test_the_largest_of_split_logits_are_found_in_one_graph():
    x = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    logits = SplitHead(False).head(nn.functional.rms_norm(x, [4], x[0], 1e-6))
    found = build_module(SplitHead, [(x,)], tp_degree=2, compiler_args=EXACT)(x)
    torch.testing.assert_close(list(found), [logits.argmax(1), *logits.topk(4), logits.argmax(0)])


def seeded_mlp():
    torch.manual_seed(0)
    return Mlp(), {}


@pytest.mark.parametrize("inline", [True, False])
def test_a_parallel_trace_is_saved_and_loaded(tmp_path, inline):
    x = torch.randn(2, 4)
    traced = nxd.trace.parallel_model_trace(
        seeded_mlp, x, compiler_args=EXACT, tp_degree=2, inline_weights_to_neff=inline
    )
    nxd.trace.parallel_model_save(traced, tmp_path)
    for model in (traced, nxd.trace.parallel_model_load(tmp_path)):
        torch.testing.assert_close(model(x), plain_mlp()(x))
    with pytest.raises(RuntimeError, match="Incorrect tensor shape"):
        traced(torch.zeros(3, 4))
    (tmp_path / "ranks.json").unlink()
    with pytest.raises(FileNotFoundError, match="cut short"):
        nxd.trace.parallel_model_load(tmp_path)


def test_a_parallel_trace_of_format_1_loads():
    model, x = nxd.trace.parallel_model_load(ROOT / "tests" / "golden" / "parallel_trace_1"), torch.ones(2, 4)
    torch.testing.assert_close(model(x), plain_mlp()(x))


class Counting(nn.Module):
    """Rank r adds r + 1 times its input to a state of its own, and the result is the sum of those."""

    def __init__(self):
        super().__init__()
        self.total, self.factor = (
            nn.Parameter(torch.zeros(1), False),
            parallel_state.get_tensor_model_parallel_rank() + 1,
        )

    def forward(self, x):
        total = self.total + x.sum() * self.factor
        return reduce_from_tensor_model_parallel_region(total.clone()), total


def counting():
    model = Counting()
    return model, {model.total: 1}


def by_length(inputs: list[torch.Tensor]):
    return inputs, torch.tensor([inputs[0].numel() - 1])


def test_each_rank_has_its_own_graph_and_state_across_buckets():
    config = torch_neuronx.BucketModelConfig(lambda: by_length, shared_state_buffer=[torch.zeros(1)])
    model = nxd.trace.parallel_model_trace(
        counting,
        [torch.ones(1), torch.ones(2)],
        bucket_config=config,
        tp_degree=2,
        inline_weights_to_neff=False,
    )
    assert [model(torch.ones(size))[0].item() for size in (1, 2, 1)] == [3, 9, 12]
    assert [next(rank.parameters()).item() for rank in model.models] == [4, 8]
    with pytest.warns(match="Bucketing is not supported when inline_weights_to_neff=True"):
        nxd.trace.parallel_model_trace(counting, [torch.ones(1)], bucket_config=config)


def test_shards_are_summed_in_the_devices_precision():
    def make():
        layer = RowParallelLinear(2, 1, bias=False, dtype=torch.bfloat16, reduce_dtype=None)
        layer.weight.data.fill_(1 + 2**-7 if parallel_state.get_tensor_model_parallel_rank() else -1)
        return layer, {}

    x = torch.tensor([[1 + 2**-6, 1 + 2**-7]], dtype=torch.bfloat16)
    # Whole, the product would be 2^-14. The second rank's term is rounded before the sum.
    assert nxd.trace.parallel_model_trace(make, x, tp_degree=2)(x).item() == 0


def test_ranks_that_disagree_and_too_few_cores_are_refused(monkeypatch):
    def uneven():
        is_first = parallel_state.get_tensor_model_parallel_rank() == 0
        return (lambda x: reduce_from_tensor_model_parallel_region(x * 2) if is_first else x * 2), {}

    with pytest.raises(RuntimeError, match="mismatching number of cc ops, expected 1 received 0"):
        nxd.trace.parallel_model_trace(uneven, torch.ones(2), tp_degree=2)(torch.ones(2))
    runtime = torch.classes.neuron.Runtime()
    runtime.unsafe_close()
    monkeypatch.setenv("NEURON_RT_NUM_CORES", "1")
    runtime.initialize()
    with pytest.raises(RuntimeError, match="Requested:2 Available:1"):
        nxd.trace.parallel_model_trace(seeded_mlp, torch.ones(2, 4), tp_degree=2)(torch.ones(2, 4))
    runtime.unsafe_close()  # So that the next test gets all the cores again.
    monkeypatch.delenv("NEURON_RT_NUM_CORES")
    runtime.initialize()


def test_a_layer_that_needs_its_rank_takes_it_from_a_weight_or_warns():
    ids = [(torch.arange(8),)]
    torch.manual_seed(0)
    table = nn.Embedding(8, 4).weight.detach()

    def looked_up(**keywords):
        keywords |= {"num_embeddings": 8, "embedding_dim": 4}
        return build_module(ParallelEmbedding, ids, keywords, tp_degree=2)(*ids[0])

    with warnings.catch_warnings(action="error", category=DeviceWarning):
        assert torch.equal(looked_up(use_spmd_rank=True), table)
    with pytest.warns(DeviceWarning, match="every core will compute as rank 0"):
        assert torch.equal(looked_up()[:4], table[:4] + table[4:])


def test_the_helpers_of_published_models_match_transformers():
    x, places = torch.randn(1, 3, 16), torch.tensor([[0, 700, 9000]])
    heads = attention_utils.move_heads_front(x, 1, 3, 2, 8)
    assert torch.equal(heads[0, 1, 2], x[0, 2, 8:])
    assert torch.equal(attention_utils.repeat_kv(heads, 3), hf_llama.repeat_kv(heads, 3))
    assert torch.equal(attention_utils.rotate_half(heads), hf_llama.rotate_half(heads))
    parts = attention_utils.manual_softmax(x[..., :9], x[..., 9:], True)
    torch.testing.assert_close(parts, x.softmax(-1).split(9, -1))
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_type": "llama3"}
    scaling["original_max_position_embeddings"] = 8192
    config = hf_llama.LlamaConfig(
        head_dim=8, max_position_embeddings=2**17, rope_theta=5e5, rope_scaling=scaling
    )
    torch.testing.assert_close(
        Llama3RotaryEmbedding(8)(x, places),
        hf_llama.LlamaRotaryEmbedding(config)(x, places),
        atol=1e-3,
        rtol=0,
    )


@pytest.mark.parametrize(
    "path",
    [
        "neuronx_distributed.pipeline.trace.trace_model",
        "neuronx_distributed_training.lightning_modules.data.base.BaseDataModule",
        "neuronx_distributed_training.lightning_modules.model.base.BaseModelModule",
        "transformers_neuronx.compiler.compile_py_func",
    ],
)
def test_an_unbuilt_name_imports_and_says_so_when_used(path):
    found = pkgutil.resolve_name(path)
    with pytest.raises(NotImplementedError, match=f"{path.rpartition('.')[2]} is not built"):
        found()
