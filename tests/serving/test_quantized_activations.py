"""fp8 activations, against transformers' model with the same roundings."""

import copy
from functools import partial

import pytest
import torch

from neuronx_distributed_inference.models.llama.modeling_llama import NeuronLlamaForCausalLM
from neuronx_distributed_inference.modules.checkpoint import save_state_dict_safetensors
from serving.llm import PROMPT, config_of, on_cpu, served, stepwise_logits
from support import relative_error

KERNEL = {"mlp_kernel_enabled": True, "quantized_mlp_kernel_enabled": True}

pytestmark = pytest.mark.filterwarnings("error:(?s).*may refuse float8", "ignore:(?s).*needs bfloat16")


@pytest.fixture(autouse=True)
def special_scalars(monkeypatch):
    monkeypatch.setenv("XLA_HANDLE_SPECIAL_SCALAR", "1")


def fp8(x, dims=-1):
    scale = x.abs().amax(dims, keepdim=True) / 240
    return (x / scale).to(torch.float8_e4m3fn), scale


def with_fp8_weights(reference, folder, is_wanted, rounded):
    """Save a checkpoint in the form of Llama 3.1 405B's, and return the model that computes with it."""
    model, state = copy.deepcopy(reference), reference.state_dict()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and is_wanted(name):
            state[f"{name}.weight"], state[f"{name}.weight_scale"] = weight, scale = fp8(layer.weight.data)
            layer.weight.data = weight.float() * scale
            layer.register_forward_pre_hook(partial(lambda name, _, args: rounded(name, *args), name))
    reference.config.save_pretrained(folder)
    save_state_dict_safetensors(state, folder)
    return model


def test_the_kernel_rounds_each_tokens_clipped_activations_on_each_core(checkpoint, tmp_path):
    def rounded(name, x):
        parts = map(fp8, x.clamp(-3, 3).split(128, -1))  # The first core has 128 of the MLP's 150.
        return torch.cat([part.float() * scale for part, scale in parts], -1)

    reference, folder = checkpoint(intermediate_size=150)[0], tmp_path / "fp8"
    expected = with_fp8_weights(reference, folder, lambda name: "layers.1.mlp" in name, rounded)(
        PROMPT
    ).logits
    exempt = ["lm_head", "self_attn", "layers.0.mlp"]
    model = served(
        folder, tmp_path, tp_degree=2, quantize_clamp_bound=3, modules_to_not_convert=exempt, **KERNEL
    )
    found = stepwise_logits(model, PROMPT, 3)
    assert (
        relative_error(found, expected[:, 2:]) < 1e-4 < relative_error(found, reference(PROMPT).logits[:, 2:])
    )
    assert model.traced_model.weight_types["layers.1.mlp.up_proj.weight"].nbytes == 128 * 48


def test_dynamic_quantisation_shares_a_scale_among_the_batch(checkpoint, tmp_path):
    def rounded(name, x):
        part, scale = fp8(x if name.endswith(("o_proj", "down_proj")) else x.clamp(-2, 2), (0, 2))
        return part.float() * scale

    ids = torch.cat([PROMPT, PROMPT.flip(1)])
    expected = with_fp8_weights(checkpoint()[0], tmp_path, lambda name: True, rounded)(ids).logits
    model = on_cpu(tmp_path, batch_size=2, activation_quantization_type="dynamic", quantize_clamp_bound=2)
    assert relative_error(stepwise_logits(model, ids, 3), expected[:, 2:]) < 1e-4


def test_a_checkpoint_that_is_not_fp8_is_named(checkpoint):
    with pytest.raises(ValueError, match="Quantise those layers"):
        on_cpu(checkpoint()[1], activation_quantization_type="dynamic")


def test_trn2_is_predicted_to_multiply_fp8_faster(checkpoint, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "trn2.48xlarge")
    sizes = {"hidden_size": 6144, "intermediate_size": 16384, "num_hidden_layers": 1}

    def seconds(**keywords):
        folder = checkpoint()[1]
        config = config_of(
            folder, seq_len=2048, torch_dtype="bfloat16", trace_tokengen_model=False, **keywords
        )
        vars(config).update(sizes)
        return NeuronLlamaForCausalLM(folder, config).get_builder().trace(False).buckets[0].predicted_seconds

    assert 0.45 < seconds(**KERNEL) / seconds() < 0.8
