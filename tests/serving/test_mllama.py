"""Mllama against transformers' model, which is changed in the three ways in which the device's differs."""

import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from localneuron.errors import DeviceError
from neuronx_distributed_inference.models.mllama.modeling_mllama import NeuronMllamaForCausalLM as Mllama
from neuronx_distributed_inference.models.mllama.utils import (
    add_instruct,
    create_vision_mask,
    get_image_tensors,
)
from serving.llm import config_of, generate, served
from support import ROOT, command

IMAGE_TOKEN, NEW = 101, 6
WITH_IMAGE, TEXT = [1, 17, IMAGE_TOKEN, 54, 3], [1, 9, 33, 70, 8, 21, 4]
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (7, 15, 3), dtype=np.uint8))
BENCHMARK = """
import sys
sys.path.insert(0, sys.argv[1])
from neuronx_distributed_inference.models.mllama.modeling_mllama import NeuronMllamaForCausalLM
from neuronx_distributed_inference.utils.benchmark import benchmark_sampling
from serving.llm import served

benchmark_sampling(served(sys.argv[2], "out", NeuronMllamaForCausalLM, tp_degree=2), image=True)
"""


@pytest.fixture(scope="module")
def mllama(tmp_path_factory):
    torch.manual_seed(0)
    text = {"vocab_size": 101, "hidden_size": 24, "intermediate_size": 21, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 6, "num_key_value_heads": 2, "cross_attention_layers": [0, 2]}
    text |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    vision = {"hidden_size": 12, "attention_heads": 3, "intermediate_size": 13, "vision_output_dim": 36}
    vision |= {"num_hidden_layers": 2, "num_global_layers": 1, "intermediate_layers_indices": [0, 1]}
    vision |= {"image_size": 8, "patch_size": 4}
    config = hf.MllamaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE_TOKEN)
    model, folder = hf.MllamaForConditionalGeneration(config).eval(), tmp_path_factory.mktemp("mllama")
    with torch.no_grad():
        for weight in model.parameters():  # The gates start at 0, which would hide the image.
            weight += (0.8 if weight.numel() == 1 else 0.3) * torch.randn_like(weight)
    model.save_pretrained(folder)

    def keep_inputs(encoder, args, output):  # As transformers 4 and Meta's code do.
        output.hidden_states = (args[0], *output.hidden_states)

    def skip_before_image(layer, args, keywords, output):
        return torch.where(keywords["full_text_row_masked_out_mask"][:, 0].bool(), output, args[0])

    model.model.vision_model.transformer.register_forward_hook(keep_inputs)
    for number in text["cross_attention_layers"]:
        model.model.language_model.layers[number].register_forward_hook(skip_before_image, with_kwargs=True)
    return model, folder


@torch.no_grad()
def expected_logits(reference, tokens, picture=None):
    """Return the logits from which the last `NEW` tokens were chosen."""
    image = {}
    if picture:
        size = {"height": 8, "width": 8}
        processor = hf.MllamaImageProcessorPil(
            size=size, image_mean=OPENAI_CLIP_MEAN, image_std=OPENAI_CLIP_STD
        )
        image = dict(processor([[picture]], return_tensors="pt"))
        del image["num_tiles"]
        follows_image = (tokens == IMAGE_TOKEN).cumsum(0)
        seen = follows_image[None, :, None, None] * image["aspect_ratio_mask"][:, None]
        seen[:, -NEW:] = 1  # Decode sees the blank tiles too.
        image["cross_attention_mask"] = seen
    return reference(input_ids=tokens[None], **image).logits[0, -NEW - 1 : -1]


def image_inputs(model, ids, pictures):
    names = "pixel_values", "aspect_ratios", "num_chunks", "has_image"
    inputs = dict(zip(names, get_image_tensors(model.config, pictures), strict=True))
    return inputs | {"vision_mask": create_vision_mask(ids, IMAGE_TOKEN)}


@pytest.fixture(scope="module")
def model(mllama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    return served(mllama[1], folder, Mllama, tp_degree=2, batch_size=2, is_continuous_batching=True)


@pytest.mark.parametrize("padded", [[*WITH_IMAGE, 0, 0], [0, 0, *WITH_IMAGE]], ids=["right", "left"])
def test_a_batch_with_and_without_an_image_gives_transformers_logits(mllama, model, padded):
    ids = torch.tensor([padded, TEXT])
    wanted = {"max_new_tokens": NEW, "output_logits": True, "return_dict_in_generate": True}
    found = generate(model, ids, **wanted, **image_inputs(model, ids, [[PICTURE], []]))
    for row, (prompt, picture) in enumerate([(WITH_IMAGE, PICTURE), (TEXT, None)]):
        new = found.sequences[row, -NEW:]
        expected = expected_logits(mllama[0], torch.cat([torch.tensor(prompt), new]), picture)
        torch.testing.assert_close(torch.stack(found.logits, 1)[row], expected, atol=2e-4, rtol=1e-4)
        assert torch.equal(new, expected.argmax(-1))


def test_a_sequence_keeps_its_image_while_another_begins(mllama, model):
    tokens = torch.tensor([*WITH_IMAGE, *range(10, 10 + NEW)])
    for row, picture in [(1, PICTURE), (0, PICTURE.rotate(90, expand=True))]:
        ids = tokens[None, :5]
        model(ids, seq_ids=torch.tensor([row]), **image_inputs(model, ids, [[picture]]))
    found = model(tokens[None, 5:6], seq_ids=torch.tensor([1]), position_ids=torch.tensor([[5]])).logits
    torch.testing.assert_close(
        found[0, 0], expected_logits(mllama[0], tokens, PICTURE)[1], atol=2e-4, rtol=1e-4
    )


def test_skip_vision_is_the_text_model(mllama):
    model, ids = Mllama(mllama[1], config_of(mllama[1], Mllama, skip_vision=True)), torch.tensor([TEXT])
    model.to_cpu()
    tokens = generate(model, ids, max_new_tokens=NEW)[0]
    assert torch.equal(tokens[-NEW:], expected_logits(mllama[0], tokens).argmax(-1))


def test_bad_inputs_and_settings_are_named(mllama, model):
    ids = torch.tensor([WITH_IMAGE])
    inputs = image_inputs(model, ids, [[PICTURE]])
    for changes, text in [
        ({"pixel_values": None}, r"pixel_values must be a tensor of \[1, 1, 4, 3, 8, 8\]"),
        ({"aspect_ratios": torch.tensor([[[3, 3]]])}, r"aspect_ratios holds \[3, 3\]"),
        ({"num_chunks": torch.tensor([[5]])}, "must be 1 to 4"),
    ]:
        with pytest.raises(ValueError, match=text):
            model(ids, **inputs | changes)
    with pytest.raises(ValueError, match="at most one"):
        get_image_tensors(model.config, [[PICTURE, PICTURE]])
    with pytest.raises(ValueError, match="no speculative decoding"):
        Mllama(mllama[1], config_of(mllama[1], Mllama, speculation_length=2))
    with pytest.raises(DeviceError, match=r"(?s)tp_degree=8.*Use one of 1, 2\."):
        Mllama(mllama[1], config_of(mllama[1], Mllama, tp_degree=8))
    with pytest.raises(DeviceError, match="is_block_kv_layout"):
        Mllama(mllama[1], config_of(mllama[1], Mllama, is_block_kv_layout=True))


def test_add_instruct_gives_the_tutorials_prompt():
    assert add_instruct("Hi", torch.tensor([1])) == (
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n<|image|>Hi<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n"
    )


@pytest.mark.exhaustive
def test_a_dry_check_needs_only_the_config(mllama, tmp_path):
    shutil.copy(mllama[1] / "config.json", tmp_path)
    check = "localneuron", "check", "--dry", "--instance", "inf2.xlarge", "--"
    done = command(*check, "python", "-c", BENCHMARK, ROOT / "tests", tmp_path, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert '"token_generation_model"' in done.stdout
    assert "TTFT" in done.stdout + done.stderr
