"""transformers' architectures, tiny and random: traced without padding, and called with and without it."""

import pytest
import torch
import transformers

import torch_neuronx
from against_eager import relative_error, tensors_in, trace_silently
from localneuron.errors import DeviceError, DeviceWarning
from localneuron.frontends.torch.tracing.structure import plain_outputs
from models.tiny import ByKeyword, inputs_for, tiny_model

pytestmark = pytest.mark.filterwarnings("error::localneuron.errors.DeviceWarning")

IS_VERSION_4 = transformers.__version__.startswith("4.")

ENCODERS = """
AlbertModel BertForQuestionAnswering ConvBertModel DebertaV2Model DistilBertForMaskedLM ElectraModel
MobileBertModel ModernBertModel MPNetModel RoFormerModel RobertaForSequenceClassification XLNetModel
"""
DECODERS = """
BloomForCausalLM CodeGenForCausalLM CohereForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM
GPT2LMHeadModel GPTJForCausalLM GPTNeoXForCausalLM LlamaForCausalLM
MistralForCausalLM MptForCausalLM OPTForCausalLM Phi3ForCausalLM Qwen2ForSequenceClassification
Qwen3ForCausalLM
"""
# These split a fused projection into parts of different sizes, which torch-xla gets wrong by default.
UNEVEN_SPLITS = "FalconForCausalLM GPTBigCodeForCausalLM MambaForCausalLM"
ENCODER_DECODERS = """
BartForConditionalGeneration LongT5Model M2M100Model MarianMTModel PegasusModel T5ForConditionalGeneration
"""
VISION = """
BeitModel ConvNextV2Model Dinov2Model DPTForDepthEstimation MobileNetV2ForSemanticSegmentation
MobileViTModel PoolFormerModel RegNetModel ResNetModel SegformerForSemanticSegmentation SwinModel ViTModel
VideoMAEModel YolosForObjectDetection
"""
AUDIO = "ASTModel HubertModel Speech2TextModel Wav2Vec2ForCTC WavLMModel WhisperForConditionalGeneration"
MULTIMODAL = "BlipModel CLIPModel CLIPSegForImageSegmentation GitModel SiglipModel"
# transformers 4 picks out each expert's tokens, which takes shapes that depend on data.
EXPERTS = "MixtralForCausalLM OlmoeForCausalLM Qwen2MoeForCausalLM"
# These are slow, or much like another. Over forty are left without them.
EXHAUSTIVE = """
AlbertModel BeitModel CLIPSegForImageSegmentation CodeGenForCausalLM CohereForCausalLM ConvNextV2Model
DPTForDepthEstimation ElectraModel Gemma2ForCausalLM HubertModel LongT5Model M2M100Model MobileBertModel
MobileNetV2ForSemanticSegmentation MobileViTModel OlmoeForCausalLM PegasusModel Qwen2MoeForCausalLM
RegNetModel SegformerForSemanticSegmentation SiglipModel
""".split()

_STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
_WAVEFORM = {
    "conv_dim": [8] * 3,
    "conv_stride": [5, 4, 4],
    "conv_kernel": [10, 4, 4],
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}
# What shrinking by name does not cover.
SETTINGS = {
    "ASTModel": {"max_length": 24, "num_mel_bins": 20},
    "CLIPSegForImageSegmentation": {
        "extract_layers": [0, 1],
        "reduce_dim": 8,
        "decoder_intermediate_size": 8,
    },
    "ConvNextV2Model": _STAGES,
    "DPTForDepthEstimation": {
        "num_hidden_layers": 4,
        "backbone_out_indices": [0, 1, 2, 3],
        "neck_hidden_sizes": [4, 8, 8, 16],
        "fusion_hidden_size": 8,
    },
    "HubertModel": _WAVEFORM,
    "LongT5Model": {"local_radius": 3, "global_block_size": 4, "encoder_attention_type": "transient-global"},
    "MobileBertModel": {"embedding_size": 16, "intra_bottleneck_size": 16, "num_feedforward_networks": 2},
    "MobileNetV2ForSemanticSegmentation": {"depth_multiplier": 0.25, "output_stride": 8},
    "MobileViTModel": {
        "hidden_sizes": [8] * 3,
        "neck_hidden_sizes": [8] * 7,
        "image_size": 64,
        "patch_size": 2,
    },
    "ModernBertModel": {"local_attention": 4} | ({"reference_compile": False} if IS_VERSION_4 else {}),
    "PoolFormerModel": _STAGES,
    "Qwen2ForSequenceClassification": {"pad_token_id": 0},
    "RegNetModel": _STAGES | {"groups_width": 4},
    "ResNetModel": _STAGES,
    "SegformerForSemanticSegmentation": _STAGES
    | {"num_attention_heads": [1, 1, 2, 2], "decoder_hidden_size": 8},
    "Speech2TextModel": {"conv_channels": 16},
    "SwinModel": {"patch_size": 2, "depths": [2, 2], "num_heads": [2, 4], "window_size": 3},
    "VideoMAEModel": {"num_frames": 4},
    "Wav2Vec2ForCTC": _WAVEFORM,
    "WavLMModel": _WAVEFORM,
    "WhisperForConditionalGeneration": {"max_source_positions": 15},
    "XLNetModel": {"mem_len": None},
    "YolosForObjectDetection": {"image_size": [32, 48], "num_detection_tokens": 5},
}
SHAPES = {
    "ASTModel": {"features": (24, 20)},
    "Speech2TextModel": {"features": (30, 80)},
    "VideoMAEModel": {"pixels": (4, 3, 32, 32)},
    "WhisperForConditionalGeneration": {"features": (80, 30)},
    "YolosForObjectDetection": {"pixels": (3, 40, 40)},
}


def cases(*groups):
    names = " ".join(groups).split()
    return [pytest.param(name, marks=pytest.mark.exhaustive if name in EXHAUSTIVE else ()) for name in names]


def prepared(name, dtype=torch.float32, **settings):
    """The model, and a function that makes fresh inputs for it."""
    model = tiny_model(name, **SETTINGS.get(name, {}) | settings).to(dtype)

    def make_inputs(padded):
        inputs = inputs_for(model, padded, **SHAPES.get(name, {})).values()
        return tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)

    return ByKeyword(model, inputs_for(model, False, **SHAPES.get(name, {}))), make_inputs


def assert_traces(model, make_inputs, tolerance=1e-4):
    traced = trace_silently(model, make_inputs(padded=False))
    for inputs in (make_inputs(padded=False), make_inputs(padded=True)):
        with torch.no_grad():
            expected = tensors_in(plain_outputs(model(*inputs)))
        assert expected
        for got, wanted in zip(tensors_in(traced(*inputs)), expected, strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            assert torch.equal(got, wanted) or relative_error(got, wanted) < tolerance


@pytest.mark.parametrize("name", cases(ENCODERS, DECODERS, ENCODER_DECODERS, VISION, AUDIO, MULTIMODAL))
def test_architecture(name):
    assert_traces(*prepared(name))


@pytest.mark.parametrize("name", cases(UNEVEN_SPLITS))
def test_an_uneven_split_is_reported_unless_functionalization_is_on(name, monkeypatch):
    with pytest.raises(DeviceWarning, match="parts of this split hold the wrong elements"):
        assert_traces(*prepared(name))
    monkeypatch.setenv("XLA_DISABLE_FUNCTIONALIZATION", "0")
    assert_traces(*prepared(name))


def test_xlnet_with_a_memory_longer_than_its_input_is_refused_as_by_torch_xla():
    with pytest.raises(DeviceError, match=r"Value out of range .* but got -512"):
        assert_traces(*prepared("XLNetModel", mem_len=512))


def test_a_model_that_ignores_its_mask_is_warned_of():
    model, make_inputs = prepared("RwkvForCausalLM", use_cache=False)
    with pytest.warns(UserWarning, match=r"unused .* \(index=1,"):
        torch_neuronx.trace(model, make_inputs(padded=False))
    assert_traces(ByKeyword(model.model, ["input_ids"]), lambda padded: make_inputs(padded)[:1])


@pytest.mark.parametrize("name", cases(EXPERTS))
def test_mixture_of_experts(name):
    model, make_inputs = prepared(name)
    if IS_VERSION_4:
        with pytest.raises(DeviceError, match="shapes that depend on data"):
            torch_neuronx.trace(model, make_inputs(padded=False))
    else:
        assert_traces(model, make_inputs)


@pytest.mark.skipif(IS_VERSION_4, reason="transformers 4 has one way to run experts")
def test_experts_that_sort_are_refused_with_the_way_out():
    model, make_inputs = prepared("MixtralForCausalLM", experts_implementation="grouped_mm")
    with pytest.raises(DeviceError, match=r'(?s)aten::sort .*experts_implementation="batched_mm"'):
        trace_silently(model, make_inputs(padded=False))


@pytest.mark.parametrize(("name", "cause"), [("FNetModel", "Fourier transforms"), ("ViTMAEModel", "sorting")])
def test_refused_architecture(name, cause):
    model, make_inputs = prepared(name)
    with pytest.raises(DeviceError, match=f"(?s)neuronx-cc failed with 70.*{cause}"):
        torch_neuronx.trace(model, make_inputs(padded=False))


@pytest.mark.parametrize("name", ["BertModel", "LlamaForCausalLM"])
def test_attention_written_out(name):
    assert_traces(*prepared(name, attn_implementation="eager", output_attentions=True))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3)], ids=str)
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "ResNetModel", "T5EncoderModel"])
def test_narrow_floats(name, dtype, tolerance):
    assert_traces(*prepared(name, dtype), tolerance)


@pytest.mark.skipif(not IS_VERSION_4, reason="transformers 5 has no torchscript option")
@pytest.mark.parametrize("name", ["BertForSequenceClassification", "GPT2LMHeadModel"])
def test_torchscript_option(name):
    assert_traces(*prepared(name, torchscript=True))


def cache_in(outputs):
    """Its name changed within transformers 5."""
    return outputs["cache" if "cache" in outputs else "past_key_values"]


def keys_and_values(cache):
    if hasattr(cache, "layers"):
        return tuple((layer.keys, layer.values) for layer in cache.layers)
    return tuple(cache)


def test_a_cache_comes_back_as_keys_and_values_for_each_layer():
    model, make_inputs = prepared("LlamaForCausalLM")
    inputs = make_inputs(padded=True)
    actual = cache_in(trace_silently(model, make_inputs(padded=False))(*inputs))
    torch.testing.assert_close(actual, keys_and_values(cache_in(model(*inputs))))


def test_an_encoder_decoders_cache_has_its_own_and_then_the_cross_attentions():
    model, make_inputs = prepared("BartModel")
    inputs = make_inputs(padded=True)
    expected = cache_in(model(*inputs))
    if not isinstance(expected, tuple):
        own, cross = map(keys_and_values, (expected.self_attention_cache, expected.cross_attention_cache))
        expected = tuple(a + b for a, b in zip(own, cross, strict=True))
    actual = cache_in(trace_silently(model, make_inputs(padded=False))(*inputs))
    torch.testing.assert_close(actual, expected)


def test_a_deep_gpt2_with_a_long_padded_prompt_gives_no_nan(scale):
    torch.manual_seed(0)
    length, sizes = 100 * scale, {"n_embd": 32, "n_head": 2, "vocab_size": 50, "use_cache": False}
    tokens = {"bos_token_id": None, "eos_token_id": None}
    config = transformers.GPT2Config(n_layer=2 * scale, n_positions=length, **sizes, **tokens)
    inputs = {"input_ids": torch.randint(50, (2, length)), "attention_mask": torch.ones(2, length).long()}
    model = ByKeyword(transformers.GPT2LMHeadModel(config).eval().requires_grad_(False), inputs)
    traced = trace_silently(model, tuple(inputs.values()), None)
    inputs["attention_mask"][1, : length // 2] = 0
    logits, is_token = traced(*inputs.values())["logits"], inputs["attention_mask"].bool()
    assert logits.isfinite().all()
    assert relative_error(logits[is_token], model(*inputs.values())["logits"][is_token]) < 0.02
