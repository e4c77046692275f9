"""Chunked prefill, `inputs_embeds`, and the rest of what vLLM's plugin uses."""

import pytest
import torch

from localneuron.errors import DeviceWarning
from neuronx_distributed_inference.models.config import ChunkedPrefillConfig
from neuronx_distributed_inference.modules.padding import pad_tensor, unpad_tensor
from serving.llm import PROMPT, config_of, generate, greedy, served

PAGED = {"is_block_kv_layout": True, "pa_num_blocks": 8, "pa_block_size": 4}


def test_chunks_of_several_sequences_give_the_logits_of_whole_prompts(checkpoint, tmp_path):
    reference, folder = checkpoint()
    chunked = ChunkedPrefillConfig(max_num_seqs=2)
    model = served(
        folder, tmp_path, **PAGED, chunked_prefill_config=chunked, max_context_length=8, seq_len=16
    )
    ids, table = torch.arange(20, 48).view(2, 14), torch.tensor([[5, 0, 7, 2], [1, 6, 3, 4]])
    expected = reference(ids).logits

    def step(*spans):
        starts, ends = torch.tensor(spans).T
        return model(
            torch.cat([ids[row, slice(*span)] for row, span in enumerate(spans)])[None],
            position_ids=torch.cat([torch.arange(*span) for span in spans])[None],
            block_table=table[: len(spans)],
            computed_context_lens=starts,
            full_context_lens=ends,
        ).logits

    for spans in ([(0, 7)], [(7, 12), (0, 1)], [(12, 13), (1, 8)], [(13, 14), (8, 9)]):
        wanted = torch.stack([expected[row, end - 1] for row, (_, end) in enumerate(spans)])
        torch.testing.assert_close(step(*spans), wanted[None], atol=1e-3, rtol=1e-3)
    # The first sequence reads a shared block, whose last token the second one writes in the same call.
    ids[:], table[1, 0] = ids[0] + 40, table[0, 0]
    expected = reference(ids).logits
    step((0, 3))
    torch.testing.assert_close(step((4, 7), (3, 4))[0], expected[0, [6, 3]], atol=1e-3, rtol=1e-3)
    with pytest.raises(ValueError, match="the chunk has 9 tokens"):
        step((0, 5), (0, 4))
    with pytest.raises(AssertionError, match="needs is_block_kv_layout"):
        config_of(folder, chunked_prefill_config=chunked)


def test_embeddings_stand_for_tokens_and_keep_the_kv_cache(checkpoint, tmp_path):
    reference, folder = checkpoint()
    model, embed = served(folder, tmp_path, tp_degree=2), reference.get_input_embeddings()
    state = model.context_encoding_model.model.nxd_model.state  # Views, which later calls fill.
    model(PROMPT[:, :4])
    assert [len(own) for own in state] == [4, 4] and all(x[:, :, :4].any() for x in state[0].values())
    with pytest.warns(DeviceWarning, match="inputs_embeds does not reach"):
        logits = model(inputs_embeds=embed(PROMPT[:, 4:]), position_ids=torch.tensor([[4]])).logits
    torch.testing.assert_close(logits, reference(PROMPT).logits[:, 4:], atol=1e-3, rtol=1e-3)

    soft = embed(PROMPT) + embed(PROMPT + 1)  # No token has these.
    keywords = {"inputs_embeds": soft, "attention_mask": torch.tensor([[0, 1, 1, 1, 1]]), "max_new_tokens": 6}
    assert torch.equal(generate(model, None, **keywords), reference.generate(**keywords, do_sample=False))
    assert torch.equal(generate(model), greedy(reference))
    with pytest.raises(ValueError, match=r"\[batch, tokens, 48\]"):
        model(inputs_embeds=soft[..., :5])

    used, free = torch.classes.neuron.Runtime().get_vnc_memory_stats()
    assert used >= sum(model.traced_model.predicted_bytes().values()) and 15 * 2**30 < free < 16 * 2**30


def test_pad_tensor():
    x = torch.tensor([[1, 5]])
    padded, mask = pad_tensor(x, [2, 3], 0)
    assert (padded.tolist(), mask.tolist()) == ([[1, 5, 0], [0, 0, 0]], [[1, 1, 0], [0, 0, 0]])
    assert pad_tensor(x, [1, 3])[0].tolist() == [[1, 5, 5]] and torch.equal(unpad_tensor(padded, mask), x)
