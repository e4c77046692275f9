"""The transformers-neuronx facade, against Hugging Face's own models."""

import copy
import warnings

import pytest
import torch

import transformers_neuronx as tnx
from localneuron.errors import DeviceError, DeviceWarning
from serving.llm import PROMPT, greedy
from support import relative_error
from transformers_neuronx.fused_speculation import FusedSpeculativeDecoder
from transformers_neuronx.gpt2.model import GPT2ForSampling
from transformers_neuronx.speculation import SpeculativeGenerator
from transformers_neuronx.stopping_criteria import StoppingCriteriaList


def on_neuron(folder, **keywords):
    model = tnx.NeuronAutoModelForCausalLM.from_pretrained(folder, **{"n_positions": 24} | keywords)
    model.to_neuron()
    return model


@pytest.fixture(scope="module")
def gpt2(checkpoint):
    reference, folder = checkpoint("gpt2")
    return reference, on_neuron(
        folder, batch_size=2, prompt_batch_size=1, n_positions=[12, 24], context_length_estimate=4
    )


def test_left_padded_prompts_longer_than_the_context_bucket(gpt2):
    (reference, model), starts = gpt2, torch.tensor([0, 2])
    ids = torch.cat([PROMPT, PROMPT.flip(1)])
    sampled = model.sample(ids, 24, start_ids=starts, top_k=1)
    assert torch.equal(sampled[:1], greedy(reference)) and torch.equal(
        sampled[1:, 2:], greedy(reference, ids[1:, 2:], 22)
    )
    adapter = tnx.HuggingFaceGenerationModelAdapter(reference.config, model)
    adapter.reset_generation()
    mask = torch.arange(5) >= starts[:, None]
    assert torch.equal(adapter.generate(input_ids=ids, attention_mask=mask, max_length=24), sampled)
    model(ids[:, :4], torch.arange(4), starts)
    logits = model(ids[:, 4:], torch.tensor([4]), starts)
    torch.testing.assert_close(logits[1], reference(ids[1:, 2:]).logits[0, -1], atol=1e-4, rtol=1e-4)


def test_a_streamer_gets_each_new_token_until_a_criterion_stops_it(gpt2):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    streamer, stop = Streamer(), StoppingCriteriaList([lambda ids, scores: ids.shape[1] == 11])
    torch.manual_seed(0)
    ids = gpt2[1].sample(
        PROMPT, 24, temperature=3.0, streamer=streamer, stopping_criteria_list=stop, no_repeat_ngram_size=1
    )
    assert streamer.pop() is None and torch.equal(torch.cat(streamer, 1), ids[:, 5:])
    assert (
        ids.shape == (2, 11) and [len(set(row)) for row in ids.tolist()] == [11, 11] and not torch.equal(*ids)
    )
    with pytest.raises(ValueError, match="n_positions=24"):
        gpt2[1].sample(PROMPT, 25)


@pytest.mark.parametrize("kind", ["bloom", "gpt_neox", "gptj", "mistral", "opt"])
def test_each_family_gives_transformers_logits(checkpoint, kind):
    reference, folder = checkpoint(kind)
    model = tnx.NeuronAutoModelForCausalLM.from_pretrained(folder, n_positions=24, tp_degree=1)
    model._application.to_cpu()
    model._application.is_loaded_to_neuron = True
    assert torch.equal(model.sample(PROMPT, 24, top_k=1), greedy(reference))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["bloom", "gpt_neox", "gptj", "mistral", "mixtral", "opt"])
def test_each_family_on_two_cores(checkpoint, kind):
    reference, folder = checkpoint(kind)
    assert torch.equal(on_neuron(folder).sample(PROMPT, 24, top_k=1), greedy(reference))


def test_presharded_weights_and_sampling_on_the_device(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", "--model-type=transformer-inference")  # As older samples do.
    reference, folder = checkpoint()
    generation = tnx.GenerationConfig(dynamic=True, do_sample=True, top_k=1)
    keywords = {
        "n_positions": 24,
        "neuron_config": tnx.NeuronConfig(on_device_embedding=True, on_device_generation=generation),
    }
    compiled = tnx.LlamaForSampling.from_pretrained(folder, **keywords)
    compiled.cpu_compile()
    compiled.save(tmp_path)
    model = tnx.LlamaForSampling.from_pretrained(tmp_path, **keywords)
    model.load(tmp_path)
    with pytest.raises(RuntimeError, match="to_neuron"):
        model.sample(PROMPT, 24)
    model.to_neuron()
    expected = greedy(reference)
    assert torch.equal(model.sample(PROMPT, 24), expected)
    end = int(expected[0, 9])
    assert model.sample(PROMPT, 24, eos_token_override=end).shape[1] == expected[0].tolist().index(end, 5) + 1
    generation.top_k, generation.temperature = 50, 9.0
    model.update_generation_config(generation)
    assert not torch.equal(model.sample(PROMPT, 24), expected)


@pytest.mark.exhaustive
def test_int8_storage_and_fused_speculation(checkpoint):
    reference, folder = checkpoint("gpt2")
    config = tnx.NeuronConfig(quant=tnx.QuantizationConfig(quant_dtype="s8", dequant_dtype="f32"))
    draft, target = on_neuron(folder, neuron_config=config), on_neuron(folder)
    assert 1e-4 < relative_error(draft(PROMPT), reference(PROMPT).logits[:, -1]) < 5e-2
    decoder = FusedSpeculativeDecoder(draft, target, 2)
    decoder.to_neuron()
    expected = greedy(reference)
    assert torch.equal(decoder.sample(PROMPT, sequence_length=24), expected)
    with warnings.catch_warnings(action="error", category=DeviceWarning):
        ended = decoder.sample(PROMPT, sequence_length=24, eos_token_id=(end := int(expected[0, 9])))
    assert torch.equal(ended, expected[:, : expected[0].tolist().index(end, 5) + 1])
    assert torch.equal(target.sample(PROMPT, 24, top_k=1), greedy(reference))


@pytest.mark.exhaustive
def test_a_separate_draft_model_changes_no_sample(checkpoint):
    reference, folder = checkpoint()
    target = tnx.LlamaForSampling.from_pretrained(folder, n_positions=24, tp_degree=1)
    target.enable_speculative_decoder(3)
    target.to_neuron()
    draft = on_neuron(folder, tp_degree=1)
    torch.manual_seed(0)
    expected = reference.generate(PROMPT, do_sample=True, top_k=0, max_length=24)
    torch.manual_seed(0)
    assert torch.equal(SpeculativeGenerator(draft, target, 3).sample(PROMPT, 24), expected)
    with pytest.raises(ValueError, match=r"enable_speculative_decoder\(4\)"):
        SpeculativeGenerator(draft, target).sample(PROMPT, 24)


def test_a_misspelt_argument_is_named(checkpoint):
    with pytest.warns(DeviceWarning, match="no effect: tp_degre"):
        tnx.LlamaForSampling.from_pretrained(checkpoint()[1], tp_degre=8)
    with pytest.raises(ValueError, match="n_positions is '128'"):
        tnx.LlamaForSampling.from_pretrained(checkpoint()[1], n_positions="128")


def test_sample_continues_from_the_positions_in_cache_ids(checkpoint):
    reference, folder = checkpoint()
    model, expected = on_neuron(folder, tp_degree=1, context_length_estimate=8), greedy(reference, length=12)
    model(PROMPT[:, :2])
    assert torch.equal(model.sample(PROMPT[:, 2:], 12, torch.arange(2, 5), top_k=1), expected[:, 2:])
    assert torch.equal(
        model.sample(expected[:, 7:8], 12, cache_ids=torch.tensor([7]), top_k=1), expected[:, 7:]
    )
    with pytest.raises(ValueError, match="a place for each token"):
        model.sample(PROMPT, 12, cache_ids=torch.tensor([7]))


def test_cache_ids_give_the_lengths_of_prompts_that_are_padded_on_the_right(checkpoint):
    reference, folder = checkpoint()
    config = tnx.NeuronConfig(
        continuous_batching=tnx.ContinuousBatchingConfig(2), cast_logits_dtype="float16"
    )
    model = on_neuron(folder, tp_degree=1, batch_size=2, context_length_estimate=8, neuron_config=config)
    places, rows = torch.tensor([[0, 1, 2, 3, 4], [0, 1, 2, 0, 0]]), torch.tensor([1, 0])
    new = model.sample(PROMPT.repeat(2, 1), 9, cache_ids=places, start_ids=rows, top_k=1)[:, 5:]
    assert torch.equal(new, torch.cat([greedy(reference, PROMPT[:, :n], n + 4)[:, n:] for n in (5, 3)]))
    assert model(PROMPT, places[:1], rows[:1]).dtype == torch.float16


def test_an_option_that_would_change_values_is_refused(checkpoint):
    for name, make in {
        "bf16_rms_norm": lambda: tnx.NeuronConfig(bf16_rms_norm=True),
        "quantize_method": lambda: tnx.QuantizationConfig(quantize_method="direct_cast"),
        "vocab_size": lambda: tnx.LlamaForSampling.from_pretrained(checkpoint()[1], vocab_size=7),
    }.items():
        with pytest.raises(NotImplementedError, match=name):
            make()


def test_a_save_over_another_model_leaves_none_of_its_weights(checkpoint, tmp_path):
    (_, first), (reference, second) = checkpoint(num_hidden_layers=1), checkpoint(seed=1, num_hidden_layers=1)
    keywords = {"n_positions": 24, "tp_degree": 1}
    old = tnx.LlamaForSampling.from_pretrained(
        first, neuron_config=tnx.NeuronConfig(on_device_embedding=True), **keywords
    )
    old.cpu_compile()
    old.save(tmp_path, sharded_weights=True)
    with pytest.warns(DeviceWarning, match="were another model's"):
        on_neuron(second, **keywords).save(tmp_path)
    model = tnx.LlamaForSampling.from_pretrained(tmp_path, **keywords)
    model.load(tmp_path)
    model.to_neuron()
    assert relative_error(model(PROMPT), reference(PROMPT).logits[:, -1]) < 1e-4


def test_every_token_gets_logits_with_the_configs_own_rotary_fields(checkpoint):
    reference, folder = checkpoint(rotary_percentage=0.5, position_interpolation_factor=4)
    config = tnx.NeuronConfig(output_all_logits=True)
    model = on_neuron(folder, tp_degree=1, batch_size=2, context_length_estimate=4, neuron_config=config)
    # transformers turns a head's parts 0 to 3 with 4 to 7. Make those 0 and 1 with 2 and 3, and the rest
    # still.
    reference, order = copy.deepcopy(reference), [0, 1, 4, 5, 2, 3, 6, 7]
    reference.model.rotary_emb.inv_freq = torch.tensor([1, 1e-2, 0, 0]) / 4
    for name, weight in reference.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            weight.data = weight.unflatten(0, (-1, 8))[:, order].flatten(0, 1)
    logits = model(PROMPT.repeat(2, 1), None, torch.tensor([0, 2]))
    assert relative_error(logits[:1], reference(PROMPT).logits) < 1e-4
    assert relative_error(logits[1:, 2:], reference(PROMPT[:, 2:]).logits) < 1e-4
    assert torch.equal(model.sample(PROMPT.repeat(2, 1), 9, top_k=1)[:1], greedy(reference, length=9))


def test_only_gpt2_with_context_broadcasting_has_log_softmax_scores(checkpoint):
    (reference, folder), config = checkpoint("gpt2"), tnx.NeuronConfig(log_softmax_scores=True)
    model = on_neuron(folder, tp_degree=1, neuron_config=config)
    tokens, scores, logs = model.sample(PROMPT, 8, top_k=1, output_scores=True)
    expected = reference(tokens).logits[0, 4:-1]
    assert relative_error(torch.cat(scores), expected) < 1e-4
    assert relative_error(torch.cat(logs), expected.log_softmax(-1)) < 1e-4
    assert torch.equal(model(PROMPT)[1], logs[0])
    with pytest.raises(DeviceError, match="log_softmax_scores"):
        GPT2ForSampling.from_pretrained(folder, neuron_config=config)


def test_the_manuals_eagle_draft_gives_the_targets_tokens(checkpoint, tmp_path):
    reference, folder = checkpoint(num_hidden_layers=1)
    state = {
        name: x
        for name, x in reference.state_dict().items()
        if not name.endswith(("input_layernorm.weight", ".norm.weight"))
    }
    reference.config.save_pretrained(tmp_path)
    torch.save(
        state | {"fc.weight": torch.eye(48, 96), "fc.bias": torch.zeros(48)}, tmp_path / "pytorch_model.bin"
    )

    def made(folder, **keywords):
        config = tnx.NeuronConfig(on_device_generation=tnx.GenerationConfig(), **keywords)
        return on_neuron(folder, tp_degree=1, neuron_config=config)

    draft = made(tmp_path, is_eagle_draft=True, has_pre_attention_norm=False)
    decoder = FusedSpeculativeDecoder(draft, made(folder, is_eagle_target=True), 2)
    decoder.to_neuron()
    assert torch.equal(decoder.sample(PROMPT, sequence_length=12), greedy(reference, length=12))


def test_a_mixtures_experts_are_quantised(checkpoint):
    reference, folder = checkpoint("mixtral")
    config = tnx.NeuronConfig(quant=tnx.QuantizationConfig(dequant_dtype="f32", quantize_attn=False))
    model, rounded = on_neuron(folder, neuron_config=config), copy.deepcopy(reference)
    for name, weight in rounded.named_parameters():
        if ".experts." in name:
            step = weight.abs().amax(-1, keepdim=True) / 127
            weight.data = (weight / step).round() * step
    exact, plain = (
        relative_error(model(PROMPT), each(PROMPT).logits[:, -1]) for each in (rounded, reference)
    )
    assert exact < 1e-4 < plain
