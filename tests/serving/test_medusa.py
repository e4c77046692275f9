"""Medusa gives the base model's greedy tokens, whether its heads are right or wrong."""

import json
import shutil

import pytest
import torch

from localneuron.cli import inference_demo
from neuronx_distributed_inference.models.llama.modeling_llama import NeuronLlamaForCausalLM
from neuronx_distributed_inference.models.qwen2.modeling_qwen2 import NeuronQwen2ForCausalLM
from serving.llm import PROMPT, config_of, generate, greedy, served

TREE = [[0], [0, 0], [1], [1, 0], [0, 1], [1, 1], [2]]
MEDUSA = {"is_medusa": True, "num_medusa_heads": 2, "medusa_speculation_length": 8, "medusa_tree": TREE}


@pytest.fixture(scope="module")
def with_heads(checkpoint, tmp_path_factory):
    """Fit heads to the greedy text. By position, they rank the right token first, second or nowhere."""
    reference, source = checkpoint()
    folder = shutil.copytree(source, tmp_path_factory.mktemp("medusa") / "model")
    text, heads, seeded = greedy(reference, length=27), {}, torch.Generator().manual_seed(0)
    with torch.no_grad():
        hidden = reference.model(text).last_hidden_state[0, :24]
    for head in range(2):
        weight, bias = 0.1 * torch.randn(48, 48, generator=seeded), torch.randn(48, generator=seeded)
        scores = torch.zeros(24, 101)
        for place in range(24):
            right = int(text[0, place + head + 2])
            scores[place, [(right + offset) % 101 for offset in (1, 2, 3)]] = torch.tensor([4.0, 2.0, 1.0])
            scores[place, right] = (5.0, 3.0, -1.0, 3.0, -1.0, 5.0, 3.0)[(place + head) % 7]
        features = hidden + torch.nn.functional.silu(hidden @ weight.T + bias)
        own = {"0.linear.weight": weight, "0.linear.bias": bias, "1.weight": (features.pinverse() @ scores).T}
        heads |= {f"medusa_head_{head}.{name}": x for name, x in own.items()}
    torch.save(heads, folder / "medusa_heads.pt")
    return reference, folder


def test_tokens_and_logits_are_the_base_models_in_the_steps_that_the_heads_allow(with_heads, tmp_path):
    reference, folder = with_heads
    model, roots = served(folder, tmp_path, tp_degree=2, **MEDUSA), []
    model.medusa_speculation_model.register_forward_pre_hook(lambda _, xs: roots.append(int(xs[2][0, 0])))
    found = generate(model, assistant_model=model, output_logits=True, return_dict_in_generate=True)
    assert torch.equal(found.sequences, greedy(reference))
    expected = reference(found.sequences).logits[:, PROMPT.shape[1] - 1 : -1]
    torch.testing.assert_close(torch.stack(found.logits, 1), expected, atol=2e-4, rtol=1e-4)
    # No draft is accepted, then both, then one. At 20, the right second draft is beyond the KV cache.
    assert roots == [5, 6, 9, 11, 13, 16, 18, 20, 22]


def test_the_device_may_choose_the_tokens(with_heads):
    reference, folder = with_heads
    settings = {"on_device_sampling_config": {"dynamic": True}, **MEDUSA}
    model = NeuronLlamaForCausalLM(folder, config_of(folder, **settings))
    model.to_cpu()
    assert torch.equal(generate(model, assistant_model=model), greedy(reference))
    with pytest.raises(ValueError, match="assistant_model=model"):
        generate(model)


def test_inference_demo_reads_the_tree(with_heads, tmp_path, capsys):
    (tmp_path / "tree.json").write_text(json.dumps(TREE), encoding="utf-8-sig")
    words = "--model-type llama --task-type causal-lm run --prompt Hi --compile-dry-run --seq-len 24"
    words += " --on-device-sampling --is-medusa --num-medusa-heads 2 --medusa-speculation-length 8"
    paths = ["--model-path", with_heads[1], "--compiled-model-path", tmp_path / "out"]
    paths += ["--medusa-tree-json", tmp_path / "tree.json"]
    assert inference_demo.main([*words.split(), *map(str, paths)]) == 0
    assert "medusa_speculation_model [1, 8] [1, 24]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"medusa_tree": None}, "not a list of paths"),
        ({"medusa_tree": [*TREE[:-1], [3, 0]]}, r"but not \[3\]"),
        ({"num_medusa_heads": 1}, "num_medusa_heads=1"),
        ({"medusa_speculation_length": 7}, "8 nodes"),
        ({"batch_size": 2}, "batch_size=1"),
    ],
)
def test_a_bad_setting_is_named(checkpoint, changes, text):
    with pytest.raises(ValueError, match=text):
        config_of(checkpoint()[1], **MEDUSA | changes)


def test_only_llama_has_heads(checkpoint):
    folder = checkpoint()[1]
    with pytest.raises(ValueError, match="only the Llama class"):
        NeuronQwen2ForCausalLM(folder, config_of(folder, NeuronQwen2ForCausalLM, **MEDUSA))
