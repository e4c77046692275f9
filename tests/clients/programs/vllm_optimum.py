"""Decode more prompts than there are slots with vLLM, from the folder that `decoders.py` exported."""

import transformers as hf
from decoders import NEW_TOKENS, PROMPTS, continuations
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    reference, prompts = hf.AutoModelForCausalLM.from_pretrained("llama"), [*PROMPTS, [77, 6], [11, 12, 13]]
    engine = LLM("llama-neuron", max_num_seqs=3, max_model_len=32, tensor_parallel_size=2)
    lengths = [NEW_TOKENS - n for n in range(len(prompts))]  # So that a slot is taken again in mid-batch.
    options = [SamplingParams(top_k=1, max_tokens=n, ignore_eos=True) for n in lengths]
    results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], options)
    for prompt, length, result in zip(prompts, lengths, results, strict=True):
        assert list(result.outputs[0].token_ids) == continuations(reference, [prompt])[0][:length], prompt
    print("same tokens")
