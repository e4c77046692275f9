"""NxD Inference against Hugging Face's own models."""

import copy

import pytest
import torch
import transformers as hf

from neuronx_distributed_inference.models.config import FusedSpecNeuronConfig, OnDeviceSamplingConfig
from neuronx_distributed_inference.models.llama.modeling_llama import NeuronLlamaForCausalLM
from neuronx_distributed_inference.modules.generation.sampling import prepare_sampling_params
from neuronx_distributed_inference.utils.constants import MODEL_TYPES
from serving.llm import PROMPT, config_of, generate, greedy, served

BUCKETS = {"enable_bucketing": True, "context_encoding_buckets": [4, 8], "token_generation_buckets": [12, 24]}


@pytest.fixture(scope="module")
def pair(checkpoint, tmp_path_factory):
    """A batch of two, on two cores, with padded heads."""
    reference, folder = checkpoint()
    return reference, served(folder, tmp_path_factory.mktemp("pair"), tp_degree=2, batch_size=2, **BUCKETS)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_prompts_cross_buckets_with_the_greedy_tokens(pair, side):
    reference, model = pair
    mask = torch.tensor([[1] * 5, [1, 1, 1, 0, 0] if side == "right" else [0, 0, 1, 1, 1]])
    ids = generate(model, PROMPT * mask, attention_mask=mask)
    for row, own in zip(ids, mask.bool(), strict=True):
        prompt = PROMPT[:, own]
        assert row[5:].tolist() == greedy(reference, prompt, len(prompt[0]) + 19)[0, -19:].tolist()


def test_sampling_on_the_host_draws_what_transformers_draws(pair):
    keywords = {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 1.5, "repetition_penalty": 1.2}
    keywords |= {
        "num_return_sequences": 2,
        "max_new_tokens": 12,
        "min_new_tokens": 4,
        "eos_token_id": [7, 30],
    }
    keywords |= {"return_dict_in_generate": True, "output_scores": True, "max_length": None}
    torch.manual_seed(3)
    expected = pair[0].generate(PROMPT, **keywords)
    torch.manual_seed(3)
    actual = generate(pair[1], **keywords)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.scores[3], expected.scores[3], atol=1e-4, rtol=1e-4)


def test_the_rarer_options_choose_what_transformers_chooses(pair):
    keywords = {"encoder_repetition_penalty": 3.0, "encoder_no_repeat_ngram_size": 2, "synced_gpus": False}
    keywords |= {"prefix_allowed_tokens_fn": lambda row, ids: list(range(60)), "renormalize_logits": True}
    keywords |= {"return_dict_in_generate": True, "output_scores": True, "max_length": 10}
    expected, actual = pair[0].generate(PROMPT, **keywords), generate(pair[1], **keywords)
    torch.testing.assert_close(actual.scores, expected.scores, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match=r"\[batch, tokens\], and it has the shape \[5\]"):
        generate(pair[1], PROMPT[0])


def test_the_kv_cache_is_updated_in_place(pair):
    def addresses():
        return [x.data_ptr() for rank in range(2) for x in pair[1].traced_model.state_of(rank).values()]

    before = addresses()
    generate(pair[1], max_length=8)
    assert addresses() == before and len(set(before)) == 8


def test_what_does_not_fit_is_named_and_leaves_the_model_usable(pair):
    reference, model = pair
    for ids, keywords, text in [
        (torch.ones(1, 25).long(), {"max_length": 30}, r"\(25\) are longer than max_context_length \(24\)"),
        (torch.ones(1, 9).long(), {}, r"Input len 9 exceeds largest bucket \(8\) for context_encoding_model"),
        (PROMPT, {"max_length": 30}, r"Input len 25 exceeds largest bucket \(24\) for token_generation"),
        (PROMPT.repeat(3, 1), {}, "needs its own row below 2"),
        (PROMPT, {"num_beams": 2}, "Beam search"),
        (PROMPT, {"max_tokens": 2}, "not used by the model"),
        (PROMPT + 50, {}, "out-of-bound access"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=text):
            generate(model, ids, **keywords)
    assert torch.equal(generate(model), greedy(reference))


@pytest.mark.parametrize(
    ("kind", "degree", "changes"),
    [
        ("qwen2", 1, {"tie_word_embeddings": True}),
        ("mixtral", 2, {}),
        ("llama", 8, {"num_key_value_heads": 2, "num_hidden_layers": 1, "tie_word_embeddings": True}),
        ("dbrx", 2, {"num_hidden_layers": 1}),
        pytest.param("qwen3", 2, {}, marks=pytest.mark.exhaustive),
        pytest.param("mistral", 2, {}, marks=pytest.mark.exhaustive),
        pytest.param("llama", 32, {"attention_bias": True, "mlp_bias": True}, marks=pytest.mark.exhaustive),
    ],
)
def test_each_family(checkpoint, tmp_path, kind, degree, changes):
    reference, folder = checkpoint(kind, **changes)
    model = served(folder, tmp_path, MODEL_TYPES[kind]["causal-lm"], tp_degree=degree)
    assert torch.equal(generate(model), greedy(reference))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 8.0},
    ],
)
def test_scaled_rope_on_the_cpu(checkpoint, tmp_path, rope):
    config = hf.AutoConfig.from_pretrained(checkpoint()[1]).to_dict()
    config.pop("rope_parameters", None)
    config = hf.LlamaConfig(**config | {"rope_scaling": rope | {"original_max_position_embeddings": 100}})
    reference = hf.LlamaForCausalLM(config).eval()
    reference.save_pretrained(tmp_path)
    model = NeuronLlamaForCausalLM(tmp_path, config_of(tmp_path))
    model.to_cpu()
    assert torch.equal(generate(model), greedy(reference))


@pytest.mark.parametrize("decoded_together", [3, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_continuous_batching_as_vllm_calls_it(checkpoint, tmp_path, decoded_together):
    reference, folder = checkpoint()
    keywords = {
        "batch_size": 3,
        "ctx_batch_size": 1,
        "tkg_batch_size": decoded_together,
        "is_continuous_batching": True,
    }
    model = served(folder, tmp_path, on_device_sampling_config={"dynamic": True}, **keywords)
    torch.manual_seed(0)
    waiting, live = [torch.randint(1, 101, (size,)).tolist() for size in (1, 7, 3, 5, 2)], {}

    def call(rows, ids, positions):
        sampling = prepare_sampling_params(len(rows), top_k=1)
        ids, positions = torch.tensor(ids), torch.tensor(positions)
        output = model(
            ids,
            attention_mask=None,
            position_ids=positions,
            seq_ids=torch.tensor(rows),
            sampling_params=sampling,
        )
        assert output.logits is None
        for row, token in zip(rows, output.hidden_states.tolist(), strict=True):
            live[row][1].append(token)

    for turn in range(60):
        if waiting and (free := {2, 0, 1} - set(live)):
            row, prompt = max(free), waiting.pop()
            live[row] = prompt, list(prompt)
            call([row], [prompt + [0] * 2], [[*range(len(prompt)), 0, 0]])
        # One sequence sits a turn out, and must find its cache as it left it.
        if rows := [row for row in live if row != turn % 4]:
            call(rows, [live[row][1][-1:] for row in rows], [[len(live[row][1]) - 1] for row in rows])
        for row in [row for row, (prompt, tokens) in live.items() if len(tokens) >= 2 * len(prompt) + 4]:
            prompt, tokens = live.pop(row)
            assert tokens == greedy(reference, torch.tensor([prompt]), len(tokens))[0].tolist()
    assert not waiting and not live

    draws = [
        model(PROMPT, sampling_params=prepare_sampling_params(1, 4, 0.85, 2.0)).tokens for _ in range(600)
    ]
    shares, candidates = (reference(PROMPT).logits[0, -1].detach() / 2).topk(4)
    shares = shares.softmax(0) * (shares.softmax(0).cumsum(0) - shares.softmax(0) < 0.85)
    counted = torch.cat(draws).bincount(minlength=101)[candidates] / len(draws)
    torch.testing.assert_close(counted, shares / shares.sum(), atol=0.06, rtol=0)
    for bad in ({"top_k": 257}, {"top_k": 1.5}, {"top_p": 0}, {"temperature": 0}):
        with pytest.raises(ValueError, match="Invalid t"):
            model(PROMPT, sampling_params=prepare_sampling_params(1, **bad))


@pytest.fixture(scope="module")
def draft(checkpoint, tmp_path_factory):
    """Near enough to the target that some of its guesses are kept, and some not."""
    model, folder = copy.deepcopy(checkpoint()[0]), tmp_path_factory.mktemp("draft")
    torch.manual_seed(1)
    model.lm_head.weight.data += 0.1 * torch.randn_like(model.lm_head.weight)
    model.save_pretrained(folder)
    return folder


def executions(model):
    keys = []
    model.traced_model.listeners.append(lambda bucket: keys.append(bucket.key))
    return keys


def test_speculative_decoding_saves_executions_and_changes_no_token(checkpoint, draft, tmp_path):
    reference, folder = checkpoint()
    model = served(folder, tmp_path / "target", speculation_length=4, trace_tokengen_model=False)
    keys = executions(model)
    assert torch.equal(generate(model, assistant_model=served(draft, tmp_path / "draft")), greedy(reference))
    assert 5 < keys.count("speculation_model") < 14
    assert torch.equal(generate(model, prompt_lookup_num_tokens=3), greedy(reference))
    with pytest.raises(ValueError, match="trace_tokengen_model"):
        generate(model)


def test_fused_speculation_changes_no_token(checkpoint, draft, tmp_path):
    reference, folder = checkpoint()
    keywords = {"speculation_length": 3, "enable_fused_speculation": True, "batch_size": 2}
    config = config_of(folder, on_device_sampling_config=OnDeviceSamplingConfig(), **keywords)
    config.fused_spec_config = FusedSpecNeuronConfig(
        NeuronLlamaForCausalLM._model_cls, config_of(draft), draft
    )
    model, ids = served(folder, tmp_path, config=config), torch.cat([PROMPT, PROMPT.flip(1)])
    keys = executions(model)
    assert torch.equal(generate(model, ids), greedy(reference, ids))
    assert 6 < keys.count("fused_speculation_model") < 17


def eagle_rounds(reference, draft, fc, ids):
    """How often the target runs after the prompt, if the draft guesses two tokens and keeps no cache."""
    features, known, rounds = reference.model(ids)[0], PROMPT.shape[1] + 1, 0
    while known < ids.shape[1]:
        seen, rounds, start = features[:, : known - 1], rounds + 1, known
        while known < min(start + 2, ids.shape[1]):
            x = torch.cat([draft.model.embed_tokens(ids[:, 1:known]), seen], -1) @ fc.T
            seen = torch.cat([seen, draft.model(inputs_embeds=x)[0][:, -1:]], 1)
            if draft.lm_head(seen[0, -1]).argmax() != ids[0, known]:
                break
            known += 1
        known += 1
    return rounds


def test_an_eagle_draft_reads_the_target_models_features(checkpoint, tmp_path):
    reference, folder = checkpoint(num_hidden_layers=1, initializer_range=0.1)
    draft, fc = copy.deepcopy(reference), torch.cat([torch.eye(48), torch.randn(48, 48) * 0.005], 1)
    draft.model.norm = torch.nn.Identity()
    draft.config.save_pretrained(own := tmp_path / "draft")
    torch.save(draft.state_dict() | {"fc.weight": fc}, own / "pytorch_model.bin")
    keywords = {"enable_eagle_speculation": True, "enable_eagle_draft_input_norm": True}
    config = config_of(folder, speculation_length=3, batch_size=2, tp_degree=2, **keywords)
    config.fused_spec_config = FusedSpecNeuronConfig(
        NeuronLlamaForCausalLM._model_cls, config_of(own, is_eagle_draft=True), own
    )
    model = served(folder, tmp_path, config=config)
    expected, keys = greedy(reference), executions(model)
    assert torch.equal(generate(model), expected)
    assert 6 < keys.count("fused_speculation_model") == eagle_rounds(reference, draft, fc, expected) < 18


def test_prefix_caching_reads_the_paged_kv_cache(checkpoint, tmp_path):
    reference, folder = checkpoint()
    blocks = {"is_prefix_caching": True, "is_block_kv_layout": True, "pa_num_blocks": 12, "pa_block_size": 4}
    buckets = {"enable_bucketing": True, "context_encoding_buckets": [4, 12], "prefix_buckets": [8]}
    model, first = served(folder, tmp_path, **blocks, **buckets), torch.arange(20, 30)[None]
    ids = generate(model, first, block_table=torch.tensor([[5, 0, 7, 9]]), max_length=14)
    assert torch.equal(ids, greedy(reference, first, 14))
    second = torch.cat([first[:, :8], PROMPT[:, :4]], 1)
    # The prefix's ids are wrong on purpose: only its blocks can give the right answer.
    table, cached = torch.tensor([[5, 0, 2, 3, 11]]), torch.tensor([8])
    ids = generate(
        model,
        second * (torch.arange(12) >= 8) + (torch.arange(12) < 8),
        block_table=table,
        computed_context_lens=cached,
        max_length=20,
    )
    assert torch.equal(ids[:, 12:], greedy(reference, second, 20)[:, 12:])
