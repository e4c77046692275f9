"""Export tiny random models with optimum-neuron, and compare with the CPU. The arguments name the cases."""

import json
import os
import shutil
import string
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers as hf
from optimum import neuron
from optimum.commands import optimum_cli

import torch_neuronx

TEXTS = ["a b c d", "e f", "g h i j k"]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def close(actual, expected, atol=1e-4):
    np.testing.assert_allclose(actual, expected, atol=atol)


def tokenizer(**options):
    Path("vocab.txt").write_text(
        "\n".join(["[PAD]", "[SEP]", "[UNK]", "[CLS]", "[MASK]", *string.ascii_lowercase])
    )
    return hf.BertTokenizerFast("vocab.txt", model_max_length=16, **options)


def saved(folder, model, *processors):
    for part in model, *processors:
        part.save_pretrained(folder)
    return model.eval()


def bert(folder, kind=hf.BertForSequenceClassification):
    return saved(folder, kind(hf.BertConfig(vocab_size=31, initializer_range=0.5, **SIZES)), tokenizer())


def encoder():
    cpu = bert("bert")
    model = neuron.NeuronModelForSequenceClassification.from_pretrained(
        "bert", export=True, batch_size=2, sequence_length=16, dynamic_batch_size=True
    )
    inputs = tokenizer()(TEXTS, padding=True, return_tensors="pt")
    close(model(**inputs).logits, cpu(**inputs).logits)
    model.save_pretrained("bert-neuron")
    tokenizer().save_pretrained("bert-neuron")
    (actual,) = neuron.pipeline("text-classification", "bert-neuron")(TEXTS[0])
    (expected,) = hf.pipeline("text-classification", "bert", device="cpu")(TEXTS[0])
    assert actual["label"] == expected["label"]
    close(actual["score"], expected["score"])


def cache():
    """Later exports trace nothing, and get the weights that the checkpoint has by then."""
    inputs = tokenizer()(TEXTS[0], return_tensors="pt")
    for source in "compiler", "local cache", "hub":
        if source == "hub":
            with mock.patch.object(sys, "argv", ["optimum-cli", "neuron", "cache", "synchronize"]):
                optimum_cli.main()
            shutil.rmtree(os.environ["NEURON_COMPILE_CACHE_URL"])
        cpu = bert("cached", hf.BertForMaskedLM)
        with mock.patch.object(torch_neuronx, "trace", wraps=torch_neuronx.trace) as trace:
            model = neuron.NeuronModelForMaskedLM.from_pretrained(
                "cached", export=True, batch_size=1, sequence_length=16, inline_weights_to_neff=False
            )
        assert trace.call_count == (source == "compiler"), source
        close(model(**inputs).logits, cpu(**inputs).logits)


def sentences():
    from sentence_transformers import SentenceTransformer

    bert("plain", hf.BertModel)
    cpu = SentenceTransformer("plain", device="cpu")
    cpu.save("sentences")
    kind = getattr(neuron, "NeuronSentenceTransformers", None) or neuron.NeuronModelForSentenceTransformers
    model = kind.from_pretrained("sentences", export=True, batch_size=3, sequence_length=16)
    inputs = tokenizer()(TEXTS, padding=True, return_tensors="pt")
    close(model(**inputs).sentence_embedding, cpu.encode(TEXTS))


def t5(beams=1, ranks=1):
    config = hf.T5Config(31, 16, 8, 32, 2, num_heads=2, decoder_start_token_id=0, initializer_factor=3.0)
    words = tokenizer(model_input_names=["input_ids", "attention_mask"])
    cpu = saved("t5", hf.T5ForConditionalGeneration(config), words)
    model = neuron.NeuronModelForSeq2SeqLM.from_pretrained(
        "t5", export=True, batch_size=1, sequence_length=16, num_beams=beams, tensor_parallel_size=ranks
    )
    inputs = words(TEXTS[0], return_tensors="pt", padding="max_length")
    options = {"num_beams": beams, "num_return_sequences": beams, "max_length": 16}
    actual, expected = (each.generate(**inputs, **options).tolist() for each in (model, cpu))
    assert actual == expected and len(set(expected[0])) > 2, (actual, expected)


def t5_beams():
    t5(beams=2)


def t5_two_ranks():
    t5(beams=2, ranks=2)


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = hf.WhisperConfig(
        vocab_size=31,
        d_model=16,
        init_std=0.5,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
        decoder_start_token_id=2,
        begin_suppress_tokens=None,
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
    )
    features = hf.WhisperFeatureExtractor()
    cpu = saved("whisper", hf.WhisperForConditionalGeneration(config), features, tokenizer())
    model = neuron.NeuronWhisperForConditionalGeneration.from_pretrained(
        "whisper", export=True, batch_size=1, sequence_length=16
    )
    sound = features(np.sin(np.arange(16000) / 9), sampling_rate=16000, return_tensors="pt").input_features
    actual, expected = (each.generate(sound, max_new_tokens=8).tolist() for each in (model, cpu))
    assert actual == expected and len(set(expected[0])) > 1, (actual, expected)


def stable_diffusion():
    import diffusers

    pieces = ["<|startoftext|>", "<|endoftext|>", *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    Path("vocab.json").write_text(json.dumps({piece: number for number, piece in enumerate(pieces)}))
    Path("merges.txt").write_text("#version: 0.2\n")
    blocks = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    text = hf.CLIPTextConfig(vocab_size=28, bos_token_id=0, eos_token_id=1, **SIZES)
    cpu = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, **blocks
        ),
        text_encoder=hf.CLIPTextModel(text).eval(),
        tokenizer=hf.CLIPTokenizer("vocab.json", "merges.txt", model_max_length=77),
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=16,
            attention_head_dim=2,
            **blocks,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    cpu.save_pretrained("diffusion")

    def draw(pipeline):
        seeded = torch.Generator().manual_seed(0)
        return pipeline(TEXTS[0], num_inference_steps=2, generator=seeded, output_type="np").images

    expected = draw(cpu)
    model = neuron.NeuronStableDiffusionPipeline.from_pretrained(
        "diffusion", export=True, batch_size=1, height=16, width=16, num_images_per_prompt=1, auto_cast="none"
    )
    close(draw(model), expected, atol=1e-3)


if __name__ == "__main__":  # Tracing for several ranks starts processes that import this file.
    outcomes = {}
    for case in sys.argv[1:]:
        torch.manual_seed(0)
        try:
            with torch.no_grad():
                globals()[case]()
            outcomes[case] = "ok"
        except Exception:
            outcomes[case] = traceback.format_exc()
    Path("outcomes.json").write_text(json.dumps(outcomes))
