"""From 4,096 tokens on, optimum-neuron encodes a prompt with the compiler's flash attention kernel."""

import torch
from decoders import NEW_TOKENS, VOCABULARY, continuations, save_checkpoint
from optimum.neuron import NeuronModelForCausalLM

reference = save_checkpoint("llama")
settings = NeuronModelForCausalLM.get_neuron_config(
    "llama", batch_size=1, sequence_length=4096, tensor_parallel_size=2
)
NeuronModelForCausalLM.export("llama", settings).save_pretrained("exported")
model = NeuronModelForCausalLM.from_pretrained("exported")
prompts = torch.randint(3, VOCABULARY, (1, 300)).tolist()
found = continuations(model, prompts)
assert len(found[0]) == NEW_TOKENS and found == continuations(reference, prompts), found
