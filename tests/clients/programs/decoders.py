"""Export tiny decoders with optimum-neuron, and compare their tokens with those of transformers.

Each argument is a case, `family:degree:batch:sampler`, whose sampler is `device` or `host`. The checkpoint is
left in the folder `<family>`, and the exported model in `<family>-neuron`.
"""

import logging
import sys

import tokenizers
import torch
import transformers as hf
from optimum.neuron import NeuronModelForCausalLM, pipeline

VOCABULARY, NEW_TOKENS = 384, 8
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
OWN_SETTINGS = {
    "granite": {"embedding_multiplier": 2.0, "logits_scaling": 4.0, "attention_multiplier": 0.25},
    "smollm3": {"no_rope_layer_interval": 2, "tie_word_embeddings": False},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
    },
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 48},
}
PROMPTS = [[5, 17, 54, 3, 99], [200, 31, 7], [9, 300, 41, 8]]


def save_checkpoint(family):
    torch.manual_seed(0)
    settings = SIZES | HEADS | TOKENS | OWN_SETTINGS.get(family, {})
    config = hf.AutoConfig.for_model(family, initializer_range=0.3, max_position_embeddings=64, **settings)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        if weight.dim() == 1:  # Biases and norms start as constants, which would hide a wrong shard.
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(family)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    hf.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w2", model_input_names=names
    ).save_pretrained(family)
    return model


def export(family, degree, batch, on_device):
    settings = NeuronModelForCausalLM.get_neuron_config(
        family, batch_size=batch, sequence_length=32, tensor_parallel_size=degree
    )
    settings.on_device_sampling = on_device
    NeuronModelForCausalLM.export(family, settings).save_pretrained(f"{family}-neuron")
    hf.AutoTokenizer.from_pretrained(family).save_pretrained(f"{family}-neuron")
    return NeuronModelForCausalLM.from_pretrained(f"{family}-neuron")


def continuations(model, prompts, **options):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), batch_first=True)
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "eos_token_id": None} | options
    return model.generate(ids, attention_mask=(ids != 0).long(), **options)[:, ids.shape[1] :].tolist()


def check_sampling(model, reference):
    """Samples come from the three likeliest tokens, and vary."""
    likeliest = reference(torch.tensor(PROMPTS[:1])).logits[0, -1].topk(3).indices.tolist()
    options = {"do_sample": True, "top_k": 3, "temperature": 5.0, "max_new_tokens": 1}
    drawn = {continuations(model, PROMPTS[:1], **options)[0][0] for _ in range(60)}
    assert drawn == set(likeliest), (drawn, likeliest)


def check_pipeline(model, reference, family):
    tokenizer, options = hf.AutoTokenizer.from_pretrained(family), {"do_sample": False, "max_new_tokens": 4}
    wanted = hf.pipeline("text-generation", reference, tokenizer=tokenizer, device="cpu")("w5 w17", **options)
    assert pipeline("text-generation", model, tokenizer=tokenizer)("w5 w17", **options) == wanted


def check(case):
    logging.disable(logging.WARNING)
    family, degree, batch, sampler = case.split(":")
    reference = save_checkpoint(family)
    model, prompts = export(family, int(degree), int(batch), sampler == "device"), PROMPTS[: int(batch)]
    wanted = [continuations(reference, [prompt])[0] for prompt in prompts]
    assert (found := continuations(model, prompts)) == wanted, (case, found, wanted)
    assert continuations(model, prompts[-1:]) == wanted[-1:], case
    check_sampling(model, reference)
    check_pipeline(model, reference, family)
    print("same tokens:", case, flush=True)


if __name__ == "__main__":
    for case in sys.argv[1:]:
        check(case)
