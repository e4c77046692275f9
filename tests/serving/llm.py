"""Build NxD Inference models, and get Hugging Face's answers."""

import torch

from neuronx_distributed_inference.models.llama.modeling_llama import NeuronLlamaForCausalLM
from neuronx_distributed_inference.utils.hf_adapter import (
    HuggingFaceGenerationAdapter,
    load_pretrained_config,
)

PROMPT = torch.tensor([[1, 17, 54, 3, 99]])


def config_of(folder, cls=NeuronLlamaForCausalLM, **keywords):
    settings = cls.get_neuron_config_cls()(**{"torch_dtype": "float32", "seq_len": 24} | keywords)
    return cls.get_config_cls()(settings, load_config=load_pretrained_config(folder))


def served(folder, compiled, cls=NeuronLlamaForCausalLM, config=None, **keywords):
    """Compiled, and then made again from that folder alone."""
    cls(folder, config or config_of(folder, cls, **keywords)).compile(compiled)
    model = cls(compiled)
    model.load(compiled)
    return model


def on_cpu(folder, cls=NeuronLlamaForCausalLM, config=None, **keywords):
    model = cls(folder, config or config_of(folder, cls, **keywords))
    model.to_cpu()
    return model


def stepwise_logits(model, ids, prompt_length):
    """The logits after the prompt and after each later token, which go through the KV cache."""
    steps = [model(ids[:, :prompt_length]).logits]
    for place in range(prompt_length, ids.shape[1]):
        steps.append(model(ids[:, place : place + 1], position_ids=torch.full((len(ids), 1), place)).logits)
    return torch.cat(steps, 1)


def generate(model, ids=PROMPT, **keywords):
    return HuggingFaceGenerationAdapter(model).generate(ids, **{"max_length": 24} | keywords)


def greedy(reference, ids=PROMPT, length=24):
    return reference.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_length=length)
