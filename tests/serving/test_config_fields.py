"""Every field of a model's config is followed or refused. The oracle is transformers, on the same files."""

import copy
import warnings

import pytest
import torch
import transformers as hf

import transformers_neuronx as tnx
from localneuron.errors import DeviceError, DeviceWarning
from localneuron.libraries.decoder import fields
from neuronx_distributed_inference.inference_demo import MODEL_TYPES
from serving.llm import config_of
from support import relative_error

KINDS = "bloom dbrx gpt2 gpt_neox gptj llama mistral mixtral opt qwen2 qwen3".split()
IDS = torch.arange(5, 17)[None]
WINDOW = {"use_sliding_window": True, "sliding_window": 4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Most of these belong to some families alone, and the others must ignore them.
FOREIGN = [
    *({name: True} for name in "attention_bias mlp_bias multi_query use_parallel_residual".split()),
    *({name: 0.5} for name in "partial_rotary_factor rotary_pct layer_norm_eps layer_norm_epsilon".split()),
    *({name: 4} for name in "attention_chunk_size head_dim n_inner rotary_dim".split()),
    *({name: "relu"} for name in ("activation_function", "hidden_act")),
    *({name: False} for name in ("is_causal", "scale_attn_weights")),
    *({"rope_scaling": dict(scaling)} for scaling in (YARN, LLAMA3, {"rope_type": "linear", "factor": 4.0})),
    {"rope_scaling": dict(YARN), "original_max_position_embeddings": 64},
    {"apply_residual_connection_post_layernorm": True},
    {"num_key_value_heads": 1},
    {"rms_norm_eps": 0.5},
    {"rope_theta": 20.0},
    {"pretraining_tp": 2, "slow_but_exact": True},
]


def logits_of(kind, folder):
    """Those of the last token, which reads the others from the cache. It runs on the CPU, to be quick."""
    if kind in MODEL_TYPES:
        cls = MODEL_TYPES[kind]["causal-lm"]
        model = cls(folder, config_of(folder, cls))
    else:
        model = tnx.NeuronAutoModelForCausalLM.from_pretrained(
            folder, n_positions=24, tp_degree=1
        )._application
    model.to_cpu()
    model(IDS[:, :-1])
    return model(IDS[:, -1:], position_ids=torch.tensor([[11]])).logits[:, -1]


def with_changes(make, kind, changes):
    """The checkpoint's maker remembers by its arguments, which these tables cannot be."""
    return make.__wrapped__(kind, **copy.deepcopy(changes))


@pytest.mark.parametrize(
    ("kind", "changes", "warning"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "without its scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "without its scale_attn_weights"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "without its apply_residual"),
        ("qwen2", WINDOW | {"max_window_layers": 1}, "without its sliding_window"),
        ("mixtral", {"sliding_window": 4}, "without its sliding_window"),
        ("qwen3", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}, None),
        ("llama", {"partial_rotary_factor": 0.5, "unsloth_version": "1", "rotary_dim": 2}, None),
        ("mistral", {"attention_bias": True, "mlp_bias": True}, None),
        ("gptj", {"rope_theta": 20.0, "num_key_value_heads": 1}, None),
    ],
)
def test_a_config_field_is_applied_and_the_devices_fault_is_reported(checkpoint, kind, changes, warning):
    reference, folder = with_changes(checkpoint, kind, changes)
    with pytest.warns(DeviceWarning, match=warning) if warning else warnings.catch_warnings(action="error"):
        actual = logits_of(kind, folder)
    assert relative_error(actual, reference(IDS).logits[:, -1]) < 1e-4


@pytest.mark.parametrize(
    ("kind", "changes", "name"),
    [
        ("llama", {"is_causal": False}, "is_causal"),
        ("opt", {"enable_bias": False}, "enable_bias"),
        ("opt", {"word_embed_proj_dim": 16}, "word_embed_proj_dim"),
        (
            "dbrx",
            {"ffn_config": {"ffn_hidden_size": 8, "moe_normalize_expert_weights": None}},
            "moe_normalize",
        ),
    ],
)
def test_a_field_that_is_not_followed_is_refused(checkpoint, kind, changes, name):
    with pytest.raises(NotImplementedError, match=name):
        logits_of(kind, with_changes(checkpoint, kind, changes)[1])


def test_a_field_that_a_later_transformers_reads_is_refused(checkpoint, monkeypatch):
    _, folder = checkpoint(logit_scale=2.0)
    known = fields._read_by_transformers("llama")
    assert {"mlp_bias", "is_causal"} <= known
    monkeypatch.setattr(fields, "_read_by_transformers", lambda kind: known | {"logit_scale"})
    with pytest.raises(NotImplementedError, match=r"logit_scale=2\.0"):
        logits_of("llama", folder)


def other_values(table):
    for name, value in table.items():
        if isinstance(value, bool):
            yield {name: not value}
        elif isinstance(value, float):
            yield {name: 0.25 if value != 0.25 else 0.5}
        elif isinstance(value, int) and not name.endswith("_id"):
            yield {name: value * 2}
        elif name in ("attn_config", "ffn_config", "rope_parameters"):
            yield from ({name: value | inner} for inner in other_values(value))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_every_field_is_followed_or_refused(checkpoint, kind):
    base, wrong, followed = checkpoint(kind)[0].config.to_dict(), [], 0
    own = {name: x for name, x in base.items() if name not in hf.PretrainedConfig().to_dict()}
    for changes in (*other_values(own), *FOREIGN):
        if changes.get("attn_config", {}).get("rope_theta", 1e4) != 1e4:
            continue  # The device and transformers 4 read DBRX's inner base, and transformers 5 does not.
        try:
            reference, folder = with_changes(checkpoint, kind, changes)
            expected = reference(IDS, use_cache=False).logits[:, -1]
        except Exception:  # transformers has no such model.
            continue
        try:
            error = relative_error(logits_of(kind, folder), expected)
        except NotImplementedError:
            continue
        except DeviceError:  # NxD Inference's chunked attention needs other settings.
            assert "attention_chunk_size" in changes
            continue
        followed += 1
        wrong += [(changes, error)] * (error > 1e-3)
    assert not wrong and followed > 20
