"""The options of `NeuronAttentionBase`, against transformers or a few lines of PyTorch."""

import copy
import shutil

import pytest
import torch
from torch.nn import functional

from localneuron.errors import DeviceError, DeviceWarning
from localneuron.libraries.nxd.grid import recording_as
from neuronx_distributed_inference.models.llama.modeling_llama import (
    NeuronLlamaAttention,
    NeuronLlamaForCausalLM,
    register_module,
)
from neuronx_distributed_inference.modules.attention.attention_base import (
    NeuronAttentionBase,
    QKNormPlacement,
)
from neuronx_distributed_inference.modules.checkpoint import save_state_dict_safetensors
from neuronx_distributed_inference.utils.hf_adapter import HuggingFaceGenerationAdapter
from serving.llm import PROMPT, config_of, on_cpu, served, stepwise_logits
from support import relative_error

IDS = torch.arange(3, 17)[None] * 5


def chunked_logits(reference, ids, chunk):
    places = torch.arange(ids.shape[1])
    is_seen = (places <= places[:, None]) & (places // chunk == places[:, None] // chunk)
    return reference(ids, attention_mask=is_seen[None, None]).logits


def test_context_parallelism_gives_the_same_logits_from_a_second_copy_of_the_projections(
    checkpoint, tmp_path
):
    reference, folder = checkpoint(num_attention_heads=8, num_key_value_heads=4, num_hidden_layers=1)
    model = served(folder, tmp_path, tp_degree=8, cp_degree=4, max_context_length=12)
    assert relative_error(stepwise_logits(model, IDS, 11), reference(IDS).logits[:, 10:]) < 1e-4
    shapes = {name: type.shape for name, type in model.traced_model.weight_types.items()}
    assert [shapes[f"layers.0.self_attn.{part}q_proj.weight"] for part in ("", "cte.")] == [(6, 48), (24, 48)]
    for keywords, text in [
        ({"tp_degree": 8, "cp_degree": 3}, "evenly divisible by CP"),
        ({"tp_degree": 8, "cp_degree": 4, "seq_len": 10}, "10 is not divisible by 4"),
        ({"tp_degree": 2, "cp_degree": 2}, "multiple of the number of key-value heads"),
    ]:
        with pytest.raises(DeviceError, match=text):
            served(folder, tmp_path, **keywords)


def test_a_token_attends_only_within_its_chunk(checkpoint, monkeypatch):
    reference, folder = checkpoint()[0], checkpoint(attention_chunk_size=4)[1]
    with pytest.raises(ValueError, match="attn_kernel_enabled: None is not yet supported with chunked"):
        config_of(folder)
    model = on_cpu(folder, attn_kernel_enabled=False)
    assert relative_error(stepwise_logits(model, IDS, 7), chunked_logits(reference, IDS, 4)[:, 6:]) < 1e-4

    def shifted(offset):
        ids, wanted = (
            functional.pad(PROMPT, (offset, 0)),
            {"return_dict_in_generate": True, "output_logits": True},
        )
        output = HuggingFaceGenerationAdapter(model, [offset]).generate(ids, max_new_tokens=5, **wanted)
        expected = chunked_logits(reference, output.sequences[:, offset:-1], 4)[:, 4:]
        return relative_error(torch.stack(output.logits, 1), expected)

    assert shifted(8) < 1e-4
    with pytest.warns(DeviceWarning, match="attends to its padding"):
        assert shifted(6) < 1e-4
    monkeypatch.setenv("LOCALNEURON_RELEASE", "2.25")
    assert config_of(folder).attention_chunk_size == 4


def test_qk_layernorm_normalises_each_head_in_a_registered_class(checkpoint, tmp_path):
    reference, folder = checkpoint()
    reference, state, made = copy.deepcopy(reference), reference.state_dict(), []
    for name, layer in reference.named_modules():
        if name.endswith(("q_proj", "k_proj")):
            gain, bias, prefix = *torch.randn(2, 8), name.replace("_proj", "_layernorm")
            state |= {f"{prefix}.weight": gain.clone(), f"{prefix}.bias": bias.clone()}
            layer.register_forward_hook(
                lambda _, __, y, own=(gain, bias): functional.layer_norm(
                    y.unflatten(2, (-1, 8)), [8], *own
                ).flatten(2)
            )
    shutil.copy(folder / "config.json", tmp_path)
    save_state_dict_safetensors(state, tmp_path)

    @register_module("Counted")
    class Counted(NeuronLlamaAttention):
        def __init__(self, **keywords):
            super().__init__(**keywords)
            made.append(self)

    model = on_cpu(tmp_path, NeuronLlamaForCausalLM, qk_layernorm=True, attn_cls="Counted")
    assert made and relative_error(stepwise_logits(model, PROMPT, 3), reference(PROMPT).logits[:, 2:]) < 1e-4


@pytest.mark.parametrize("placement", QKNormPlacement)
def test_qk_norm_with_rope_on_adjacent_pairs(checkpoint, monkeypatch, placement):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    keywords = {"use_qk_norm": True, "qk_norm_placement": placement, "rope_theta": 100.0, **sizes}
    config, x, places = config_of(checkpoint()[1]), torch.randn(1, 5, 16), torch.arange(5)
    with recording_as(0, 1):
        with pytest.raises(TypeError, match="qk_norm_placement"):
            NeuronAttentionBase(config, **keywords)
        monkeypatch.setenv("LOCALNEURON_RELEASE", "2.25")
        layer = NeuronAttentionBase(config, **keywords)
        found = layer(x, position_ids=places[None], use_polar_compatible_rope=True).hidden_states
    turns = torch.polar(torch.ones(1), places[:, None, None] * 100 ** -(torch.arange(4) / 4))

    def heads(y):
        y = functional.rms_norm(y, [16], eps=1e-6) if placement is QKNormPlacement.PRE_ROPE else y
        y = torch.view_as_real(torch.view_as_complex(y.view(1, 5, 2, 4, 2)) * turns).flatten(3)
        return (
            y if placement is QKNormPlacement.PRE_ROPE else functional.rms_norm(y, [8], eps=1e-6)
        ).transpose(1, 2)

    q, k, v = (x @ each.weight.T for each in (layer.q_proj, layer.k_proj, layer.v_proj))
    mixed = functional.scaled_dot_product_attention(heads(q), heads(k), v.view(1, 5, 2, 8).transpose(1, 2))
    torch.testing.assert_close(found, mixed.transpose(1, 2).flatten(2) @ layer.o_proj.weight.T)
