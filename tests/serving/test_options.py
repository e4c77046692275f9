"""No option is ignored in silence: it is built, refused, or noted for `check`."""

from functools import partial

import pytest
import torch
from transformers import WatermarkingConfig

from localneuron import errors
from localneuron.errors import DeviceWarning
from localneuron.libraries.nxd.grid import recording_as
from neuronx_distributed.parallel_layers.layers import ColumnParallelLinear
from neuronx_distributed.parallel_layers.random import get_xla_rng_tracker, model_parallel_xla_manual_seed
from neuronx_distributed.trace.model_builder import BaseModelInstance, ModelBuilder
from neuronx_distributed_inference.inference_demo import MODEL_TYPES
from neuronx_distributed_inference.models.llama.modeling_llama import (
    NeuronLlamaAttention,
    NeuronLlamaMLP,
)
from serving.llm import PROMPT, config_of, generate, greedy, on_cpu
from support import relative_error

Mixtral = MODEL_TYPES["mixtral"]["causal-lm"]


@pytest.mark.parametrize(
    ("keywords", "text"),
    [
        ({"pp_degree": 2}, "Pipeline parallelism"),
        ({"ep_degree": 2}, "not supported in token generation"),
        ({"glu_mlp": False}, "Only GLU MLP"),
        ({"quantized": True, "quantized_checkpoints_path": "q"}, "has no scales"),
        ({"lora_config": {}, "enable_fused_speculation": True}, "lora_config is not supported with"),
        ({"tp_degree": 2, "sequence_parallel_enabled": True, "seq_len": 9}, r"context length \(9\)"),
    ],
)
def test_what_the_real_library_lacks_is_the_devices_refusal(checkpoint, keywords, text):
    with pytest.raises(errors.DeviceError, match=text):
        on_cpu(checkpoint("mixtral")[1], Mixtral, **keywords)


def test_the_built_in_mixture_and_forward_ignore_what_the_real_ones_do(checkpoint):
    reference, folder = checkpoint("mixtral")
    model = on_cpu(folder, Mixtral, disable_normalize_top_k_affinities=True, router_act_fn="sigmoid")
    output = model(PROMPT, labels=PROMPT, output_attentions=True)
    assert output.loss is None and relative_error(output.logits, reference(PROMPT).logits[:, -1:]) < 1e-4


@pytest.mark.parametrize(
    "keywords",
    [
        {"watermarking_config": WatermarkingConfig(bias=4.0)},
        {"exponential_decay_length_penalty": (2, 1.5), "eos_token_id": 7},
        {"top_h": 0.3, "do_sample": True},
    ],
)
def test_a_generation_field_gives_transformers_tokens(checkpoint, keywords):
    reference, folder = checkpoint()
    model, found = on_cpu(folder), []
    for run in (partial(reference.generate, max_length=24), partial(generate, model)):
        torch.manual_seed(0)
        found.append(run(PROMPT, **keywords).tolist())
    assert found[0] == found[1] != greedy(reference).tolist()


@pytest.mark.parametrize(
    "keywords",
    [
        {"attention_dtype": "bfloat16"},
        {"attn_block_tkg_nki_kernel_enabled": True},
        {"k_cache_transposed": True, "flash_decoding_enabled": True},
        {"rmsnorm_quantize_kernel_enabled": True},
    ],
)
def test_a_combination_that_the_library_asserts_against_is_refused(checkpoint, keywords):
    with pytest.raises(AssertionError, match=next(iter(keywords))):
        config_of(checkpoint()[1], **keywords)


def test_a_type_must_have_its_full_name(checkpoint):
    with pytest.raises(AssertionError, match="'bf16' is none of bfloat16"):
        config_of(checkpoint()[1], torch_dtype="bf16")


def test_only_the_speed_options_that_are_set_are_noted(checkpoint):
    with errors.witnessing() as notices:
        on_cpu(checkpoint()[1], fused_qkv=True, cc_pipeline_tiling_factor=1, vocab_parallel=False)
    assert {(each.severity, each.text.split()[-1]) for each in notices} == {
        ("note", "fused_qkv"),
        ("note", "cc_pipeline_tiling_factor"),
    }


def test_an_argument_that_would_change_the_tokens_is_refused(checkpoint):
    model = on_cpu(checkpoint()[1], batch_size=2)
    for name, call in {
        "pixel_values": lambda: model(PROMPT, pixel_values=torch.ones(1)),
        "penalty_alpha": lambda: generate(model, penalty_alpha=0.5),
        "pp_degree": lambda: ModelBuilder(None, 2, dict, pp_degree=2),
    }.items():
        with pytest.raises(NotImplementedError, match=name):
            call()
    with pytest.warns(DeviceWarning, match=r"(?s)rows \[1\].*is_continuous_batching"):
        model(PROMPT, seq_ids=torch.tensor([1]))


def test_an_expert_at_its_capacity_keeps_the_first_tokens_of_a_short_prompt(checkpoint):
    reference, folder = checkpoint("mixtral")
    model, ids = on_cpu(folder, Mixtral, capacity_factor=0.1), torch.arange(3, 23)[None]
    # Each expert takes one of the 24 tokens.
    first, last = (
        relative_error(model(ids[:, :n]).logits[:, 0], reference(ids[:, :n]).logits[:, -1]) for n in (1, 20)
    )
    assert first < 1e-4 and last > 0.1


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ({"fused_qkv": True, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 1}, "0146 2357"),
        ({"partition_stride": 2}, "0145 2367"),
        ({"rank_ordering": [1, 0]}, "4567 0123"),
    ],
)
def test_a_checkpoint_is_sharded_as_a_weights_attributes_say(marks, expected):
    def make():
        layer = ColumnParallelLinear(1, 8, gather_output=False)
        for weight in layer.parameters():
            vars(weight).update(marks)
        return layer

    builder = ModelBuilder(None, 2, lambda: {"weight": torch.arange(8.0)[:, None], "bias": torch.arange(8.0)})
    shards = builder.add("main", BaseModelInstance(make, {}), [(torch.ones(1, 1),)]).shard_checkpoint()
    for name in ("weight", "bias"):
        assert " ".join("".join(f"{x:.0f}" for x in shard[name].flatten()) for shard in shards) == expected


def test_inf2_takes_even_degrees_and_warns_of_those_that_nobody_has_published():
    def compiled(degree):
        builder = ModelBuilder(None, degree, dict)
        builder.add("main", BaseModelInstance(torch.nn.ReLU, {}), [(torch.ones(1),)], "--target=inf2")
        return builder.trace(initialize_model_weights=False).degree

    with errors.witnessing() as notices:
        assert [compiled(12), compiled(16)] == [12, 16] and not notices
    with pytest.warns(DeviceWarning, match="degree 6 may be unsupported"):
        compiled(6)
    with pytest.raises(ValueError, match="Unsupported topology"):
        compiled(3)


def test_a_fused_kernel_adds_the_residual_and_applies_the_norm_that_it_is_given(checkpoint):
    config = config_of(checkpoint()[1], fused_qkv=True, qkv_kernel_enabled=True, mlp_kernel_enabled=True)
    (x, residual), norm, positions = torch.randn(2, 1, 3, 48), torch.nn.RMSNorm(48), torch.arange(3)[None]
    with recording_as(0, 1):
        attention, mlp = NeuronLlamaAttention(config), NeuronLlamaMLP(config)
        fused = attention(x, position_ids=positions, rmsnorm=norm, residual=residual)
        expected = attention(norm(x + residual), position_ids=positions).hidden_states
        torch.testing.assert_close((fused.hidden_states, fused.residual), (expected, x + residual))
        torch.testing.assert_close(mlp(x, norm, residual), (mlp(norm(x + residual))[0], x + residual))


def test_a_layer_that_is_made_on_the_device_draws_from_the_seeded_stream():
    def drawn(rank):
        with recording_as(rank, 2):
            model_parallel_xla_manual_seed(3)
            return ColumnParallelLinear(4, 8, device="xla").weight.cpu()

    get_xla_rng_tracker().reset()
    with recording_as(0, 2), pytest.raises(AssertionError, match="model_parallel_xla_manual_seed"):
        ColumnParallelLinear(4, 8, device="xla")
    assert torch.equal(drawn(0), drawn(0)) and not torch.equal(drawn(0), drawn(1))
